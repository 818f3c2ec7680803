"""`backstay demo`: an agent fixes a failing test, and is killed on the way."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from backstay.cli.commands import serve as console
from backstay.cli.exits import DONE, FAILED
from backstay.cli.inputs import user_name
from backstay.cli.terminal import advice
from backstay.cli.terminal.output import say
from backstay.store import SqlStore, runs

TEST_COMMAND = "python3 -B -m unittest"
MODULE = '''\
def median(values):
    """The middle value, or the mean of the two middle values."""
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle]
'''
ADDITION = """

def spread(values):
    return max(values) - min(values)
"""
TESTS = """\
import unittest

from stats import median


class MedianTest(unittest.TestCase):
    def test_odd_count(self):
        self.assertEqual(median([5, 1, 3]), 3)

    def test_even_count(self):
        self.assertEqual(median([4, 1, 3, 2]), 2.5)
"""
_SCRIPTED = ["--agent", "backstay.cli.demo.agent:agent", "--price", "0,0"]
_RUN_ID = "demo"
_STEPS_BEFORE_KILL = 2


@click.command()
@click.option(
    "--model", "-m", metavar="PROVIDER:NAME", help="A real model, in place of the script."
)
@click.option("--serve", is_flag=True, help="Then open the console on this run and a few more.")
@console.port_option
def demo(model: str | None, serve: bool, port: int) -> None:
    """See an agent fix a test, get killed midway, and resume. Needs no key."""
    if serve:
        console.require_extra()
    home = Path(tempfile.mkdtemp(prefix="backstay-demo-"))
    project, store = home / "project", SqlStore(home / "runs.db")
    project.mkdir()
    (project / "stats.py").write_text(MODULE)
    (project / "test_stats.py").write_text(TESTS)
    if model is None:
        say("The model here is scripted. The tools, the store and the kill are real.")
    say(f"A test fails in {project}.\n")

    task = f"A test fails. Fix the code, not the test. Run the tests with `{TEST_COMMAND}`."
    chosen = ["--model", model] if model else _SCRIPTED
    options = ["--id", _RUN_ID, "--dir", str(project), "--allow", f"{TEST_COMMAND} *"]
    options += ["--no-ask", *chosen]
    with _backstay(store, "run", task, *options) as first:
        while first.poll() is None and _steps(store) < _STEPS_BEFORE_KILL:
            time.sleep(0.02)
        time.sleep(0.3)  # let that step's tools finish, and the next request begin
        if first.poll():
            sys.exit(first.returncode)
        with (project / "stats.py").open("a") as module:
            module.write(ADDITION)
        say("\n── The agent has read stats.py. A person now adds a function to that file. ──")
        was_running = first.returncode is None
        first.kill()
    if was_running:
        say(f"\n── Killed process {first.pid} with SIGKILL. Resuming in a new one. ──\n")
        if code := _backstay(store, "resume", _RUN_ID).wait():
            sys.exit(code)

    check = subprocess.run(
        [sys.executable, "-B", "-m", "unittest"], cwd=project, capture_output=True
    )
    say(f"\nThe tests {'still fail' if check.returncode else 'now pass'}.")
    if ADDITION in (project / "stats.py").read_text():
        say("stats.py holds both the agent's change and the person's.")
    say("See the run, see its changes, or take them back:")
    for verb in ("show", "diff", "undo"):
        say(f"  {advice.command(verb, _RUN_ID, store)}")
    if serve:
        _serve(store.name, port)
    sys.exit(FAILED if check.returncode else DONE)


def _serve(store: str, port: int) -> None:
    from backstay.cli.demo import scene
    from backstay.workspace import Store

    say("\nAdding a few scripted runs and a workspace.")
    asyncio.run(scene.fill(Store(store), user_name()))
    options = ["--store", store, "--port", str(port), "--agent", f"{scene.__name__}:agent"]
    console.serve.main(options, standalone_mode=False)


def _backstay(store: SqlStore, *arguments: str) -> subprocess.Popen[bytes]:
    """Start the command, with its progress as plain lines that a kill cannot leave half drawn."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return subprocess.Popen(
        [sys.executable, "-m", "backstay", *arguments, "--store", store.name, "--verbose"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=sys.stdout,
        env={**os.environ, "PATH": path},
    )


def _steps(store: SqlStore) -> int:
    return sum(run.steps for run in store.read_sync(runs.recent, 1))
