"""Ways to break Backstay on purpose, in the workers only. Each must be caught by its check."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

from backstay.capabilities.cost import metered_model
from backstay.capabilities.durable import tool_calls
from backstay.capabilities.files import versioned
from backstay.capabilities.threads import session
from backstay.core.masking import Rules
from backstay.runtime.upstream import Graph
from backstay.store import events, fences, journal, ledger, notifications
from backstay.workspace import recording, writing
from tests.campaign.checks import (
    CAP,
    COURSE,
    FOLDER,
    GAPS,
    LEDGER,
    LOST,
    REPAID,
    SECRET,
    TOLD,
    TWICE,
)


@dataclass(frozen=True)
class Breakage:
    check: str
    swaps: list[tuple[object, str, Callable]]
    """What is replaced by a function that gets the original as its first argument."""
    fault: str = ""
    """The kind of fault that brings it to light."""
    at: str = ""
    """A pattern for the writes to aim that at, if it is known where it will show."""

    @property
    def is_quick(self):
        return bool(self.at) and "freeze" not in self.fault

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


def _skip_a_number(add, tx, stream, kind, data):
    if kind == "killed":
        tx.execute("UPDATE backstay_streams SET seq = seq + 1 WHERE name = ?", stream)
    return add(tx, stream, kind, data)


def _overwrite(reconcile, tx, scope, draft, head, current):
    return draft.data


def _ignore_caps(reserve, tx, charge, caps, *amounts):
    return reserve(tx, charge, {}, *amounts)


def _refund(close, bill, held, sent, error, seconds):
    return held.cancel() if error else close(bill, held, sent, error, seconds)


def _lose_a_step(restore, graph, snapshot):
    node = restore(graph, snapshot)
    del graph.ctx.state.message_history[1:3]
    return node


def _no_key(*_):
    return nullcontext()


def _nothing(*_, **__):
    return []


BEFORE, AFTER = "kill before a commit", "kill after a commit"
BREAKAGES = {
    "drop-results": Breakage(LOST, [(journal, "save", _drop_results)], AFTER, "'main', 4"),
    "never-merge": Breakage(LOST, [(writing, "reconcile", _overwrite)], AFTER),
    "repeat-tools": Breakage(
        TWICE, [(tool_calls, "_may_repeat", lambda *_: True)], BEFORE, "'pay'.*_save<save<run"
    ),
    "no-keys": Breakage(
        TWICE,
        [(versioned, "effect_key", _no_key), (session, "effect_key", _no_key)],
        AFTER,
        "_commit<_edit",
    ),
    "forget-responses": Breakage(REPAID, [(journal, "load", _forget_responses)], AFTER, "'read'"),
    "no-fence": Breakage(
        REPAID,
        [(fences.Fence, "check", _nothing)],
        "freeze and takeover",
        "prepare_model|_log_changes",
    ),
    "refund-failures": Breakage(
        LEDGER, [(metered_model._RequestMeter, "_close", _refund)], "broken response", "reserve"
    ),
    "ignore-caps": Breakage(CAP, [(ledger, "reserve", _ignore_caps)], BEFORE, "settle"),
    "skip-a-number": Breakage(GAPS, [(events, "add", _skip_a_number)], AFTER, "claim"),
    "wrong-checkpoint": Breakage(
        COURSE, [(Graph, "restore", _lose_a_step)], AFTER, "between_steps"
    ),
    "mask-nothing": Breakage(SECRET, [(Rules, "spans", _nothing)], AFTER, "claim"),
}
NIGHT_BREAKAGES = {
    "tell-nobody": Breakage(TOLD, [(notifications, "announce", _nothing)]),
    "forget-changes": Breakage(FOLDER, [(recording._Batch, "log", _nothing)]),
}
