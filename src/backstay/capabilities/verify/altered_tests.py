"""Noticing a run that may have made its check pass by changing the tests."""

import re
from typing import Any

from pydantic_ai import RunContext

from backstay.core import limits
from backstay.core.text import well_formed
from backstay.runtime.run import Run
from backstay.store import folder_log
from backstay.store.database import Transaction

# As in tests/, test_a.py, a_test.go, a.spec.ts, ATest.java, conftest.py, pytest.ini and check.sh.
_TEST = re.compile(
    r"(?i:(?<![a-z])(?:(?:conf|py)?tests?|specs?|checks?|verify)(?![a-z]))|Tests?\.\w+$"
)
_REPLACED = re.compile(r"^((?:-(?!-- ).*\n)+)(?:\\.*\n)?((?:\+.*\n)*)", re.MULTILINE)
_LAYOUT = re.compile(r"""^[-+]|[\s"']""", re.MULTILINE)


async def altered_tests(ctx: RunContext[Any], program: str) -> list[str]:
    """The tests that the run has deleted or taken lines out of. The check's `program` is one."""
    run = Run.of(ctx)
    if not run.is_durable:
        return []
    paths = await run.store.read(_altered, run.stored_journal.root_id, program)
    return sorted(map(well_formed, paths))[: limits.NOTE_ITEMS]


def _altered(tx: Transaction, run_id: str, program: str) -> set[str]:
    # Among tests alone, one that has moved to another name for a test is a rename, and no loss.
    changes = [
        change
        for change in folder_log.own_changes(tx, run_id)
        if change.state == "written" and (change.path == program or _is_test(change.path))
    ]
    relative = {change.full_path: change.path for change in changes}
    found = folder_log.diffs_of(tx, changes)
    return {relative[each.path] for each in found if _loses_lines(each.diff)}


def _loses_lines(diff: str) -> bool:
    """Whether lines were taken out. Those that a formatter gave other spaces or quotes were not."""
    blocks = ([_LAYOUT.sub("", side) for side in sides] for sides in _REPLACED.findall(diff))
    return any(old not in ("", new) for old, new in blocks)


def _is_test(path: str) -> bool:
    return bool(_TEST.search(path)) and "_cache/" not in path
