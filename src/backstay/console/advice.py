"""Commands that a page offers, ready to paste into any terminal on this machine."""

import shlex
from decimal import Decimal
from typing import Any

from backstay.store import SqlStore


def store_option(store: SqlStore, tenant: str) -> str:
    """The option that leads to this store. Other tenants are not told where it is."""
    return f" --store {shlex.quote(store.name)}" if tenant == "default" else ""


def resume_command(
    store: SqlStore, run_id: str, launch: dict[str, Any], error: str, budget: float | None
) -> str:
    """The command that goes on with a launched run, with what its `error` calls for."""
    options, hint, chat = [], [], launch.get("chat")
    if error.startswith("BudgetExceeded") and (chat or "for the account" not in error):
        spent = Decimal(str(launch.get("budget") or budget or 0))
        options = ["--budget", f"{max(2 * spent, Decimal(1)):.2f}"]
    elif error.startswith("UnpricedModel"):
        options = ["--price", "IN,OUT"]
    elif error.startswith("StuckLoopError"):
        hint = ["Try another way."]
    options += ["--store", store.name]
    if chat:
        return shlex.join(["backstay", "chat", "--continue", "--id", chat, *options])
    words = [*options, "--", run_id, *hint] if run_id.startswith("-") else [run_id, *hint, *options]
    return shlex.join(["backstay", "resume", *words])
