"""The demo's agent: real tools, and a model that follows a script."""

import asyncio

from backstay.agent import create_deep_agent
from backstay.cli.demo.command import RENAME_COMMAND, TEST_COMMAND
from backstay.testing import Call, ScriptedModel, Turn

_FIX = """\
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2
"""
_SCRIPT: list[list[str | Call]] = [
    ["First, which test fails?", Call("execute", command=TEST_COMMAND)],
    [
        "The one with an even count. I'll read the code and the test.",
        Call("read", file_path="stats.py"),
        Call("read", file_path="test_report.py"),
    ],
    [
        "`median` never averages the two middle values.",
        Call(
            "edit", file_path="stats.py", old_string="    return ordered[middle]\n", new_string=_FIX
        ),
    ],
    ["Now the new name.", Call("execute", command=RENAME_COMMAND)],
    ["All done."],
    [
        "I spoke too soon: report.py still imports the old name.",
        Call("edit", file_path="report.py", old_string="from stats", new_string="from averages"),
    ],
    ["`median` now averages the two middle values, and stats.py is now averages.py."],
]
_SCRIPT += [["I only follow a script, and it has ended."] for _ in range(20)]  # for forks


def _after_a_pause(reply: list[str | Call]) -> Turn:
    return lambda messages: asyncio.sleep(0.6, reply)  # as long as a provider might take


agent = create_deep_agent(ScriptedModel([_after_a_pause(reply) for reply in _SCRIPT]))
