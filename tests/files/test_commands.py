"""`execute`: the shell, its output, its variables and its jobs."""

import os
import re
from datetime import date

import pytest
from pydantic_ai.workspaces import LocalWorkspaceBackend

from backstay import DeepAgentDeps, Durable, LocalBackend, StateBackend, create_deep_agent
from backstay.capabilities.files import surroundings
from backstay.capabilities.shell.sandbox import level_for
from backstay.core import limits
from backstay.core.terminal_text import last_frame
from backstay.runtime import notes
from backstay.testing import Call, ScriptedModel
from tests.support import sandboxes
from tests.support.helpers import Crash, crash_once, play, python, results, wait_until
from tests.support.sandboxes import is_locked

# It leaves its session and loses its parent, as a daemon does, and has the lock when this ends.
DAEMON = "(setsid flock lock sh -c 'touch up; sleep 600' &); until [ -e up ]; do sleep .01; done"


def run(command, **more):
    return Call("execute", command=command, **more)


async def execute(folder, *commands, **more):
    return await play(LocalBackend(folder, commands=True), *(run(it, **more) for it in commands))


@pytest.fixture(params=[*sandboxes.CONFINED, "none"])
def project(request, tmp_path, monkeypatch):
    sandboxes.use(request.param, tmp_path, monkeypatch)
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


async def test_commands_are_opt_in(tmp_path):
    for backend in (StateBackend(), LocalBackend(tmp_path)):
        [said] = await play(backend, run("touch made"))
        assert "Unknown tool" in said
    assert os.listdir(tmp_path) == []


async def test_output_and_exit_code(project):
    command = r"pwd; printf 'bad \377' >&2; printf ! >/dev/stderr; cat; exit 3"
    assert await execute(project, command, "kill -9 $$") == [
        f"{project}\n[stderr]\nbad �!\n[Exit code 3]",
        "[Exit code 137]",
    ]


async def test_the_shell_is_bash_where_there_is_one(tmp_path):
    line = run("false &> /dev/null && echo passed; [[ a ]] && echo {a,b}")
    for backend in (LocalBackend(tmp_path, commands=True), LocalWorkspaceBackend(tmp_path)):
        assert await play(backend, line) == ["a b\n[Exit code 0]"]
    without = LocalBackend(tmp_path, commands=True, env={"PATH": str(tmp_path)})
    assert await play(without, run("echo $0")) == ["/bin/sh\n[Exit code 0]"]


async def test_nothing_waits_for_a_person(tmp_path, monkeypatch):
    monkeypatch.setenv("EDITOR", "sleep 600;")
    commit = "git init -q; git -c user.name=a -c user.email=a@b commit --allow-empty"
    said = await execute(tmp_path, commit, "read a </dev/tty", "$EDITOR x")
    assert [text[-13:] for text in said] == ["[Exit code 1]"] * 3


def test_output_is_shown_as_a_terminal_would_leave_it():
    frames = {
        "\r\x1b[2K 1%\r\x1b[2K 50%\r100%\r\ndone\n": "100%\ndone\n",
        "\x1b[1;31merror\x1b[0m \x1b]8;;http://a\x1b\\link\x1b]8;;\x07\x1b(B": "error link",
        "a 1\nb 1\n\x1b[2A\x1b[Ka 2\n\x1b[Kb 2\nend": "a 2\nb 2\nend",
        "wait |\b/\b-\bok": "wait ok",
        "last\r": "last",
        "a\r\nb\r\n": "a\r\nb\r\n",
    }
    assert {text: last_frame(text) for text in frames} == frames


async def test_the_model_gets_the_last_frame(tmp_path):
    assert await execute(tmp_path, r"printf '1\r\033[32m2\033[0m'") == ["2\n[Exit code 0]"]


async def test_the_time_limit_ends_all_that_a_command_started_and_keeps_the_output(project):
    locked = []
    [said] = await play(
        LocalBackend(project, commands=True),
        run(f"echo so far; {DAEMON}; sleep 600", timeout=0.3),
        lambda _: locked.append(is_locked(project / "lock")) or "done",
    )
    assert (said, locked) == ("so far\n[Timed out after 0.3 s, and was killed]", [False])


