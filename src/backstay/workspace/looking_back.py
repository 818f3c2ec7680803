"""Looking back at runs: one step, a search of all steps, and two runs side by side."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import zip_longest
from typing import Any

from backstay.core.diffs import Mask, unified
from backstay.core.money import Spend
from backstay.store import checks, folder_log, journal, ledger, runs, timeline, workspace_copies
from backstay.store.checks import Check
from backstay.store.database import Transaction
from backstay.workspace import authored

Step = dict[str, Any]


@dataclass(frozen=True)
class Match:
    """A step that a search found: the lines that mention the text, and the files so named."""

    run: str
    step: int
    lines: list[str]
    changed: list[str]


@dataclass(frozen=True)
class Side:
    """One of two runs that are compared."""

    id: str
    status: runs.Status
    task: str
    model: str | None
    steps: int
    usd: Decimal | None
    """What it cost, if that is known. The steps that a fork shares are not in it."""
    check: Check | None
    output: Any
    error: str | None
    changes: dict[str, str]
    """The diff of each file that it changed."""
    parting: Step | None
    """Its first step that the other does not have."""


@dataclass(frozen=True)
class Comparison:
    """Two runs. In their first `shared` steps, the same was said, called and returned."""

    shared: int
    a: Side
    b: Side


def step(tx: Transaction, run_id: str, number: int) -> Step:
    """A step with its results whole, its calls' sub-agents, and the files that it changed."""
    found = timeline.one(tx, run_id, number)
    run, *inside = runs.family(tx, run_id)
    for call in found["calls"]:
        place = run_id, number, call["id"]
        started = (it for it in inside if (it.parent, it.parent_step, it.parent_call) == place)
        call["subagents"] = [it.id for it in started]
    return {**found, "changed": _changed(tx, run).get(number, [])}


def search(tx: Transaction, run_id: str, text: str) -> list[Match]:
    """The steps of a run and its sub-agents that mention `text`, or changed a file so named."""
    matches = []
    for run in runs.family(tx, run_id):
        changed = _changed(tx, run)
        for each in timeline.load(tx, run.id, whole=True):
            paths = [p for p in changed.get(each["step"], ()) if text.casefold() in p.casefold()]
            if (lines := timeline.mentions(each, text)) or paths:
                matches.append(Match(run.id, each["step"], lines, paths))
    return matches


def compare(tx: Transaction, first: str, second: str, mask: Mask = str) -> Comparison:
    pair = runs.get(tx, first), runs.get(tx, second)
    steps = list(zip_longest(*(timeline.load(tx, run.id, whole=True) for run in pair)))
    differing = (at for at, (a, b) in enumerate(steps) if _substance(a) != _substance(b))
    shared = next(differing, len(steps))
    a, b = steps[shared] if shared < len(steps) else (None, None)
    return Comparison(shared, _side(tx, pair[0], a, mask), _side(tx, pair[1], b, mask))


def _substance(step: Step | None) -> object:
    """What happened in a step, without the ids that the provider made up."""
    if step is None:
        return None
    calls = [
        (call["tool"], timeline.parsed(call.get("args")) or {}, call["outcome"], call.get("result"))
        for call in step["calls"]
    ]
    return step["messages"], step["text"], calls


def _side(tx: Transaction, run: runs.RunRow, parting: Step | None, mask: Mask) -> Side:
    outcome = runs.detail(tx, run.id, "outcome") or {}
    changes: dict[str, str] = defaultdict(str)
    for path, diff in _diffs(tx, run, mask):
        changes[path] += diff
    return Side(
        id=run.id,
        status=run.status,
        task=runs.task_of(tx, run),
        model=(runs.detail(tx, run.id, "setup") or {}).get("model"),
        steps=run.steps,
        usd=Spend.total(ledger.of_run(tx, run.id, run.root, "model").values()).usd,
        check=checks.latest(tx, run.id),
        output=outcome.get("output"),
        error=outcome.get("error"),
        changes=dict(changes),
        parting=parting,
    )


def _diffs(tx: Transaction, run: runs.RunRow, mask: Mask) -> Iterator[tuple[str, str]]:
    """A run's diffs by relative path, since two runs may each have a folder of their own."""
    log = folder_log.own_changes(tx, run.id)
    paths = {change.full_path: change.path for change in log}
    yield from ((paths[each.path], each.diff) for each in folder_log.diffs_of(tx, log))
    yield from authored.diffs(tx, run.tenant, run.id, mask)
    for path, old, new in journal.file_changes(tx, run.id):
        if old is ... or new is ...:
            yield path, f"{path} has changed. It holds a secret, so it is not shown.\n"
        elif diff := unified(old, new, path, mask=mask):
            yield path, diff


def _changed(tx: Transaction, run: runs.RunRow) -> dict[int, list[str]]:
    """The files that each step changed: in a folder, in memory, or in a shared workspace."""
    place = journal.place(tx, run.id)
    if place == journal.MEMORY:
        return journal.paths_by_step(tx, run.id)
    if place and not place.is_folder:
        return workspace_copies.paths_by_step(tx, place.id, run.id)
    return folder_log.paths_by_step(tx, run.id)
