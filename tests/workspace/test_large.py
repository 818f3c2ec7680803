"""Work on large content leaves the store free for other writers."""

import asyncio
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backstay import Durable, LocalBackend, VersionConflict
from backstay.core import deltas
from backstay.core.diffs import unified
from backstay.core.rejections import PathTaken, ProposeOnly
from backstay.store import folder_log
from backstay.store.database import Database
from backstay.testing import Call
from backstay.workspace import Edit, Write
from backstay.workspace.folders import undo
from tests.support.helpers import play

LARGE = "".join(f"line {n} {'x' * 400}\n" for n in range(3_000))


@pytest.fixture
def locked_work(monkeypatch):
    """The sizes of what is compressed or unpacked inside a write transaction."""
    sizes, writing, transact = [], threading.local(), Database.transact

    def watched(self, work, *, write, **options):
        before, writing.now = getattr(writing, "now", False), write
        try:
            return transact(self, work, write=write, **options)
        finally:
            writing.now = before

    def spy(function):
        def call(*arguments):
            result = function(*arguments)
            if getattr(writing, "now", False):
                sizes.append(max(len(arguments[0]), len(result)))
            return result

        return call

    monkeypatch.setattr(Database, "transact", watched)
    monkeypatch.setattr(deltas, "encode", spy(deltas.encode))
    monkeypatch.setattr(deltas, "decode", spy(deltas.decode))
    return sizes


async def test_every_change_of_a_large_artifact_is_made_outside_the_lock(store, locked_work):
    ws = store.workspace("w", actor="alice")
    await ws.write("f", LARGE)
    await ws.edit("f", "line 1 ", "one ", key="k")
    assert (await ws.edit("f", "line 1 ", "one ", key="k")).version == 2
    assert (await ws.edit("f", "line 9 ", "nine ", base=1)).merged
    with pytest.raises(VersionConflict, match="one x"):
        await ws.edit("f", "line 1 ", "uno ", base=1)
    proposal = await ws.as_actor("bot").propose(Edit("f", "line 5 ", "five "), rationale="why")
    await ws.accept(proposal.id)
    await ws.write("f", "small", base=4)
    await ws.revert("f", to=4)
    await ws.commit(Write(f"part{n}", LARGE[:400_000]) for n in range(3))
    assert locked_work == []
    expected = LARGE.replace("line 1 ", "one ").replace("line 9 ", "nine ")
    assert (await ws.read("f")).text == expected.replace("line 5 ", "five ")


@pytest.mark.parametrize("rivals", [1, 3])
async def test_a_write_that_comes_between_is_kept(local, monkeypatch, rivals):
    ws, encode = local.workspace("w", actor="alice"), deltas.encode
    await ws.write("f", LARGE)
    pending = list(range(10, 10 + rivals))

    def interrupted(data, earlier):
        if b"mine" in data and pending:
            asyncio.run(ws.as_actor("bob").edit("f", f"line {pending.pop()} ", "theirs "))
        return encode(data, earlier)

    monkeypatch.setattr(deltas, "encode", interrupted)
    assert (await ws.edit("f", "line 1 ", "mine ")).version == rivals + 2
    text = (await ws.read("f")).text
    assert (text.count("mine"), text.count("theirs")) == (1, rivals)


async def test_the_rules_hold_for_large_content(local):
    ws = local.workspace("w", actor="alice")
    await ws.commit([Write("f", LARGE), Edit("f", "line 1 ", "one "), Edit("f", "one ", "uno ")])
    assert (await ws.read("f")).text == LARGE.replace("line 1 ", "uno ")
    with pytest.raises(PathTaken):
        await ws.commit([Write("g", LARGE), Write("g/h", LARGE)])
    await ws.propose_only(path="f")
    with pytest.raises(ProposeOnly):
        await ws.as_actor("bot", agent=True).edit("f", "absent", "x")
    assert [found.path for found in await ws.list()] == ["f"]


async def test_edits_of_a_large_file_are_recorded_outside_the_lock(store, tmp_path, locked_work):
    (tmp_path / "f").write_text(LARGE)
    edits = [Call("edit", file_path="f", old_string=f"line {n} ", new_string="") for n in (5, 7)]
    await play(LocalBackend(tmp_path), *edits, durable=Durable(store))
    assert locked_work == []
    [(run_id,)] = store.read_sync(lambda tx: tx.rows("SELECT id FROM backstay_runs"))
    [change] = store.read_sync(folder_log.diffs, run_id)
    assert change.diff.split("\n")[2] == "@@ -3,9 +3,9 @@"
    undo(store, run_id)
    assert (tmp_path / "f").read_text() == LARGE


LINES = st.lists(st.sampled_from(["a\n", "a\n", "ab\n", "\n", "é"])).map("".join)


@given(*[LINES] * 4)
def test_a_diff_has_true_line_numbers_and_all_its_context(start, old, new, end):
    before, after = start + old + end, start + new + end
    lines = before.splitlines()
    for hunk in unified(before.encode(), after.encode(), "f").split("\n@@ -")[1:]:
        header, *body = [line for line in hunk.splitlines() if line[0] != "\\"]
        first = max(0, int(header.split()[0].split(",")[0]) - 1)
        quoted = [line[1:] for line in body if line[0] != "+"]
        assert quoted == lines[first : first + len(quoted)]
        assert first == 0 or {line[0] for line in body[:3]} == {" "}
        assert first + len(quoted) == len(lines) or {line[0] for line in body[-3:]} == {" "}
