"""What commands do to a folder is shown by `diff`, and taken back by `undo`."""

import asyncio
import os
import shutil
import subprocess
import time
from itertools import count as numbers
from pathlib import Path
from types import SimpleNamespace

import pytest

from backstay import LocalBackend, Store, create_deep_agent
from backstay.core import deltas, limits
from backstay.core.codec import pack
from backstay.core.rejections import NotAllowed, NotFound, VersionConflict
from backstay.guards import Redact
from backstay.store import copies, folder_log, runs, scans, schema
from backstay.store.database import Transaction
from backstay.testing import Call, ScriptedModel
from backstay.workspace import disk
from backstay.workspace.folders import undo, write_as_of
from backstay.workspace.recording import Recorder
from tests.changes.support import count, execute, person, run, sh, state
from tests.support.faults import DyingStore, Killed, lapse_leases
from tests.support.helpers import Crash, backstay, command, crash_once, python, wait_until
from tests.support.sessions import then

LINES = "".join(f"line {n}\n" for n in range(1, 21))
SECRET = "s3cr3t-Value-of-the-db"


@pytest.fixture(autouse=True)
def before(tmp_path):
    Path("a.txt").write_text(LINES)
    sh("mkdir -p src empty; echo 'x = 1' > src/old.py; echo mine > mine.txt; chmod 600 mine.txt")
    return state()


async def test_diff_is_a_patch_of_all_that_commands_did(store, before, tmp_path_factory):
    shutil.copytree(".", copy := tmp_path_factory.mktemp("copy") / "folder")
    await run(
        execute("mv src/old.py src/new.py; rm mine.txt; ln -s a.txt link; touch blank"),
        Call("edit", file_path="a.txt", old_string="line 1\n", new_string="one\n"),
        execute("sed -i s/one/uno/ a.txt; chmod +x a.txt; echo hi > 'odd\"\nname'"),
        store=store,
    )
    shown = command("diff", "r", "--store", store.location)
    assert ("one" in shown.stdout, shown.stderr) == (False, "")
    assert "src/old.py was renamed to src/new.py" in shown.stdout
    subprocess.run(["git", "apply"], input=shown.stdout_bytes, cwd=copy, check=True)
    assert state(copy) == state()
    assert [diff.steps for diff in store.read_sync(folder_log.diffs, "r", "a.txt")] == [[2, 3]]
    command("undo", "r", "--store", store.location)
    assert state() == before


async def test_a_persons_changes_between_commands_and_since_are_kept():
    await run(
        execute("sed -i 's/line 1$/one/' a.txt; mv src/old.py new.py; mkdir made; touch made/x"),
        person("sed -i s/'line 10'/ten/ a.txt; echo p > p.txt", execute("echo end >> a.txt")),
    )
    sh("sed -i s/'line 5'/five/ a.txt; echo 'y = 2' >> new.py; touch made/mine")
    assert "p.txt" not in (shown := command("diff", "r").stdout)
    assert "+ten" not in shown
    command("undo", "r")
    assert Path("a.txt").read_text() == LINES.replace("line 10", "ten").replace("line 5", "five")
    assert Path("src/old.py").read_text() == "x = 1\ny = 2\n"
    assert (os.listdir("made"), Path("p.txt").exists()) == (["mine"], True)


async def test_undo_takes_a_step_or_paths_and_can_be_undone(before, monkeypatch):
    await run(execute("echo 1 > one"), execute("chmod 700 src"), execute("rm -r src; echo 3 > one"))
    after = state()
    assert "old.py" not in command("diff", "r", "one").stdout
    assert "mode of src" in command("diff", "r", "--step", "2").stdout
    monkeypatch.chdir("empty")
    assert "--redo" in command("undo", "r", "../src/old.py").stderr
    monkeypatch.chdir("..")
    assert (Path("one").read_text(), os.stat("src").st_mode & 0o777) == ("3\n", 0o700)
    command("undo", "r", "--to", "1")
    assert Path("one").read_text() == "1\n"
    for arguments, error in [(["--to", "1"], "after step 1"), (["a.txt"], "no change to a.txt")]:
        with pytest.raises(NotFound, match=error):
            command("undo", "r", *arguments)
    command("undo", "r")
    assert state() == before
    for _ in range(3):
        command("undo", "r", "--redo")
    assert state() == after
    with pytest.raises(NotFound, match="no undo"):
        command("undo", "r", "--redo")


