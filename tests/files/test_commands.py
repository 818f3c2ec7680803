"""`execute`: the shell, its output and its jobs."""

import os
import signal
import subprocess

from backstay import LocalBackend, StateBackend
from backstay.testing import Call
from tests.support.helpers import play, wait_until


async def execute(folder, command, **more):
    [said] = await play(
        LocalBackend(folder, commands=True), Call("execute", command=command, **more)
    )
    return said


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


async def test_commands_are_opt_in(tmp_path):
    for backend in (StateBackend(), LocalBackend(tmp_path)):
        [said] = await play(backend, Call("execute", command="touch made"))
        assert "Unknown tool" in said
    assert os.listdir(tmp_path) == []


async def test_output_and_exit_code(tmp_path):
    said = await execute(tmp_path, r"pwd; printf 'bad \377' >&2; cat; exit 3")
    assert said == f"{tmp_path}\n[stderr]\nbad �\n[Exit code 3]"


async def test_the_time_limit_ends_the_whole_group_and_keeps_the_output(tmp_path):
    said = await execute(tmp_path, "sleep 600 & echo $!; sleep 600", timeout=0.5)
    child, ending = said.splitlines()
    assert ending == "[Timed out after 0.5 s, and was killed]"
    wait_until(lambda: not is_alive(child))


async def test_a_background_child_does_not_hold_the_call(tmp_path):
    child, ending = (await execute(tmp_path, "sleep 600 & echo $!")).splitlines()
    os.kill(int(child), signal.SIGKILL)
    assert ending == "[Exit code 0]"


async def test_endless_output_is_bounded(tmp_path):
    said = await execute(tmp_path, "yes")
    assert len(said) < 11_000_000
    assert said.startswith("y\n") or ".backstay/" in said
    assert "Killed for printing over" in said[-500:]


async def test_commands_get_no_keys(tmp_path, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "MY_TOKEN", "DATABASE_URL"):
        monkeypatch.setenv(name, "hush-hush")
    backend = LocalBackend(tmp_path, commands=True, env={"MODE": "test"})
    [said] = await play(backend, Call("execute", command="env"))
    assert "hush-hush" not in said
    assert "MODE=test" in said
