"""The `delete` and `move` tools, on each backend."""

from pathlib import Path

import pytest

from backstay import (
    Approvals,
    ArtifactBackend,
    Durable,
    LocalBackend,
    RunPaused,
    StateBackend,
    Store,
)
from backstay.capabilities.backends.staged import StagedBackend
from backstay.cli.driving.agents import Review
from backstay.core.rejections import VersionConflict
from backstay.guards import ToolGuard, Verdict
from backstay.store import folder_log, runs
from backstay.testing import Call
from backstay.workspace.folders import accept, undo
from tests.changes.support import run, sh, state
from tests.support.helpers import Crash, command, crash_once, play
from tests.support.sessions import then

FILES = {"a.txt": "a\n", "pkg/b.txt": "b\n", "pkg/sub/c.txt": "c\n"}


def read(path):
    return Call("read", file_path=path)


def delete(path):
    return Call("delete", file_path=path)


def move(path, new):
    return Call("move", file_path=path, new_path=new)


@pytest.fixture(autouse=True)
def _files():
    for path, text in FILES.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)


class Ground:
    """The same files on one kind of backend."""

    def __init__(self, kind):
        self.kind, self.store = kind, Store()
        self.person = self.store.workspace("w", actor="alice")
        self.backend = {
            "memory": StateBackend(FILES),
            "shared": ArtifactBackend(self.person.as_actor("bot", agent=True)),
            "review": StagedBackend(".", self.store),
        }.get(kind, LocalBackend("."))

    async def play(self, *turns):
        for path, text in FILES.items() if self.kind == "shared" else ():
            await self.person.write(path, text)
        added = [Review(self.backend)] * (self.kind == "review")
        return await play(self.backend, *turns, durable=Durable(self.store), capabilities=added)

    async def edit(self, path, text):
        if self.kind == "shared":
            await self.person.write(path, text, base=1)
        else:
            backend = self.backend if self.kind == "memory" else LocalBackend(".")
            await backend.write_bytes(path, text.encode())

    async def files(self):
        if self.kind == "shared":
            return {
                it.path: (await self.person.read(it.path)).text for it in await self.person.list()
            }
        if self.kind == "memory":
            return {path: data.decode() for path, data in self.backend.files.items()}
        for run_id in self.store.read_sync(folder_log.staging):
            accept(self.store, run_id)
        return {path: data.decode() for path, (_, data) in state().items() if type(data) is bytes}


@pytest.fixture(params=["local", "memory", "review", "shared"])
def ground(request):
    return Ground(request.param)


async def test_a_run_without_commands_can_refactor(ground):
    *_, listed, gone, _, _ = await ground.play(
        [read("a.txt"), read("pkg/sub/c.txt")],
        [move("pkg", "src/lib"), move("a.txt", "pkg"), delete("src/lib/sub")],
        [Call("glob", pattern="**/*"), read("src/lib/sub/c.txt")],
        [Call("write", file_path=path, content="new\n") for path in ("pkg", "a.txt")],
    )
    assert (sorted(listed.split()), "No such file" in gone) == (["pkg", "src/lib/b.txt"], True)
    assert await ground.files() == {"a.txt": "new\n", "pkg": "new\n", "src/lib/b.txt": "b\n"}


async def test_nothing_unseen_is_deleted_or_replaced(ground):
    _, changed, unread, taken, *_ = await ground.play(
        read("a.txt"),
        then(lambda: ground.edit("a.txt", "mine\n"), [delete("a.txt"), delete("pkg")]),
        [move("a.txt", "pkg/b.txt"), move("a.txt", "z.txt")],
    )
    assert ("changed" in changed, "Read all" in unread, "exists" in taken) == (True, True, True)
    expected = {**FILES, "z.txt": "mine\n"}
    del expected["a.txt"]
    assert await ground.files() == expected


async def test_bad_paths_are_refused_and_the_run_goes_on(ground):
    calls = [
        *map(delete, (".", "", "..", "../x", "absent", ".backstay", "a\0", "pkg/..")),
        *(move("a.txt", new) for new in ("../x", ".git/config", "pkg", "new/", "a.txt/x", ".")),
        *(move("pkg", "pkg/sub/in"), move("absent", "x"), move("a.txt", ".backstay/x")),
    ]
    answers = await ground.play(read("a.txt"), calls)
    assert [said for said in answers if said.startswith(("Moved", "Deleted"))] == []
    assert await ground.files() == FILES


