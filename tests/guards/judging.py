"""What the tests of guards judge, and with what."""

from pydantic import BaseModel

from backstay.store import events, journal, runs, timeline

BAD = "forbidden"


class Report(BaseModel):
    text: str


def clean(value):
    return BAD not in str(value)


def counted(judge):
    async def guard(value):
        guard.asked.append(value)
        return judge(value)

    guard.asked = []
    return guard


def ping(text: str = ""):
    return f"pong {text}"


def shown(store, run_id):
    """What `backstay show` and the console read."""
    log = store.read_sync(events.read, runs.stream(run_id))
    steps = timeline.steps_of(store.read_sync(journal.load, run_id))
    return repr((steps, log, store.read_sync(runs.detail, run_id, "outcome")))