async def test_endless_output_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "OUTPUT_BYTES", 10_000)
    [said] = await execute(tmp_path, "yes")
    assert said.startswith("y\n") or ".backstay/" in said
    assert "Killed for printing over 10,000 bytes" in said[-500:]


async def test_a_job_goes_on_and_can_be_read_and_killed_and_ends_with_the_run(project):
    job = "mkfifo go; (read word <go; echo $word; exec sleep 600) & echo $! >pid"
    wait = "until grep -q later $TMPDIR/job-1.log; do sleep .01; done"
    started, read, *_ = await play(
        LocalBackend(project, commands=True),
        run(job),
        run(f"echo later >go; {wait}; kill $(cat pid) && cat $TMPDIR/job-1.log"),
        run(DAEMON),
        lambda _: is_locked(project / "lock") and "done",
    )
    log = re.search(r"background.* its log (\S+)\]", started)[1]
    assert (read[:6], read[-13:]) == ("later\n", "[Exit code 0]")
    assert (is_locked(project / "lock"), os.path.exists(os.path.dirname(log))) == (False, False)


async def test_a_command_that_kills_its_supervisor_ends_with_it(project):
    lost, after = await execute(project, f"{DAEMON}; kill -9 $PPID", "flock -n lock true")
    assert ("was killed" in lost, after) == (True, "[Exit code 0]")


@pytest.mark.parametrize("action", ["write_bytes", "make_dir", "remove", "move", "list_dir"])
async def test_a_job_cannot_lead_a_file_tool_outside_by_swapping_in_a_link(tmp_path, action):
    for folder in ("root/sub/a", "outside/a"):
        (tmp_path / folder).mkdir(parents=True)

    class Raced(LocalBackend):
        def _pinned(self, real):
            if not (sub := self.root / "sub").is_symlink():
                sub.rename(self.root / "old")
                sub.symlink_to(tmp_path / "outside")
            return super()._pinned(real)

    arguments = {"write_bytes": ("sub/b", b""), "make_dir": ["sub/b"], "move": ("sub/a", "b")}
    backend = Raced(tmp_path / "root", commands=True)
    with pytest.raises(OSError, match="changed it just now"):
        await getattr(backend, action)(*arguments.get(action, ["sub/a"]))
    assert os.listdir(tmp_path / "outside") == ["a"]


async def test_a_sub_agent_shares_the_sandbox_and_the_jobs(tmp_path, monkeypatch):
    home = sandboxes.use("bubblewrap", tmp_path, monkeypatch)
    (project := tmp_path / "project").mkdir()
    model = ScriptedModel(
        [Call("task", prompt="start"), run("flock -n lock true"), "done"],
        tasks={"start": [run(f"touch ~/out; {DAEMON}"), "ok"]},
    )
    result = await create_deep_agent(model).run("go", deps=LocalBackend(project, commands=True))
    assert (results(result)[-1], (home / "out").exists()) == ("[Exit code 1]", False)
    assert not is_locked(project / "lock")


def test_a_kill_of_the_agent_ends_its_commands(project):
    is_confined = level_for(str(project)) != "none"
    program = f"""
import asyncio, backstay, os
async def main():
    backend = backstay.LocalBackend(".", commands=True, sandbox={is_confined})
    await backend.run({DAEMON!r}, shell=True)
    os.fork() or (open("../forked").read(), os._exit(0))
    await backend.run("touch busy; flock other sleep 600", shell=True)
asyncio.run(main())
"""
    os.mkfifo(project.parent / "forked")
    process = python("-c", program, cwd=project, env={"TMPDIR": str(project.parent)})
    with process, open(project.parent / "forked", "w"):  # a forked child outlives the agent
        wait_until((project / "busy").exists)
        was_alive = is_locked(project / "lock")
        process.kill()
        wait_until(lambda: not (is_locked(project / "lock") or is_locked(project / "other")))
    assert was_alive


