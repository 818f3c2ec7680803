"""Threads: turns, their histories, and notes on what was missed."""

import random
import signal
import subprocess
from contextlib import contextmanager

import pytest

from backstay import Store
from backstay.core.rejections import ThreadBusy, ThreadMovedOn
from backstay.workspace import Changed, Write
from tests.support.helpers import python

pytestmark = pytest.mark.slow  # nothing here uses pydantic-ai


@pytest.fixture
def ws(store):
    return store.workspace("w", actor="alice")


@contextmanager
def holder(store):
    command = "-m", "tests.support.workspace_worker", "hold", store.location
    with python(*command, stdin=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


async def test_a_run_always_starts_from_the_same_place(ws):
    await ws.focus("t", ["a", "b"])
    starts = []
    for number in range(10):
        async with ws.turn("t", run=f"r{number}") as turn:
            starts.append(turn.start)
            await turn.save(turn.start.history + b"%d" % number, seen=await ws.post("t", "hi"))
    assert await ws.focus("t", remove=["a"]) == {"b"}
    async with ws.turn("t", run="r3") as replay:
        assert replay.start == starts[3] == await ws.turn_start("t", "r3")
        assert (replay.start.history, replay.start.seen, replay.start.run) == (b"012", 4, "r2")
        await replay.save(b"again", seen=0)
    now = await ws.thread("t")
    assert (now.history, now.seen, now.run, now.finished) == (b"0123456789", 11, "r9", True)


async def test_a_killed_turn_is_resumed(ws, store):
    with holder(store), pytest.raises(ThreadBusy):
        async with ws.turn("t", run="other"):
            pass
    left = await ws.thread("t")
    assert (left.history, left.run, left.finished) == (b"half", "held", False)
    async with ws.turn("t", run="held") as turn:
        assert turn.start.history == b""
        await turn.save(b"whole", seen=2)
    assert (await ws.thread("t")).history == b"whole"


async def test_a_frozen_turn_cannot_overwrite_the_next(ws, store):
    with holder(store) as process:
        process.send_signal(signal.SIGSTOP)
        async with ws.turn("t", run="next") as turn:
            assert (turn.start.run, turn.start.finished) == ("held", False)
            await turn.save(b"half, and more", seen=1)
        process.send_signal(signal.SIGCONT)
        assert "RunDeposed" in process.communicate("\n")[1]
    with pytest.raises(ThreadMovedOn):
        async with ws.turn("t", run="held"):
            pass
    assert (await ws.thread("t")).history == b"half, and more"


async def test_histories_do_not_grow_quadratically(tmp_path, sqlite_template):
    store, chance = Store(tmp_path / "s.db"), random.Random(0)
    ws = store.workspace("w", actor="alice")
    for number in range(100):
        async with ws.turn("t", run=str(number)) as turn:
            await turn.save(turn.start.history + chance.randbytes(5000), seen=0)
    store.close()
    growth = (tmp_path / "s.db").stat().st_size - sqlite_template.stat().st_size
    assert growth < 2_300_000  # whole copies would take 25 MB


async def test_messages_and_decisions_reach_their_own_thread(ws):
    agent = ws.as_actor("bot", agent=True, thread="t")
    mine = await agent.propose(Write("a", "1"), rationale="why")
    other = await agent.propose(Write("b", "1"), rationale="why", thread="u")
    first = await ws.post("t", "hello")
    await ws.post("u", "elsewhere")
    await agent.post("t", "my own")
    await ws.reject(mine.id, reason="no")
    await ws.accept(other.id)
    notes = await ws.notes("t", after=0, exclude="bot")
    assert [event.data["text"] for event in notes.messages] == ["hello"]
    assert [(e.kind, e.data["reason"]) for e in notes.decisions] == [("proposal.rejected", "no")]
    assert notes.until == await ws.seq()
    assert (await ws.notes("t", after=first, exclude="bot")).messages == []
    assert (await ws.notes("t", after=0, until=first)).decisions == []


async def test_condensed_changes_agree_with_the_log(ws):
    chance, versions = random.Random(0), {}
    for number in range(60):
        path, actor = chance.choice("abc"), chance.choice(["bot", "Bob", "éva"])
        made = await ws.as_actor(actor, thread="t").write(
            path, str(number), base=versions.get(path)
        )
        versions[path] = made.version
    log = await ws.events()
    for _ in range(40):
        after, until = sorted(chance.choices(range(61), k=2))
        expected = []
        for path in "ab":
            made = [e.data for e in log[after:until] if e.data["path"] == path]
            if made := [data for data in made if data["actor"] != "bot"]:
                actors = list(dict.fromkeys(data["actor"] for data in made))
                span = made[0]["version"], made[-1]["version"]
                expected.append(Changed(path, *span, len(made), actors, archived=False))
        notes = await ws.notes("t", after=after, until=until, paths=[*"abz"], exclude="bot")
        assert notes.changes == expected