async def test_a_clash_has_two_ways_on_and_neither_loses_anything(before):
    await run(execute("echo theirs > a.txt; rm mine.txt"))
    Path("a.txt").write_text("my own\n")
    with pytest.raises(VersionConflict, match=r"(?s)a\.txt.*--keep-mine"):
        command("undo", "r")
    assert "a.txt was left" in command("undo", "r", "--keep-mine").stderr
    assert (Path("a.txt").read_text(), Path("mine.txt").exists()) == ("my own\n", True)
    command("undo", "r", "--force")
    assert state() == before
    command("undo", "r", "--redo")
    assert Path("a.txt").read_text() == "my own\n"


async def test_undo_writes_through_no_link_and_keeps_a_folder_that_a_person_filled(
    tmp_path_factory,
):
    await run(execute("rm src/old.py mine.txt; mkdir mine.txt"))
    sh(f"rmdir src; ln -s {(outside := tmp_path_factory.mktemp('outside'))} src; touch mine.txt/p")
    with pytest.raises(VersionConflict, match=r"(?s)holds other files.*a link"):
        command("undo", "r")
    assert os.listdir(outside) == []


async def test_what_has_no_copy_is_named_and_never_deleted(monkeypatch):
    monkeypatch.setattr(limits, "COPIED_FILE_BYTES", 1_000)
    sh("echo build/ > .gitignore; mkdir build; echo b > build/b; seq 999 > big; seq 998 > big2")
    before = state()
    await run(
        execute("mv build out; mv big src/huge; rm big2; seq 997 > new"),
        execute("mkdir -p pkg/__pycache__; touch pkg/__pycache__/x.pyc"),
    )
    shown = command("diff", "r")
    assert "big2 was deleted. No copy was kept: it is too large" in shown.stdout
    assert "pycache" not in shown.output
    assert "not on record: out/" in shown.stderr
    said = command("undo", "r").stderr
    assert "big2 could not be brought back" in said
    assert "new was left as it is" in said
    del before["big2"]
    assert state() == before | {"new": state()["new"]}


async def test_ignoring_a_folder_does_not_hide_what_is_done_to_it(before):
    await run(execute("echo src/ > .gitignore; rm src/old.py"))
    command("undo", "r")
    assert state() == before


async def test_the_runs_own_files_in_an_ignored_folder_are_followed():
    sh("echo build/ > .gitignore; mkdir -p build/deep; echo old > build/gone")
    before = state()
    await run(
        [
            Call("write", file_path="build/deep/f", content="1\n"),
            Call("read", file_path="build/gone"),
        ],
        execute("echo 2 > build/deep/f"),
        Call("delete", file_path="build/gone"),
        execute("echo new > build/gone; echo 3 >> build/deep/f"),
    )
    command("undo", "r")
    assert state() == before


async def test_nested_repositories_are_recorded_and_a_moved_head_is_named():
    sh("git init -q -b main; git init -q src; git -C src add .; git -C src commit -qm a")
    sh("git add a.txt; git commit -qm a; git pack-refs --all")
    before, was = state(), sh("git rev-parse HEAD")[:10]
    await run(execute("rm src/old.py a.txt; git -c user.name=a -c user.email=a@b commit -qam b"))
    assert f"moved from main at {was} to main at " in command("undo", "r").stderr
    assert state() == before
    await run(execute("git -C src mv old.py new.py"), run_id="s")
    assert "src was written, and undo leaves it alone" in command("undo", "s").stderr
    await run(execute("touch a.txt; echo new > new.txt; git status"), run_id="t")
    assert "index" not in command("undo", "t").stderr


