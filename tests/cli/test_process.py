"""What a process loads, and how it ends."""

import subprocess
import sys

import pytest

from backstay import create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import python


@pytest.mark.slow
def test_a_file_that_an_agents_module_left_open_is_flushed(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from pydantic_ai import Agent\n"
        "log = open('log', 'w')\n"
        "def ping():\n"
        "    log.write('pinged')\n"
        "agent = Agent('test', tools=[ping])\n"
    )
    # The usual helper's processes exit without collecting anything.
    line = [sys.executable, "-m", "backstay", "run", "Go.", "--no-ask", "--agent", "mine:agent"]
    subprocess.run(line, stdin=subprocess.DEVNULL, check=True)
    assert (tmp_path / "log").read_text() == "pinged"


@pytest.mark.slow
def test_export_does_not_import_pydantic_ai():
    agent = create_deep_agent(ScriptedModel([Call("ls"), "Done."]), durable=True)
    agent.run_sync("Go.", run_id="r")
    with python("-X", "importtime", "-m", "backstay", "export", "r") as process:
        exported, imported = process.communicate()
    assert "Done." in exported
    assert ("backstay.store" in imported, "pydantic_ai" in imported) == (True, False)


@pytest.mark.parametrize("before", ["", "gc.disable()", "gc.freeze()"])
def test_importing_leaves_the_collector_as_it_was(before):
    state = "print(gc.isenabled(), gc.get_freeze_count() > 1_000)"
    code = f"import gc\n{before}\n{state}\nfrom backstay import RunInfo\n{state}"
    first, second = subprocess.check_output([sys.executable, "-c", code]).splitlines()
    assert first == second
