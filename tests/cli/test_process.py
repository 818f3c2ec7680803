"""How the command's process ends."""

import subprocess
import sys

import pytest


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
