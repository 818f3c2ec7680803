"""The options of a command's run, signed by the user who gave them."""

from collections.abc import Mapping
from typing import Any

from backstay.store import runs, schedule, sealed
from backstay.store.database import Transaction


def driver() -> str:
    """The name under which this user, on this machine, drives the command's runs."""
    return schedule.COMMAND + sealed.signature("driver")


def save(tx: Transaction, run_id: str, fields: Mapping[str, Any]) -> None:
    signed = {**fields, "signature": sealed.signature([run_id, fields])}
    runs.set_detail(tx, run_id, "launch", signed)
    if not fields.get("chat"):
        schedule.add(tx, run_id, driver())


def load(tx: Transaction, run_id: str) -> dict[str, Any]:
    stored = runs.detail(tx, run_id, "launch") or {}
    return {name: value for name, value in stored.items() if name != "signature"}


def is_own(tx: Transaction, run_id: str) -> bool:
    """Whether the options were signed by this user, on this machine."""
    signature = (runs.detail(tx, run_id, "launch") or {}).get("signature")
    return bool(signature) and signature == sealed.signature([run_id, load(tx, run_id)])


def copy(tx: Transaction, source: str, run_id: str, **changed: object) -> None:
    """Copy a run's options to a new run, without what a person approved with "always"."""
    if fields := load(tx, source):
        fields |= {"always": [], "chat": None, "after": None, **changed}
        if is_own(tx, source):
            save(tx, run_id, fields)
        else:  # a copy is trusted no more than its source
            runs.set_detail(tx, run_id, "launch", fields)
