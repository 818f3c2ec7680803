"""Artifacts, their versions and the log."""

import asyncio
import pickle
import random
from contextlib import aclosing

import pytest

from backstay import Rejected, Store, VersionConflict
from backstay.core import limits
from backstay.core.rejections import EditFailed, InvalidInput, NotFound, NotText, PathTaken
from backstay.workspace import Archive, Edit, Write
from tests.support.helpers import python

pytestmark = pytest.mark.slow  # nothing here uses pydantic-ai


@pytest.fixture
def ws(store):
    return store.workspace("w", actor="alice")


async def test_an_artifacts_life(ws):
    first = await ws.write("plan.md", "a\nb\n")
    assert (first.version, first.actor, first.size) == (1, "alice", 4)
    await ws.as_actor("bob").edit("plan.md", "b", "B", run="r", thread="t")
    assert await ws.diff("plan.md") == "--- a/plan.md\n+++ b/plan.md\n@@ -1,2 +1,2 @@\n a\n-b\n+B\n"
    await ws.revert("plan.md", to=1)
    await ws.archive("plan.md")
    assert await ws.list() == []
    assert await ws.list(archived=True) == [await ws.head("plan.md")]
    assert (await ws.read("plan.md", version=2)).text == "a\nB\n"
    with pytest.raises(NotFound, match="archived by alice"):
        await ws.read("plan.md")
    await ws.restore("plan.md")
    assert (await ws.read("plan.md")).text == "a\nb\n"
    actions = ["created", "changed", "reverted", "archived", "restored"]
    assert [revision.action for revision in await ws.history("plan.md")] == actions
    log = await ws.events()
    assert [(e.seq, e.kind) for e in log] == [
        (n, f"artifact.{a}") for n, a in enumerate(actions, 1)
    ]
    assert log[1].data.items() >= {"actor": "bob", "run": "r", "thread": "t", "version": 2}.items()
    assert await ws.events(after=2, limit=1) == [log[2]]


async def test_content_comes_back_exactly(ws):
    for n, text in enumerate(["", "a\r\nb\rc\n", "\ufeffé", "nul\0", "\u2028😀"]):
        await ws.write(f"{n}", text)
        assert (await ws.read(f"{n}")).text == text
    await ws.write("wide", "é\r\nb\r\n".encode("utf_16"))
    await ws.edit("wide", "b\n", "c\n")
    assert (await ws.read("wide")).data == "é\r\nc\r\n".encode("utf_16")
    await ws.write("image", b"\x89\0\0\xff")
    assert "Binary" in await ws.diff("image")
    with pytest.raises(NotText):
        await ws.edit("image", "a", "b")


async def test_stale_writes_merge_or_say_who_changed_what(ws):
    await ws.write("f", "a\nb\n")
    await ws.as_actor("bob").write("f", "A\nb\n" + "long\n" * 5000, base=1)
    with pytest.raises(
        VersionConflict, match=r"(?s)bob changed f after version 1.*-a\n\+A"
    ) as caught:
        await ws.write("f", "mine\nb\n", base=1)
    conflict = pickle.loads(pickle.dumps(caught.value))
    assert (conflict.path, conflict.base, conflict.current, conflict.actors) == ("f", 1, 2, ["bob"])
    assert len(str(conflict)) < 5000
    for clashing in (ws.write("f", "no base"), ws.archive("f", base=1)):
        with pytest.raises(VersionConflict):
            await clashing
    assert (await ws.write("f", "top\na\nb\n", base=1)).merged
    assert (await ws.read("f")).text.startswith("top\nA\nb\nlong\n")
    await ws.archive("f")
    with pytest.raises(VersionConflict, match="archived"):
        await ws.write("f", "late", base=3)
    assert (await ws.write("f", "anew")).action == "created"


async def test_a_write_that_changes_nothing_makes_no_version(ws):
    await ws.write("f", "a")
    same = await ws.write("f", "a", base=1)
    assert (same.action, same.version, await ws.seq()) == ("unchanged", 1, 1)


async def test_a_commit_is_all_or_nothing(ws):
    await ws.commit([Write("a", "1"), Write("b", "2")])
    with pytest.raises(EditFailed):
        await ws.commit([Write("c", "3"), Archive("a"), Edit("b", "absent", "x")])
    assert ([found.path for found in await ws.list()], await ws.seq()) == (["a", "b"], 2)


