"""What the terminal shows of a plan, and of a change to a file."""

import os
from typing import Any

from rich.text import Text

from backstay.cli.terminal.output import DIFF_COLOURS
from backstay.core import limits, plans
from backstay.core.diffs import unified
from backstay.core.text import printable, well_formed
from backstay.store import SqlStore, folders

_STEP_STYLES = {plans.MARKS["done"]: "dim", plans.MARKS["doing"]: "bold"}


def plan(lines: list[str]) -> list[Text]:
    return [Text(printable(f"  {line}"), _STEP_STYLES.get(line[:3], "")) for line in lines]


def edit(args: dict[str, Any]) -> list[Text]:
    """From the model's own words, which hold nothing that it was not allowed to see."""
    old, new = (
        well_formed(str(args.get(name, "")).removesuffix("\n") + "\n").encode()
        for name in ("old_string", "new_string")
    )
    # Line numbers would count from the start of the passage, not of the file.
    body = unified(old, new, "").split("\n")[3:-1]
    return _coloured(["…" if line.startswith("@@") else line for line in body])


async def write(args: dict[str, Any], store: SqlStore, run_id: str, folder: str) -> list[Text]:
    """From the run's record of the file, which is masked."""
    given = os.path.realpath(os.path.join(folder, str(args.get("file_path"))))
    found = await store.read(folders.diffs, run_id)
    diffs = [each.diff for each in found if os.path.join(folder, each.path) == given]
    return _coloured(diffs[-1].split("\n")[2:-1]) if diffs else []


def _coloured(lines: list[str]) -> list[Text]:
    shown = [
        Text(printable("  " + line.removesuffix("\r")[:500]), DIFF_COLOURS.get(line[:1], "dim"))
        for line in lines[: limits.CHAT_DIFF_LINES]
    ]
    more = len(lines) - len(shown)
    return shown + [Text(f"  ({more:,} more lines)", "dim")] * bool(more)
