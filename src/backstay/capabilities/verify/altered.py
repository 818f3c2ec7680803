"""Noticing a run that may have made its check pass by changing the tests."""

import os
import re
from typing import Any

from pydantic_ai import RunContext

from backstay.core import limits
from backstay.core.text import well_formed
from backstay.runtime.run import Run
from backstay.store import folders

# As in tests/, test_a.py, a_test.go, a.spec.ts, ATest.java, conftest.py, pytest.ini and check.sh.
_TEST = re.compile(
    r"(?i:(?<![a-z])(?:(?:conf|py)?tests?|specs?|checks?|verify)(?![a-z]))|Tests?\.\w+$"
)
_LOST_LINE = re.compile(r"^-(?!-- )", re.MULTILINE)


async def altered_tests(ctx: RunContext[Any]) -> list[str]:
    """The tests that the run has deleted or taken lines out of, by its log of changes."""
    run = Run.of(ctx)
    if not (run.is_durable and ctx.workspace.attached):
        return []
    changes = await run.store.read(folders.diffs, run.stored_journal.root_id)
    root = await ctx.workspace.working_dir()
    paths = (os.path.relpath(each.path, root) for each in changes if _LOST_LINE.search(each.diff))
    return sorted({well_formed(path) for path in paths if _TEST.search(path)})[: limits.NOTE_ITEMS]