async def test_a_key_applies_once(ws):
    assert not await ws.applied("k")
    [first] = set(await asyncio.gather(*(ws.write("f", "a", key="k") for _ in range(5))))
    await ws.write("f", "b", base=1)
    assert await ws.write("f", "a", key="k") == first
    assert await ws.applied("k")
    assert [await ws.log("run.started", {"n": 1}, key="l", run="r") for _ in "12"] == [3, 3]
    assert (await ws.events())[-1].data == {"actor": "alice", "run": "r", "thread": None, "n": 1}
    with pytest.raises(InvalidInput, match="another kind of call"):
        await ws.post("t", "hi", key="k")


async def test_tenants_and_workspaces_are_apart(store):
    names = [("a:b", "c"), ("a", "b:c"), ("a", "c")]
    for tenant, name in names:
        ws = store.workspace(name, actor="x", tenant=tenant)
        assert (await ws.list(), await ws.seq(), await ws.applied("k")) == ([], 0, False)
        await ws.write("f", tenant, key="k")
    assert await store.workspaces(tenant="a") == ["b:c", "c"]


async def test_paths_and_folders(ws):
    await ws.commit(Write(path, "") for path in ["a/b", "a%/c", "a.txt", "B", "é" * 120])
    assert [found.path for found in await ws.list("a")] == ["a%/c", "a.txt", "a/b"]
    assert [found.path for found in await ws.list("a/")] == ["a/b"]
    for path in ("a", "a/b/c"):
        with pytest.raises(PathTaken):
            await ws.write(path, "")
    await ws.commit([Archive("a/b"), Write("a", "")])
    with pytest.raises(PathTaken):
        await ws.restore("a/b")


async def test_bad_input_is_rejected(ws, store, monkeypatch):
    monkeypatch.setattr(limits, "ARTIFACT_BYTES", 10)
    await ws.write("f", "aaa")
    paths = ["", "/a", "a/", "a//b", "../a", "a/./b", "a\0", "a\n", "\ud800", "x" * 256, None]
    for call in [
        *(ws.write(path, "") for path in paths),
        *(ws.read(path) for path in paths),
        *(ws.write("g", content) for content in ["\ud800", "x" * 11, {"a": 1}, None]),
        *(ws.write("f", "", base=base) for base in [0, -1, 2, 2**70, "1", True]),
        ws.edit("f", "a", "bbbb", replace_all=True),
        ws.edit("f", "aaa", "\ud800"),
        ws.write("g", "", key=""),
        ws.write("g", "", thread="\0"),
        ws.log("artifact.changed"),
        ws.log("mine", {"actor": "bob"}),
        ws.log("mine", {"set": {1}}),
        ws.post("t", " "),
        ws.focus("t", "plan.md"),
        ws.history("absent"),
    ]:
        with pytest.raises(Rejected):
            await call
    for name in ["", "a\0", "\ud800", "x" * 201]:
        with pytest.raises(InvalidInput):
            store.workspace(name, actor="alice")
    with pytest.raises(TypeError, match="bsae"):
        await ws.write("f", "", bsae=1)
    assert await ws.seq() == 1


@pytest.mark.parametrize(("size", "edits"), [(20_000, 70), (6_000_000, 5)])
async def test_versions_take_little_room(tmp_path, size, edits):
    store, chance = Store(tmp_path / "s.db"), random.Random(0)
    ws, versions = store.workspace("w", actor="a"), [chance.randbytes(size)]
    await ws.write("f", versions[0])
    store.close()
    before = (tmp_path / "s.db").stat().st_size
    for base in range(1, edits):
        at = chance.randrange(size)
        versions.append(versions[-1][:at] + b"new" + versions[-1][at:])
        await ws.write("f", versions[-1], base=base)
    for number, data in enumerate(versions, 1):
        assert (await ws.read("f", version=number)).data == data
    store.close()
    assert (tmp_path / "s.db").stat().st_size - before < 100_000


async def test_processes_on_adjacent_lines_lose_nothing(ws, store):
    await ws.write("counts", "\n".join("01234567"))
    command = "-m", "tests.support.workspace_worker", "edit", store.location
    workers = [python(*command, line, 15) for line in range(8)]
    seen = []
    async with asyncio.timeout(60), aclosing(ws.subscribe(after=1)) as log:
        while len(seen) < 120:
            event = await anext(log)
            seen.append((event.seq, event.data["version"]))
    assert [worker.communicate() for worker in workers] == [("", "")] * 8
    assert seen == [(n, n) for n in range(2, 122)]
    assert (await ws.read("counts")).text == "\n".join(f"{n}{'+' * 15}" for n in range(8))
