"""`execute`, and the patterns that allow a command."""

import os
import signal
import subprocess

import pytest

from backstay import LocalBackend, StateBackend
from backstay.core.commands import is_allowed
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


@pytest.mark.parametrize(
    "command",
    [
        "pytest",
        "pytest -q tests/test_*.py",
        "pytest -k 'a; b' \"c | d\"",
        "pytest -q 2>&1 | tail -5",
        "git status && pytest -x",
    ],
)
def test_allowed(command):
    assert is_allowed(command, ["pytest *", "tail *", "git status"])


@pytest.mark.parametrize(
    "command",
    [
        "pytest; rm x",
        "pytest x; rm x",
        "pytest x && rm x",
        "pytest x || rm x",
        "pytest x | sh",
        "pytest x & rm x",
        "pytest x\nrm x",
        "pytest $(rm x)",
        'pytest "$(rm x)"',
        "pytest `rm x`",
        "pytest <(rm x)",
        "pytest > x",
        "pytest 2>/dev/nullx",
        "pytest \\'; rm x; echo \\'",
        "pytest # '\nrm x\n'",
        "pytest 'unclosed",
        "pytest-evil",
        "'pytest x/../evil'",
        "PATH=. pytest",
        "git status --porcelain",
        "",
    ],
)
def test_not_allowed(command):
    assert not is_allowed(command, ["pytest *", "git status"])


@pytest.mark.parametrize("command", ["python=1 rm x", "X=/pytest rm x", "./bin/../../bin/rm x"])
def test_a_wildcard_in_the_program_does_not_let_another_run(command):
    assert not is_allowed(command, ["python* *", "*/pytest *", "./bin/* *"])
