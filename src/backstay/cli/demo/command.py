"""`backstay demo`: a run is killed and resumed, sent back by its check, and then undone."""

import asyncio
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from backstay.cli.commands import serve as console
from backstay.cli.exits import FAILED
from backstay.cli.inputs import user_name
from backstay.cli.terminal import advice
from backstay.cli.terminal.output import say
from backstay.store import SqlStore, runs

TEST_COMMAND = "python3 -B -m unittest"
RENAME_COMMAND = "mv stats.py averages.py"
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
REPORT = """\
from stats import median


def report(times):
    return f"Median: {median(times)} ms"
"""
TESTS = """\
import unittest

from report import report


class ReportTest(unittest.TestCase):
    def test_odd_count(self):
        self.assertEqual(report([5, 1, 3]), "Median: 3 ms")

    def test_even_count(self):
        self.assertEqual(report([4, 1, 3, 2]), "Median: 2.5 ms")
"""
_FILES = {"stats.py": MODULE, "report.py": REPORT, "test_report.py": TESTS}
_TASK = f"A test fails. Fix the code, not the test. Then rename the module: `{RENAME_COMMAND}`."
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
    """See a run get killed, resumed, checked and undone. Needs no key."""
    if serve:
        console.require_extra()
    home = Path(tempfile.mkdtemp(prefix="backstay-demo-"))
    project, store = home / "project", SqlStore(home / "runs.db")
    project.mkdir()
    for name, text in _FILES.items():
        (project / name).write_text(text)
    if model is None:
        say("The model here is scripted. The tools, the store and the kill are real.")
    say(f"A test fails in {project}.\nThe task: {_TASK}\n")

    options = ["--id", _RUN_ID, "--dir", str(project), "--verify", TEST_COMMAND, "--no-config"]
    options += ["--allow", RENAME_COMMAND, "--no-ask"]
    options += ["--model", model] if model else _SCRIPTED
    with _start(store, "run", _TASK, *options) as first:
        while first.poll() is None and _steps(store) < _STEPS_BEFORE_KILL:
            time.sleep(0.02)
        time.sleep(0.3)  # let that step's tools finish, and the next request begin
        if (code := first.poll()) is not None:
            sys.exit(code)
        with (project / "stats.py").open("a") as module:
            module.write(ADDITION)
        say("\n── The agent has read stats.py. A person now adds a function to that file. ──")
        first.kill()
    say(f"\n── Killed process {first.pid} with SIGKILL. Resuming in a new one. ──\n")
    if code := _start(store, "resume", _RUN_ID).wait():
        sys.exit(code)
    if ADDITION in _contents(project).get("averages.py", ""):
        say("averages.py holds both the agent's change and the person's.")

    if serve:  # the console is to show the changes, so they stay
        _serve(store.name, port)
        return
    for verb in ("diff", "undo"):
        say(f"\n── backstay {verb} ──")
        subprocess.run([sys.executable, "-m", "backstay", verb, _RUN_ID, "--store", store.name])
    if _contents(project) != _FILES | {"stats.py": MODULE + ADDITION}:
        sys.exit(FAILED)
    say("\nThe folder is as it was before the run, and still has the person's function.")
    say(f"To see each step: {advice.command('show', _RUN_ID, store)}")


def _contents(project: Path) -> dict[str, str]:
    return {file.name: file.read_text() for file in project.glob("*.py")}


def _serve(location: str, port: int) -> None:
    from backstay.cli.background import with_command_driver
    from backstay.cli.demo import samples
    from backstay.workspace import Store

    say("\nAdding a few scripted runs and a workspace.")
    logging.getLogger("backstay").setLevel(logging.ERROR)  # some of them are meant to end early
    asyncio.run(samples.fill(store := Store(location), user_name()))
    worker = with_command_driver(samples.worker_for(store))
    console.listen(store, port, agent=samples.agent, worker=worker)


def _start(store: SqlStore, *arguments: str) -> subprocess.Popen[bytes]:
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