async def test_secrets_come_back_exact_and_are_not_readable(store, monkeypatch):
    sh(f"echo .env > .gitignore; printf 'DB_PASSWORD={SECRET}\\r\\nDEBUG=0\\r\\n' > .env")
    sh(f"printf '\\0{SECRET}' > key.bin; echo API_TOKEN={SECRET}2 > untouched.env")
    before = state()
    script = execute("sed -i s/=0/=1/ .env; rm key.bin"), execute("cp .env b.txt")
    await run(*script, store=store, capabilities=[Redact()])
    sh("sed -i s/-db/-mine/ b.txt")
    monkeypatch.setenv("BACKSTAY_REDACT_KEY", "another")
    shown = command("diff", "r", "--store", store.location).stdout
    assert "+DEBUG=1" in shown
    with pytest.raises(NotAllowed, match="BACKSTAY_REDACT_KEY"):
        undo(store, "r")
    monkeypatch.setenv("BACKSTAY_REDACT_KEY", "the-key-of-all-tests")
    undo(store, "r", on_clash="overwrite")
    assert state() == before

    def readable(tx):
        found = tx.rows("SELECT digest FROM backstay_copies WHERE sealed = 0")
        return b"".join(copies.load(tx, digest) for (digest,) in found)

    assert "s3cr3t" not in shown + store.read_sync(readable).decode()


async def test_a_store_in_the_folder_is_left_alone(before):
    await run(execute("rm a.txt"), execute("true"), store=(store := Store("runs.db")))
    assert undo(store, "r") == [os.path.abspath("a.txt")]
    assert {path for path in state() if not path.startswith("runs.db")} == before.keys()


