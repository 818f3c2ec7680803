"""`show --follow`: printing a run's steps and events as the store gets them."""

import time
from collections.abc import Iterator

from backstay.cli import exits
from backstay.cli.terminal import advice, request_view
from backstay.cli.terminal.output import local_time, say
from backstay.core import limits
from backstay.core.text import one_line
from backstay.store import SqlStore, events, requests, runs, schedule, timeline
from backstay.store.database import Transaction

MARGIN = " " * 6


def print_until_ended(store: SqlStore, run_id: str, last: int) -> int:
    """Print until the run has ended, or nothing goes on with it. Returns its exit code."""
    first = max(0, store.read_sync(runs.get, run_id).steps - last + 1) if last else 0
    watcher = _Watcher(run_id, first)
    told: set[str] = set()
    while True:
        lines, run, goes_on = store.read_sync(watcher.poll)
        for line in lines:
            say(line)
        pending = store.read_sync(requests.pending, run_id) if run.status == "waiting" else []
        if new := [request for request in pending if request.id not in told]:
            told.update(request.id for request in new)
            say(f"\n{request_view.listing(new, store)}\n")
        if not goes_on:
            if run.status != "done" and run.parent is None:
                say(f"\n{advice.how_to_resume(run_id, store)}")
            return exits.of_status(run.status)
        time.sleep(limits.ANSWER_POLL_SECONDS)


def event_line(event: events.Event) -> tuple[int, int, str]:
    """An event's line, behind the keys that sort it after its step's own lines."""
    text = f"{MARGIN}{local_time(event.at)}  {timeline.describe_event(event)}"
    return event.data["step"], 1, text


class _Watcher:
    """Remembers what has been printed of a run."""

    def __init__(self, run_id: str, step: int) -> None:
        self._run_id, self._step, self._seq = run_id, step, 0
        self._printed: set[tuple[object, ...]] = set()

    def poll(self, tx: Transaction) -> tuple[list[str], runs.RunRow, bool]:
        """The new lines, the run, and whether more is to come."""
        run = runs.get(tx, self._run_id)
        log = events.read(tx, runs.stream(run.id), after=self._seq)
        placed = [event_line(e) for e in log if self._seq or e.data["step"] >= self._step - 1]
        placed += self._steps(tx)
        self._seq, self._step = log[-1].seq if log else self._seq, max(self._step, run.steps - 1)
        self._printed = {key for key in self._printed if key[0] in (run.steps - 1, run.steps)}
        goes_on = run.status == "running" or (
            schedule.is_active(tx, run.id) and schedule.has_worker(tx, run.id)
        )
        return [line for *_, line in sorted(placed, key=lambda line: line[:2])], run, goes_on

    def _steps(self, tx: Transaction) -> Iterator[tuple[int, int, str]]:
        for step in timeline.load(tx, self._run_id, from_step=self._step):
            number, said = step["step"], step["text"].strip()
            shown = one_line(said, 200) if step["calls"] else said
            lines = {("text", ""): shown} if said else {}
            for call in step["calls"]:
                lines["call", call["id"]] = (
                    f"● {timeline.describe_call(call['tool'], call.get('args'))}"
                )
                if summary := call.get("summary"):
                    lines["result", call["id"]] = f"  {summary}"
            for place, (key, text) in enumerate(lines.items()):
                if (number, *key) not in self._printed:
                    self._printed.add((number, *key))
                    head = MARGIN if place else f"{number:>4}  "
                    yield number, 0, head + text.replace("\n", f"\n{MARGIN}")
