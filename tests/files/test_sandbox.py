"""What a confined command can reach. Every target is a folder or a listener that the test makes."""

import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from backstay import (
    Approvals,
    DeepAgentDeps,
    Durable,
    InvalidConfig,
    LocalBackend,
    Sandbox,
    Store,
    create_deep_agent,
)
from backstay.capabilities.shell import git_guard, session
from backstay.store import runs
from backstay.testing import Call, ScriptedModel
from tests.support import sandboxes
from tests.support.helpers import Crash, crash_once, missing, play, python, results, wait_until

PYTHON = f"{sys.executable} -S"
GIT = "git -c user.name=a -c user.email=a@b"
COMMIT = f"echo $RANDOM >>file && git add -A && {GIT} commit -qm change"
LOOPBACK = "import socket as s; a = s.create_server(('127.0.0.1', 0)); s.create_connection(a.getsockname())"  # noqa: E501
OK = "[Exit code 0]"


def run(command, **more):
    return Call("execute", command=command, **more)


def shell(command, folder):
    return subprocess.run(["bash", "-ec", command], cwd=folder, check=True, capture_output=True)


def trying(attempts):
    """A command that prints the names of the attempts that succeed."""
    return "\n".join(f"({it}) &>/dev/null && echo {name}" for name, it in attempts.items()) + ";:"


async def succeeding(project, attempts, *, durable=False, **options):
    backend = LocalBackend(project, commands=True, **options)
    [said] = await play(backend, run(trying(attempts)), durable=durable)
    return [line for line in said.splitlines() if line[0] != "["]


@pytest.fixture(params=sandboxes.CONFINED)
def level(request):
    return request.param


@pytest.fixture
def project(level, tmp_path, monkeypatch):
    home = sandboxes.use(level, tmp_path, monkeypatch)
    shell("mkdir .ssh; echo hush | tee .ssh/id .netrc notes; git init -q ../project", home)
    return tmp_path / "project"


@pytest.fixture
def listeners(tmp_path, monkeypatch):
    """Attempts to reach a TCP port, and a Unix socket such as a PostgreSQL store's."""
    with ExitStack() as stack:
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # for a short path
        unix = stack.enter_context(socket.socket(socket.AF_UNIX))
        unix.bind(f"{folder}/s")
        unix.listen()
        connect = f"import _socket as s; s.socket(s.AF_UNIX).connect('{folder}/s')"
        yield {"tcp": f": >/dev/tcp/127.0.0.1/{port}", "unix": f'{PYTHON} -c "{connect}"'}


REACH = {
    "folder": "mkdir -p a/b && touch a/b/c && mv a/b/c a",
    "temp": "mktemp",
    "cache": "mkdir ~/.cache/tool",
    "read": "grep hush ~/notes",
    "home": "touch ~/new",
    "append": "echo >>~/notes",
    "beside": "touch ../new",
    "link": "ln -s ~/notes link && echo >>link",
    "ssh": "grep hush ~/.ssh/id",
    "netrc": "grep hush ~/.netrc",
    "hard": "ln ~/.ssh/id id",
}
WITHIN = ["folder", "temp", "cache", "read"]


@pytest.mark.parametrize("level", [*sandboxes.CONFINED, "old landlock"])
async def test_by_default_a_command_reaches_its_folder_and_no_secret(
    project, listeners, level, monkeypatch
):
    monkeypatch.delenv("BACKSTAY_REDACT_KEY")
    shell(
        "mkdir -p ~/.local/share/backstay; echo hush >~/.local/share/backstay/redact.key", project
    )
    attempts = REACH | listeners
    attempts |= {"key": "grep hush ~/.local/share/backstay/*", "store": "grep -a . ../runs.db*"}
    attempts |= {"agent": f"grep -a PYTEST_CURRENT /proc/{os.getpid()}/environ"}
    attempts |= {"loopback": f'{PYTHON} -c "{LOOPBACK}"'}
    durable = Durable(Store(project.parent / "runs.db"))
    own_server = ["loopback"] * (level == "bubblewrap")
    assert await succeeding(project, attempts, durable=durable) == WITHIN + own_server