@pytest.mark.parametrize("after_commit", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
async def test_a_kill_at_any_commit_leaves_it_undoable(before, tmp_path_factory, after_commit):
    script = execute(f"rm -r src; echo TOKEN=ghp_{'a1B2' * 9} >> a.txt".replace("ghp_", "gh''p_"))
    for at in numbers(5):
        store = Store(tmp_path_factory.mktemp("store") / "runs.db")
        dying = DyingStore(store.name, at, after_commit=after_commit)
        try:
            await run(script, store=dying, capabilities=[Redact()])
        except* Killed:
            lapse_leases(store)
        if state() != before:
            shown = command("diff", "r", "--store", store.name).stdout
            assert ("-x = 1" in shown, "ghp_" in shown) == (True, False)
            undo(store, "r")
        assert state() == before
        if not dying.dead:
            break


@pytest.fixture
async def cut_off(monkeypatch):
    """A run that was killed in a command, which had deleted a file."""
    store, scan = DyingStore(None, 10**6, after_commit=False), Recorder.scan

    def dying(*args, **options):
        store.dead = store.dead or bool(options.get("closing"))
        scan(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "scan", dying)
        with pytest.raises((Killed, BaseExceptionGroup)):
            await run(execute("rm mine.txt"), store=store)
    lapse_leases(Store())


async def test_a_cut_off_command_is_the_runs_after_a_resume(cut_off, before):
    await run(execute("rm mine.txt"), person("touch p", execute("touch more")))
    assert "a kill cut off, and count as the run's" in command("undo", "r").stderr
    assert state().keys() == {*before, "p"}


async def test_a_later_run_is_not_blamed_on_the_cut_off_one(cut_off, before):
    await run(Call("write", file_path="w", content=""), execute("touch x"), run_id="later")
    command("undo", "r")
    assert state().keys() == {*before, "w", "x"}


@pytest.mark.slow
@pytest.mark.parametrize("is_resumed", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_a_real_kill_is_undone_but_not_what_a_person_did_after_it(provider, before, is_resumed):
    provider.script = [execute("rm -r src; echo x >> a.txt; touch began; sleep 60"), "done"]
    with python(
        "-m", "backstay", "run", "go", "--id", "r", "--allow-all", env=provider.env()
    ) as it:
        wait_until(Path("began").exists)
        it.kill()
    time.sleep(0.02)  # past the tick of the file system's clock
    last_seen = time.time() - limits.LAST_WRITE_SECONDS
    Store().write_sync(Transaction.execute, "UPDATE backstay_leases SET renewed_at = ?", last_seen)
    time.sleep(0.05)
    Path("mine.txt").write_text("mended\n")
    if is_resumed:
        assert backstay("resume", "r", env=provider.env()).returncode == 0
    assert "only an undo that names them takes them back: mine.txt" in command("undo", "r").stderr
    assert state() == before | {"mine.txt": (0o100600, b"mended\n")}
    command("undo", "r", "mine.txt")
    assert state() == before


@pytest.mark.parametrize("outlives_the_run", [False, True])
async def test_a_background_job_is_the_runs_for_as_long_as_it_lives(before, outlives_the_run):
    signal = Path("empty/go")
    wait = f"until [ -e {signal} ]; do sleep 0.01; done"

    async def meanwhile():
        signal.touch()
        await asyncio.to_thread(wait_until, lambda: not Path("mine.txt").exists())
        if not outlives_the_run:
            await asyncio.to_thread(
                wait_until, lambda: not Store().read_sync(scans.of_run, "r", only_open=True)
            )
            Path("p").touch()

    job = execute(f"({wait}; rm mine.txt; sleep {60 * outlives_the_run}) &")
    await run(job, then(meanwhile, Call("ls")))
    assert "while a background job was running" in command("undo", "r").stderr
    assert state().keys() - before.keys() == (set() if outlives_the_run else {"p"})
    assert Path("mine.txt").exists()


def test_what_a_command_locks_is_restored_for_an_ordinary_user():
    script = """
import os, tempfile
from tests.changes.support import sh, state
from backstay import Store
from backstay.core.masking import NOTHING
from backstay.store import runs
from backstay.workspace.folders import undo
from backstay.workspace.recording import Recorder
import cryptography.hazmat.primitives.ciphers.aead, pathspec
os.getuid() or os.setuid(65534)
with tempfile.TemporaryDirectory() as top:
    store = Store(f"{top}/store.db")
    os.mkdir(root := os.path.realpath(f"{top}/root"))
    os.chdir(root)
    sh("mkdir a b c; echo 1 | tee a/f b/f c/f f g")
    before, recorder = state(), Recorder(store, "r", root, b"")
    store.write_sync(runs.create, "r")
    recorder.scan(NOTHING, opening=recorder.new_watch("command", NOTHING, 60))
    sh("echo 2 | tee a/f a/new g; mkdir -p d/e; chmod -R a-w a d g; chmod 0 b f; chmod 644 c")
    undo(store, "r")
    assert state() == before
"""
    with python("-c", script) as process:
        assert (process.communicate()[1], process.returncode) == ("", 0)


async def test_a_persons_edits_follow_a_file_back_through_its_renames():
    await run(
        execute("mv a.txt b.txt"),
        execute("mv b.txt c.txt"),
        person("sed -i 's/line 10/ten/' c.txt", execute("echo end >> c.txt")),
    )
    sh("sed -i 's/line 5/five/' c.txt")
    command("undo", "r")
    assert Path("a.txt").read_text() == LINES.replace("line 10", "ten").replace("line 5", "five")


async def test_a_file_that_is_renamed_and_changed_at_once_is_one_file(tmp_path_factory):
    shutil.copytree(".", copy := tmp_path_factory.mktemp("copy") / "folder")
    await run(execute("mv a.txt b.txt; sed -i '1,12s/ /  /' b.txt; chmod +x b.txt; mv mine.txt m"))
    shown = command("diff", "r")
    assert ("rename to b.txt" in shown.stdout, "line 20" in shown.stdout) == (True, False)
    subprocess.run(["git", "apply"], input=shown.stdout_bytes, cwd=copy, check=True)
    assert state(copy)["b.txt"] == state()["b.txt"]
    sh("sed -i 's/line 20/twenty/' b.txt")
    command("undo", "r", "b.txt")
    assert Path("a.txt").read_text() == LINES.replace("line 20", "twenty")
    assert sorted(os.listdir()) == ["a.txt", "empty", "m", "src"]


async def test_a_fork_has_nothing_of_later_steps_or_later_runs(before, tmp_path_factory):
    await run(Call("ls"), execute("mkdir node_modules; touch node_modules/x; rm mine.txt"))
    await run(execute("rm -r src; touch later"), run_id="later")
    write_as_of(Store(), "r", 1, ".", fork := str(tmp_path_factory.mktemp("fork")))
    assert state(fork) == before


async def test_parallel_sub_agents_log_each_change_once_at_their_parents_step(before):
    wait = "until [ -e {} ]; do sleep 0.01; done"
    edit = Call("edit", file_path="a.txt", old_string="line 1\n", new_string="one\n")
    scripts = {
        "go": [Call("ls"), [Call("task", prompt=name) for name in "AB"], "done"],
        "A": [execute(f"echo end >> a.txt; touch began; {wait.format('w')}; rm mine.txt"), "a"],
        "B": [execute(wait.format("began")), edit, Call("write", file_path="w", content=""), "b"],
    }

    def turn(messages):
        prompt = next(p.content for p in messages[0].parts if p.part_kind == "user-prompt")
        return scripts[prompt][len(messages) // 2]

    await run(*[turn] * 5)
    log = Store().read_sync(folder_log.log, "r")
    assert sorted((it.path, it.step) for it in log) == [
        (path, 2) for path in ("a.txt", "a.txt", "began", "mine.txt", "w")
    ]
    command("undo", "r")
    assert state() == before


async def test_two_live_runs_in_a_folder_are_warned_of(caplog):
    async def second():
        while not Path("began").exists():
            await asyncio.sleep(0.01)
        await run(execute("touch go"), run_id="second")

    await asyncio.gather(run(execute("touch began; until [ -e go ]; do sleep .01; done")), second())
    assert f"Another run is live in {os.getcwd()}: r." in caplog.text
    said = command("diff", "r").stderr + command("diff", "second").stderr
    assert "another run's command was running too" in said


async def test_runs_that_share_a_folder_log_each_change_once(before, monkeypatch):
    # They wait for each other on the event loop, and none for its own lock in a thread.
    monkeypatch.setattr(disk, "time", SimpleNamespace(monotonic=time.monotonic))

    def script(n):
        pairs = (
            (execute(f"touch c{n}{k}"), Call("write", file_path=f"w{n}{k}", content="w"))
            for k in range(2)
        )
        return [call for pair in pairs for call in pair]

    await asyncio.gather(*(run(*script(n), run_id=f"r{n}") for n in range(3)))
    logs = [Store().read_sync(folder_log.log, f"r{n}") for n in range(3)]
    assert sorted(it.path for log in logs for it in log) == sorted(state().keys() - before.keys())


async def test_copies_are_stored_once_and_pruned_with_their_runs(store, before, tmp_path_factory):
    def prune(*run_ids):
        for run_id in run_ids:
            aging = "UPDATE backstay_runs SET updated_at = 0 WHERE id = ?"
            store.write_sync(Transaction.execute, aging, run_id)
        command("prune", "--store", store.location, "--days", "1", "--unfinished")

    sh("seq 30000 | shuf > long; cp long same")
    long = Path("long").read_text()
    await run(*(execute(f"echo {n} >> long") for n in "abc"), store=store)
    size = "SELECT sum(length(data)) FROM backstay_copies"
    assert store.read_sync(lambda tx: tx.value(size)) < len(long)
    copied = count(store, "copies")
    await run(execute("cp a.txt b.txt; rm long"), store=store, run_id="later")
    assert count(store, "copies") == copied

    write_as_of(store, "r", 2, ".", fork := str(tmp_path_factory.mktemp("fork")))
    store.write_sync(runs.create, "fork")
    store.write_sync(folder_log.copy_log, "r", "fork", 2, fork)
    prune("r")
    assert Path(fork, "long").read_text() == long + "a\nb\n"
    for run_id in ("fork", "later"):
        undo(store, run_id)
    assert (Path(fork, "long").read_text(), Path("long").read_text()) == (long, long + "a\nb\nc\n")
    prune("fork", "later")
    assert count(store, "copies") == count(store, "scanned") == 0


async def test_a_large_folder_is_copied_up_to_a_limit_smallest_first(monkeypatch):
    monkeypatch.setattr(limits, "COPIED_BYTES", 20_000)
    sh("seq 2000 > small; seq 4000 > large")
    await run(execute("rm small large"))
    assert "large could not be brought back" in command("undo", "r").stderr
    assert Path("small").exists()


@pytest.mark.parametrize("version", [1, 2])
def test_the_records_of_earlier_formats_diff_and_undo(new_store, before, version, monkeypatch):
    def record(tx, path, made, original, previous, content, diff):
        later = (it and deltas.encode(it, original or b"") for it in (previous, content))
        tx.execute(
            "INSERT INTO backstay_folder_changes VALUES ('r', ?, 1, 'written', ?, ?, ?, ?, ?)",
            *(os.path.abspath(path).encode(), made, original and deltas.encode(original, b"")),
            *(*later, pack(diff)),
        )

    def fill(tx):
        tx.execute(
            "INSERT INTO backstay_runs (id, tenant, title, status, created_at, updated_at, root) "
            "VALUES ('r', 'default', '', 'done', 1, 1, 'r')"
        )
        record(tx, "d/e/new", 2, None, None, b"new\n", diffs[1])
        record(tx, "a.txt", 0, old := LINES.encode(), b"1\n" + old, b"1\n2\n" + old, diffs[0])

    diffs = ["--- a/a.txt\n+++ b/a.txt\n@@ masked\n", "--- /dev/null\n+++ b/d/e/new\n@@ new\n"]
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:version])
        new_store.read_sync(lambda tx: tx.database).attempt(fill, "migrate")
    sh("mkdir -p d/e; echo new > d/e/new")
    Path("a.txt").write_text("1\n" + LINES)  # a kill prevented the last write
    assert command("diff", "r", "--store", new_store.location).stdout == "".join(diffs)
    with pytest.raises(NotAllowed, match="did not record steps"):
        command("undo", "r", "--to", "1", "--store", new_store.location)
    command("undo", "r", "d/e/new", "--store", new_store.location)
    command("undo", "r", "--store", new_store.location)
    assert state() == before


async def test_a_repository_that_a_command_moved_is_put_back_whole():
    sh("git init -q old; cd old; touch f; git add f; git commit -qm first; cd ..; git init -q gone")
    model = ScriptedModel([execute("mv old new; rm -rf gone; git init -q made"), "done"])
    backend = LocalBackend(".", commands=True, sandbox=False)
    await create_deep_agent(model, durable=True).run("go", deps=backend, run_id="r")
    command("undo", "r")
    assert sh("cd old; git log --format=%s; git status -s") == "first\n"
    assert [Path(path).exists() for path in ("new", "gone/.git", "made/.git")] == [
        False,
        False,
        True,
    ]


async def test_undo_names_the_files_that_a_person_may_have_saved_during_a_command():
    await run(Call("write", file_path="sure", content="x"), execute("echo saved > doubtful"))
    assert "a redo brings it back: doubtful." in command("undo", "r").stderr
    command("undo", "r", "--redo")
    assert Path("doubtful").read_text() == "saved\n"


async def test_a_run_that_is_resumed_after_an_undo_is_told_of_it():
    def note(messages):
        return Call("write", file_path="told", content=str(messages[-1].parts[-1].content))

    script = Call("write", file_path="work", content="x"), crash_once("done")
    with pytest.raises(Crash):
        await run(*script)
    command("undo", "r")
    await run(script[0], note)
    assert "Your changes to these were undone: work." in Path("told").read_text()


async def test_a_link_that_takes_a_folders_place_brings_no_outside_file_into_the_log(
    tmp_path_factory, monkeypatch
):
    (outside := tmp_path_factory.mktemp("outside") / "f").write_text("private")
    sh("mkdir box; echo own > box/f")
    listdir, box = os.listdir, os.path.abspath("box")

    def swapped(path):
        if path == box and not os.path.islink(box):
            sh(f"mv box aside; ln -s {outside.parent} box")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", swapped)
    [said] = await run(Call("move", file_path="box", new_path="crate"))
    assert ("changed it just now" in said, command("diff", "r").stdout) == (True, "")
