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
    if chat:
        return _command(store, "chat", [], ["--continue", "--id", chat, *options])
    return _command(store, "resume", [run_id, *hint], options)


def after_clash(store: SqlStore, run_id: str, folder: str) -> str:
    """What a person can do when a run's staged changes clash with their own."""
    patch = f"{_command(store, 'diff', [run_id], [])} | patch -p1 --merge -d {shlex.quote(folder)}"
    return (
        "Put these places back as they were, and accept again. Or merge by hand: this command "
        f"applies the rest and marks each clash. Discard the changes afterwards.\n{patch}"
    )


def _command(store: SqlStore, verb: str, words: list[str], options: list[str]) -> str:
    options = [*options, "--store", store.name]
    is_dashed = words and words[0].startswith("-")
    return shlex.join(
        ["backstay", verb, *([*options, "--", *words] if is_dashed else words + options)]
    )
