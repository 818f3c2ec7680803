"""Ways to break Backstay on purpose, in the workers only. Each must be caught by its check."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

from backstay.agent.cost import metering
from backstay.agent.durable import calls
from backstay.agent.files import versioned
from backstay.agent.shared import session
from backstay.core.masking import Rules
from backstay.store import events, journal, ledger, runs
from backstay.workspace import writing
from tests.campaign import checks


@dataclass(frozen=True)
class Breakage:
    check: str
    shown_by: str
    """The kind of fault that brings it to light."""
    swaps: list[tuple[object, str, Callable]]
    """What is replaced by a function that gets the original as its first argument."""

    def apply(self):
        for owner, name, broken in self.swaps:
            patch.object(owner, name, _given(getattr(owner, name), broken)).start()


def _given(original, broken):
    return lambda *args, **kwargs: broken(original, *args, **kwargs)


def _drop_results(save, tx, run, entry):
    if (entry.kind, entry.state) != ("tool", "done"):
        save(tx, run, entry)


def _forget_responses(load, *args, **kwargs):
    return [entry for entry in load(*args, **kwargs) if entry.kind != "model"]


def _skip_a_number(append, tx, stream, kind, data):
    if kind == "killed":
        tx.execute("UPDATE backstay_streams SET seq = seq + 1 WHERE name = ?", stream)
    return append(tx, stream, kind, data)


def _overwrite(reconcile, tx, scope, draft, head, current):
    return draft.data


def _ignore_caps(reserve, tx, charge, caps, *amounts):
    return reserve(tx, charge, {}, *amounts)


def _no_key(*_):
    return nullcontext()


KILL, AFTER = "kill at a random moment", "kill after a commit"
BREAKAGES = {
    "drop-results": Breakage(checks.LOST, KILL, [(journal, "save", _drop_results)]),
    "never-merge": Breakage(checks.LOST, KILL, [(writing, "reconcile", _overwrite)]),
    "repeat-tools": Breakage(checks.TWICE, KILL, [(calls, "_may_repeat", lambda *_: True)]),
    "no-keys": Breakage(
        checks.TWICE, AFTER, [(versioned, "effect_key", _no_key), (session, "effect_key", _no_key)]
    ),
    "forget-responses": Breakage(checks.REPAID, KILL, [(journal, "load", _forget_responses)]),
    "no-fence": Breakage(
        checks.REPAID, "freeze and takeover", [(runs, "hold", lambda *_, **__: None)]
    ),
    "refund-failures": Breakage(
        checks.LEDGER, "broken response", [(metering, "_was_not_served", lambda *_: True)]
    ),
    "ignore-caps": Breakage(checks.CAP, KILL, [(ledger, "reserve", _ignore_caps)]),
    "skip-a-number": Breakage(checks.GAPS, KILL, [(events, "append", _skip_a_number)]),
    "mask-nothing": Breakage(checks.SECRET, KILL, [(Rules, "spans", lambda *_, **__: [])]),
}