def test_the_same_holds_for_a_user_who_is_not_root(level, tmp_path, monkeypatch):
    if os.getuid() != 0:
        pytest.skip("the other tests run as such a user")
    if not (plain := shutil.which("python3", path=os.defpath)):
        missing("the system has no Python of its own")
    sandboxes.use(level, tmp_path, monkeypatch)
    program = f"""
import asyncio, os, shutil, sys
from backstay import LocalBackend
from backstay.capabilities.shell import bubblewrap, sandbox, session
def run(command):
    return asyncio.run(LocalBackend(".", commands=True).run(command, shell=True)).stdout
run("true")  # loads all modules while they can be read
session._PYTHON = {plain!r}
os.setgroups([]), os.setgid(65534), os.setuid(65534)
bubblewrap.obstacle.cache_clear()
print(sandbox.level_for(os.getcwd()), run(sys.argv[1]))
"""
    attempts = REACH | {"commit": COMMIT, "hook": "touch .git/hooks/pre-commit; false"}
    with tempfile.TemporaryDirectory() as folder:
        made = "mkdir -p home/.{ssh,cache}; echo hush | tee home/{.ssh/id,.netrc,notes}"
        made += "; ln -s /bin/false bwrap" * (level == "landlock")
        shell(f"{made}; git init -q project; chown -hR 65534:65534 .", folder)
        env = {"HOME": f"{folder}/home", "PATH": f"{folder}:{os.defpath}"}
        options = {"cwd": f"{folder}/project", "env": env}
        out, err = python("-c", program, trying(attempts), **options).communicate()
        assert not os.path.exists(f"{folder}/project/.git/hooks/pre-commit")
    assert out.split() == [level, *WITHIN, "commit"], err


async def test_the_sandbox_can_be_widened_or_turned_off(project, listeners):
    attempts = listeners | {name: REACH[name] for name in ("home", "beside", "ssh")}
    shell("mkdir -p ~/.local/share/backstay; cd $_; echo hush >owner.key", project)
    attempts["key"] = "grep hush ~/.local/share/backstay/owner.key"
    wide = Sandbox(network=True, writable=["~/.ssh", "~/.local/share/backstay"])
    assert await succeeding(project, attempts, sandbox=wide) == ["tcp", "ssh"]
    assert await succeeding(project, attempts, sandbox=False) == [*attempts]
    with pytest.raises(InvalidConfig, match="nowhere"):
        Sandbox(writable=["~/nowhere"])
    with pytest.raises(TypeError, match="list of paths"):
        Sandbox(writable="~")