async def test_a_resumed_run_keeps_its_temporary_folder_and_hears_that_jobs_ended(tmp_path, local):
    script = [run("echo kept >$TMPDIR/a; sleep 600 &"), crash_once(run("cat $TMPDIR/a")), "done"]
    agent = create_deep_agent(ScriptedModel(script), durable=Durable(local))
    with pytest.raises(Crash):
        await agent.run("go", deps=LocalBackend(tmp_path, commands=True), run_id="r")
    result = await agent.run("go", deps=LocalBackend(tmp_path, commands=True), run_id="r")
    assert re.match(r"kept\n.*ended all earlier background jobs", results(result)[-1])


async def test_commands_get_settings_and_no_secrets(tmp_path, monkeypatch):
    settings = {"HTTPS_PROXY": "http://proxy:3128", "JAVA_HOME": "/opt/jdk", "CI": "true"}
    settings |= {"GOFLAGS": "-mod=mod", "RUST_LOG": "debug", "APP_WORKERS": "4", "DATA": "/usr"}
    secrets = dict.fromkeys(["ANTHROPIC_API_KEY", "MY_TOKEN", "DATABASE_URL", "STRIPE"], "hush-1")
    secrets |= dict.fromkeys(["PIP_INDEX_URL", "HTTP_PROXY"], "http://me:hush@host")
    secrets |= dict.fromkeys(["NODE_AUTH_TOKEN", "UV_PUBLISH_PASSWORD", "BASH_ENV"], "hush-1")
    secrets |= {"MAVEN_OPTS": "-Ddb.password=hush", "npm_config__auth": "hush-1"}
    secrets |= {"UV_INDEX_URL": "https://index/hush9Xk2Lq7Zp4Vb8Nw3/simple"}
    for name, value in (settings | secrets).items():
        monkeypatch.setenv(name, value)
    backend = LocalBackend(tmp_path, commands=True, env={"MODE": "test"})
    [said] = await play(backend, run("env; cat /proc/$PPID/environ"))
    assert "hush" not in said
    assert {f"{name}={value}" for name, value in settings.items()} | {"MODE=test"} <= {
        *said.splitlines()
    }


async def test_a_new_date_is_a_new_note_that_spoils_no_replay(tmp_path, local, monkeypatch):
    def set_day(day):
        today = classmethod(lambda _: date(2030, 1, day))
        monkeypatch.setattr(surroundings, "date", type("Date", (), {"today": today}))

    def told(messages):
        parts = (part for message in messages for part in message.parts)
        return [part.content[0].content for part in parts if notes.kind_of(part) == "note"]

    monkeypatch.setattr(limits, "CHECKPOINT_STEPS", 2)
    replayed = []
    steps = [Call("glob", pattern=name) for name in "abcd"]
    agent = create_deep_agent(
        ScriptedModel([*steps, crash_once(Call("ls")), "done"]), durable=Durable(local)
    )
    agent.instructions(lambda ctx: replayed.append(ctx.run_step) or "")
    deps = DeepAgentDeps(LocalBackend(tmp_path, commands=True))
    set_day(1)
    with pytest.raises(Crash):
        await agent.run("go", deps=deps, run_id="r")
    set_day(2)
    replayed.clear()
    first, second = told((await agent.run("go", deps=deps, run_id="r")).all_messages())
    assert (f"{tmp_path}, on {os.uname().sysname}" in first, "2030-01-01" in first) == (True, True)
    assert "Wednesday, 2030-01-02" in second
    assert 2 not in replayed  # it went on from a checkpoint


async def test_a_fold_keeps_the_note(tmp_path):
    seen = []

    def turn(messages):
        seen.append((str(messages).count("Your working folder is"), "folded" in str(messages)))
        return [f"Step {len(seen)}. " * 400, Call("glob", pattern=f"{len(seen)}")]

    agent = create_deep_agent(ScriptedModel([turn] * 12 + ["done"], context_window=10_000))
    await agent.run("go", deps=LocalBackend(tmp_path))
    assert set(seen) == {(1, False), (1, True)}
