"""Small things that many tests need."""

import gzip
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from pydantic_ai.messages import ToolReturnPart

from backstay import DeepAgentDeps, create_deep_agent
from backstay.cli.main import app
from backstay.testing import ScriptedModel
from tests.support import forks

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"


class Crash(Exception):
    """Stands for whatever ends an attempt."""


def missing(reason):
    """Skip a test whose system program is missing. In CI that is a failure."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def public_data(name):
    path = DATA / f"{name}.jsonl.gz"
    if not path.exists():
        pytest.skip(f"the public data set {name} is not in ../shared/data")
    with gzip.open(path) as file:
        return [json.loads(line) for line in file]


def crash_once(then):
    """A scripted turn that fails the first time."""
    pending = [Crash()]

    def turn(_):
        if pending:
            raise pending.pop()
        return then

    return turn


async def drain(ctx, events):
    """An event stream handler that only makes a run stream."""
    async for _ in events:
        pass


def returns(messages):
    messages = messages.all_messages() if hasattr(messages, "all_messages") else messages
    return [part for m in messages for part in m.parts if isinstance(part, ToolReturnPart)]


def results(messages):
    return [part.content for part in returns(messages)]


async def play(backend, *turns, **options):
    """What the tools answer to these turns."""
    agent = create_deep_agent(ScriptedModel([*turns, "done"]), **options)
    result = await agent.run("go", deps=DeepAgentDeps(backend=backend))
    assert result.output == "done"
    return results(result)


def python(*arguments, env=None, fresh=False, **options):
    """Start Python in a new process that can import the tests' support.

    It has Backstay loaded already, unless it is `fresh` or needs an interpreter of its own.
    """
    arguments = list(map(str, arguments))
    can_fork = (
        sys.platform == "linux"
        and options.keys() <= forks.OPTIONS
        and (arguments[0] in ("-c", "-m") or not arguments[0].startswith("-"))
        and not any(name.startswith(("PYTHON", "LC_", "LANG")) for name in env or ())
    )
    return (forks.Forked if can_fork and not fresh else subprocess.Popen)(
        [sys.executable, *arguments],
        env={**os.environ, "PYTHONPATH": f"{ROOT}/src:{ROOT}", **(env or {})},
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options},
    )


def backstay(*arguments, stdin="", **options):
    with python("-m", "backstay", *arguments, stdin=subprocess.PIPE, **options) as process:
        out, err = process.communicate(stdin)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def command(*arguments):
    """Run the command in this process. Its errors are raised."""
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def subcommands(group=app, words=()):
    """Each command, with the words that lead to it."""
    for name, found in getattr(group, "commands", {}).items():
        yield (*words, name), found
        yield from subcommands(found, (*words, name))


def report(run_id, store):
    """What `backstay show --json` says."""
    return json.loads(
        backstay("show", run_id, "--json", "--last", "0", "--store", store.location).stdout
    )


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