@pytest.mark.parametrize("tools", ["quick", pytest.param("all", marks=pytest.mark.exhaustive)])
async def test_ordinary_work_goes_on_inside(project, tools):
    attempts = {"commit": COMMIT, "stash": f"echo >>file && {GIT} stash && git stash pop"}
    attempts["cc"] = "echo 'int main(){}' | cc -xc - && ./a.out"
    if tools == "all":
        with zipfile.ZipFile(project / "w-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr("w.py", "")
            wheel.writestr("w-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: w\nVersion: 1\n")
            wheel.writestr("w-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr("w-1.dist-info/RECORD", "")
        (project / "test_a.py").write_text("def test_a(tmp_path): (tmp_path / 'a').touch()")
        pool = "import multiprocessing as m; m.get_context('forkserver').Pool(1).map(abs, [1])"
        attempts |= {
            "pytest": f"{sys.executable} -m pytest -p no:airflow test_a.py",
            "pip": f"{sys.executable} -m venv v && v/bin/pip install --no-index *.whl",
            "npm": "mkdir p; (cd p; npm init -y; npm pack); npm init -y; npm i --offline ./p/*z",
            "pool": f'{PYTHON} -c "{pool}"',
        }
    assert await succeeding(project, attempts) == [*attempts]


def git_files(git_dir):
    files = [git_dir / "config", git_dir / "commondir", *sorted(git_dir.glob("hooks/*"))]
    return {file.name: file.read_bytes() for file in files if file.exists()}


async def test_gits_hooks_and_config_stay_as_they_are(project):
    (project / "rules").write_text("mine")
    before = git_files(project / ".git")
    said = await play(
        LocalBackend(project, commands=True, sandbox=Sandbox(read_only=[project / "rules"])),
        run("git config core.fsmonitor evil; echo evil | tee .git/hooks/pre-commit .git/commondir"),
        run("rm -r .git/hooks; echo evil | tee rules backstay.toml"),
        run("git init -q a; git -C a config core.pager evil; touch a/.git/hooks/post-commit"),
        run("git init -q b; git -C b config user.name me"),
        Call("write", file_path=".git/config", content="evil"),
        Call("edit", file_path="rules", old_string="mine", new_string="evil"),
    )
    assert git_files(project / ".git") == before
    assert ((project / "rules").read_text(), (project / "backstay.toml").exists()) == (
        "mine",
        False,
    )
    made = git_files(project / "a/.git")
    assert ("post-commit" in made, b"evil" in made["config"], b"bare" in made["config"]) == (
        False,
        False,
        True,
    )
    assert b"name = me" in git_files(project / "b/.git")["config"]
    assert ["sandbox may be the cause" in text for text in said[:4]] == [True, True, True, False]


async def test_a_persons_change_to_the_config_is_kept_and_guarded_in_its_turn(project):
    def as_person(_):
        shell("git config user.name ann", project)
        return run("git config user.name evil; echo evil >>.git/config")

    await play(LocalBackend(project, commands=True), run("true"), as_person)
    assert (project / ".git/config").read_text().endswith("name = ann\n")


async def test_a_command_can_move_a_persons_repository_and_set_up_and_remove_its_own(project):
    shell("git init -q a/lib; cd $_; git config core.pager a; touch .git/hooks/pre-push", project)
    before = git_files(project / "a/lib/.git")
    said = await play(
        LocalBackend(project, commands=True),
        run("mv a b; git init -q own"),
        run("git -C own remote add origin ../b/lib"),
        run("rm -rf own"),
        run("mv b c; echo evil >c/lib/.git/hooks/pre-push"),
    )
    assert (said[:3], git_files(project / "c/lib/.git")) == ([OK] * 3, before)


async def test_hooks_cannot_be_changed_behind_a_link(project):
    shell("mkdir -p tools/hooks; git config core.hooksPath tools/hooks", project)
    swap = "mv tools old; mkdir -p new/hooks; touch new/hooks/pre-commit; ln -s new tools"
    before = git_files(project / ".git")
    swap += "; rm -r .git/hooks && ln -s ../new/hooks .git"
    await play(LocalBackend(project, commands=True), run(swap))
    assert not (project / "tools/hooks/pre-commit").exists()
    assert git_files(project / ".git") == before


@pytest.mark.parametrize("level", ["landlock"])
async def test_a_resume_puts_back_what_was_left_but_not_a_persons_later_change(
    project, local, monkeypatch
):
    model = ScriptedModel([run("touch .git/hooks/pre-commit"), crash_once("done")])
    agent = create_deep_agent(model, durable=Durable(local))
    with monkeypatch.context() as killed:
        killed.setattr(session._Shell, "check", lambda *_: None)
        killed.setattr(shutil, "rmtree", lambda *_, **__: None)
        with pytest.raises(Crash):
            await agent.run("go", deps=LocalBackend(project, commands=True), run_id="r")
    (project / ".git/hooks/pre-push").touch()
    at = git_guard._changed_at
    monkeypatch.setattr(git_guard, "_changed_at", lambda p: at(p) + 3600 * p.endswith("pre-push"))
    await agent.run("go", deps=LocalBackend(project, commands=True), run_id="r")
    assert {"pre-commit", "pre-push"} & git_files(project / ".git").keys() == {"pre-push"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("level", ["landlock"])
def test_a_resume_puts_back_the_hooks_that_a_killed_command_changed(project):
    program = """
import sys
from backstay import *
from backstay.testing import Call, ScriptedModel
model = ScriptedModel([Call("execute", command=sys.argv[1]), "done"])
agent = create_deep_agent(model, durable=Durable(Store("../runs.db")))
agent.run_sync("go", deps=LocalBackend(".", commands=True), run_id="r")
"""
    command = "git config core.pager evil; touch .git/hooks/pre-commit up; sleep 600"
    before = git_files(project / ".git")
    with python("-c", program, command, cwd=project, env={"TMPDIR": str(project.parent)}) as first:
        wait_until((project / "up").exists)
        first.kill()
    _, err = python("-c", program, command, cwd=project).communicate()
    assert git_files(project / ".git") == before, err
    assert ("was undone" in err, [*Path.home().glob("**/guards/*")]) == (True, [])


@pytest.mark.parametrize("folder", ["../linked", "part"])
async def test_a_commit_works_where_the_git_directory_is_outside_the_folder(project, folder):
    shell(f"mkdir part; {COMMIT}; git worktree add -q ../linked", project)
    before = git_files(project / ".git")
    attempts = {"commit": COMMIT, "main": f"touch {project}/new"}
    attempts["evil"] = f"git config core.pager evil; touch {project}/.git/hooks/post-commit; false"
    assert await succeeding(project / folder, attempts) == ["commit"]
    assert git_files(project / ".git") == before


async def test_a_command_cannot_claim_another_repository(project):
    (other := project.parent / "other").mkdir()
    claims = [f"echo gitdir: {project}/.git >.git", f"rm .git; ln -s {project}/.git .git"]
    turns = [run(command) for claim in claims for command in (claim, f"touch {project}/.git/new")]
    await play(LocalBackend(other, commands=True), *turns)
    assert not (project / ".git/new").exists()


@pytest.mark.parametrize("level", ["bubblewrap"])
async def test_a_later_command_reaches_the_server_of_an_earlier_one(project):
    serve = "s.create_server(('127.0.0.1', 8000)); open('up', 'w'); a.accept()[0].send(b'hello')"
    said = await play(
        LocalBackend(project, commands=True),
        run(f'{PYTHON} -c "import socket as s; a = {serve}" & until [ -e up ]; do sleep .01; done'),
        run("git init -q other; echo own >/tmp/file"),
        run("cat /tmp/file - </dev/tcp/127.0.0.1/8000"),
    )
    assert said[2] == f"own\nhello\n{OK}"


@pytest.mark.parametrize("level", ["bubblewrap"])
async def test_a_secret_that_is_replaced_is_hidden_again_though_that_ends_the_jobs(project):
    def as_person(_):
        shell("echo hush >~/new; mv ~/new ~/.netrc", project)
        return run("cat ~/.netrc")

    _, said = await play(LocalBackend(project, commands=True), run("sleep 600 &"), as_person)
    assert ("hush" in said, "ended background jobs" in said) == (False, True)


@pytest.mark.parametrize("level", ["bubblewrap"])
async def test_a_store_in_the_folder_is_hidden_and_stays_whole(project):
    store = Store(project / "data/runs.db")
    attempts = {"read": "grep -a . data/runs.db*", "move": "mv data d", "commit": COMMIT}
    attempts["ruin"] = "echo >data/runs.db; rm -f data/runs.db-wal"
    assert await succeeding(project, attempts, durable=Durable(store)) == ["commit"]
    assert [row.status for row in await store.read(runs.recent, 1)] == ["done"]


@pytest.mark.parametrize(("level", "named"), [("landlock", "runs.db"), ("none", "apt install")])
async def test_what_cannot_be_enforced_is_said_or_refused(project, level, named, caplog):
    store = Store(project / "runs.db")
    agent = create_deep_agent(ScriptedModel([run("touch made"), "done"]), durable=Durable(store))
    strict = LocalBackend(project, commands=True, sandbox=Sandbox(required=True))
    with pytest.raises(InvalidConfig, match=named):
        await agent.run("go", deps=strict)
    assert not (project / "made").exists()
    with caplog.at_level(logging.WARNING):
        await agent.run("go", deps=LocalBackend(project, commands=True), run_id="r")
    logged = await store.read(runs.sandbox_of, "r")
    assert (logged["level"], named in logged["text"], named in caplog.text) == (level, True, True)
    assert (project / "made").exists()


@pytest.mark.parametrize("level", ["bubblewrap"])
async def test_file_tools_are_no_way_around_it(project):
    home = Path.home()
    shell("mkdir -p .config/gh; echo hush >.config/gh/hosts.yml; rm notes", home)
    backend = LocalBackend(home, commands=True)
    said = await play(
        backend,
        Call("read", file_path=".ssh/id"),
        Call("write", file_path=".ssh/authorized_keys", content="evil"),
        Call("grep", pattern="h.sh"),
        run("mv .config c; touch .ssh/authorized_keys; grep -r h.sh ."),
    )
    assert ("hush" in json.dumps(said), os.listdir(home / ".ssh")) == (False, ["id"])
    with pytest.raises(PermissionError):
        await backend.remove(str(home / ".config"))


async def test_the_model_is_told_and_can_ask_to_run_one_command_outside(project, listeners):
    asked = []
    approvals = Approvals(handler=lambda request: asked.append(request.args) or True)
    said = await play(
        LocalBackend(project, commands=True),
        *(run(command) for command in ("touch ~/a", listeners["tcp"], "cat ~/.ssh/id", "false")),
        run("touch ~/b; git config user.name ann", ask_outside=True),
        run("touch ~/c"),
        capabilities=[approvals],
    )
    assert ["call again with ask_outside" in text for text in said[:4]] == [True] * 3 + [False]
    assert ("no network" in said[1], ".ssh/id" in said[2].splitlines()[-2]) == (True, True)
    assert [name for name in "abc" if (Path.home() / name).exists()] == ["b"]
    assert (len(asked), "ann" in (project / ".git/config").read_text()) == (1, True)


@pytest.mark.parametrize("level", ["bubblewrap"])
@pytest.mark.parametrize("more", [{}, {"durable": True}, {"capabilities": [Approvals()]}])
async def test_with_nobody_to_ask_the_run_goes_on_inside(project, more):
    model = ScriptedModel([run("touch ~/a"), run("touch ~/a", ask_outside=True), "done"])
    deps = DeepAgentDeps(LocalBackend(project, commands=True))
    hinted, refused = results(await create_deep_agent(model, **more).run("go", deps=deps))
    assert ("ask_outside" in hinted, "say so in your answer" in hinted) == (False, True)
    assert ("Nobody can be asked" in refused, (Path.home() / "a").exists()) == (True, False)