@pytest.mark.parametrize("kind", ["local", "review"])
async def test_links_and_modes_move_as_they_are_and_undo_puts_all_back(kind, tmp_path_factory):
    (outside := tmp_path_factory.mktemp("outside") / "f").write_text("outside")
    sh(f"ln -s {outside} out; ln -s b.txt pkg/link; chmod 750 pkg/b.txt pkg; mkdir pkg/empty")
    before, ground = state(), Ground(kind)
    *_, through = await ground.play([delete("out"), move("pkg", "lib")], read("lib/link"))
    assert "b" in through.split()
    assert (state() == before) == (kind == "review")
    await ground.files()
    assert state() == {p.replace("pkg", "lib"): it for p, it in before.items() if p != "out"}
    undo(ground.store, ground.store.read_sync(runs.recent, 1)[0].id)
    assert (state(), outside.read_text()) == (before, "outside")


async def test_an_edit_made_during_a_review_follows_a_move_and_stops_a_deletion():
    ground = Ground("review")
    await ground.play(read("a.txt"), [move("pkg/b.txt", "b.txt"), delete("a.txt")])
    sh("echo more >> pkg/b.txt; echo more >> a.txt")
    with pytest.raises(VersionConflict, match=r"a\.txt") as clash:
        await ground.files()
    assert "b.txt" not in str(clash.value)
    command("accept", ground.store.read_sync(runs.recent, 1)[0].id, "--keep-mine")
    assert await ground.files() == {
        "a.txt": "a\nmore\n",
        "b.txt": "b\nmore\n",
        "pkg/sub/c.txt": "c\n",
    }


async def test_git_s_files_and_the_store_cannot_be_reached_through_a_folder():
    sh("git init -q; git config core.hooksPath tools/sub; git init -q other/inner; mkdir keep")
    store, before = Store("keep/runs.db"), state()
    calls = [move("pkg", "tools"), move("other", "x"), delete("other"), delete(".git")]
    *own, kept = await run([*calls, move("keep", "y")], store=store)
    assert all("git's own files" in said for said in own)
    assert "own store" in kept
    assert {path for path in state() if "runs.db" not in path} == before.keys()


@pytest.mark.parametrize("call", [delete("a.txt"), move("a.txt", "b.txt")], ids=["delete", "move"])
async def test_asking_about_write_covers_them_and_a_replay_does_not_repeat_them(call):
    async def attempt():
        question = Call("write", file_path="w", content="")
        await run(read("a.txt"), call, question, capabilities=[Approvals(ask=["write"])])

    for _ in range(2):
        with pytest.raises(RunPaused):
            await attempt()
        Path("a.txt").touch()
        command("approve", "r")
    await attempt()
    assert Path("a.txt").read_text() == ""


async def test_a_propose_only_artifact_is_neither_deleted_nor_moved():
    ground = Ground("shared")
    await ground.person.propose_only(path="a.txt")
    await ground.play(read("a.txt"), [delete("a.txt"), move("a.txt", "b")])
    assert await ground.files() == FILES


def is_protected(tool, args):
    return tool in ("write", "edit") and args["file_path"].endswith("/c.txt")


PAST_A_RULE = [
    delete("pkg/sub/c.txt"),
    delete("pkg/"),
    move("pkg", "lib"),
    move("a.txt", "x/c.txt"),
]


async def test_a_guard_on_write_is_not_passed_and_its_verdicts_are_replayed():
    def guard(tool, args):
        if args.get("file_path") == "elsewhere" and tool == "write":
            return Verdict.rewrite({**args, "file_path": "other"})
        is_published = args["file_path"].startswith("public/") and args.get("content") == "a\n"
        return not (is_protected(tool, args) or is_published)

    # The folder that the second call moves is there only once the first has run.
    in_two = [move("a.txt", "new/a.txt"), move("new", "public"), move("new/a.txt", "elsewhere")]
    script = list(map(read, FILES)), PAST_A_RULE, in_two, crash_once("done")
    with pytest.raises(Crash):
        await run(*script, capabilities=[ToolGuard(guard)])
    answers = await run(*script, capabilities=[ToolGuard(guard)])
    assert ["guard blocked" in it for it in answers[3:]] == [*[True] * 4, False, True, True]
    assert all(map(Path.exists, map(Path, ["new/a.txt", "pkg/sub/c.txt"])))


@pytest.mark.parametrize("call", PAST_A_RULE[1::2])
async def test_an_approval_rule_on_write_is_not_passed(call):
    script = read("pkg/b.txt"), delete("pkg/b.txt"), call
    with pytest.raises(RunPaused) as paused:
        await run(*script, capabilities=[Approvals(ask=is_protected)])
    assert [it.args for it in paused.value.requests] == [call.args]
