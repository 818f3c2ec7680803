"""Writes that touch no artifact: messages, focus, policies and the caller's own events."""

import json
from collections.abc import Mapping

from backstay.core import limits
from backstay.core.names import check_message, check_name, check_path
from backstay.core.rejections import InvalidInput
from backstay.store import notes, threads, workspaces
from backstay.store.database import Transaction
from backstay.store.workspaces import Policy
from backstay.workspace.scope import Scope
from backstay.workspace.typed import path_matcher

_OWN_KINDS = ("artifact.", "proposal.", "policy.", "thread.")


def log(tx: Transaction, scope: Scope, kind: str, data: Mapping[str, object]) -> int:
    if check_name(kind, "kind of an event").startswith(_OWN_KINDS):
        raise InvalidInput(
            f"Only the workspace logs events of the kinds {'*, '.join(_OWN_KINDS)}*."
        )
    if taken := data.keys() & {"actor", "run", "thread"}:
        raise InvalidInput(f"The workspace sets an event's {min(taken)}, so its data cannot.")
    try:
        size = len(json.dumps(dict(data), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"An event's data must be JSON: {error}") from None
    if size > limits.EVENT_BYTES:
        raise InvalidInput(f"An event holds at most {limits.EVENT_BYTES:,} bytes, not {size:,}.")
    return scope.log(tx, kind, data)


def post(tx: Transaction, scope: Scope, thread: str, text: str, viewing: str | None) -> int:
    data = {"thread": check_name(thread, "thread"), "text": check_message(text, "message")}
    if viewing is not None:
        data["viewing"] = check_path(viewing)
    seq = scope.log(tx, "thread.message", data)
    if not (scope.agent and scope.thread == thread):  # an agent does not steer itself
        notes.deliver(tx, scope.space, thread, seq)
    return seq


def focus(
    tx: Transaction, scope: Scope, thread: str, add: list[str], remove: list[str]
) -> list[str]:
    before = threads.focus(tx, scope.space, check_name(thread, "thread"))
    after = before.union(map(check_path, add)).difference(remove)
    if len(after) > max(len(before), limits.FOCUS_PATHS):
        raise InvalidInput(f"A thread has at most {limits.FOCUS_PATHS:,} paths in focus.")
    if after != before:
        threads.set_focus(tx, scope.space, thread, after)
        change = {"added": sorted(after - before), "removed": sorted(before - after)}
        scope.log(tx, "thread.focus", {"thread": thread, **change})
    return sorted(after)


def set_policy(tx: Transaction, scope: Scope, policy: Policy, on: bool) -> None:
    scope.require_person("change what is propose-only")
    check_name(policy.target, policy.scope)
    if policy.scope == "path":
        path_matcher(policy.target)
    if workspaces.set_policy(tx, scope.space, policy, on=on):
        scope.log(tx, "policy.changed", {**policy._asdict(), "propose_only": on})
