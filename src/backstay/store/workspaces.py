"""Workspaces: their ids, write locks, idempotency keys and propose-only policies."""

import hashlib
import json
from typing import Any, Literal, NamedTuple

from backstay.core.codec import pack, unpack
from backstay.store.database import Transaction


class Policy(NamedTuple):
    """Agents may only propose changes to this type, to these paths or from this thread."""

    scope: Literal["type", "path", "thread"]
    target: str


def identify(tenant: str, name: str) -> str:
    """The workspace's id, which also names its stream of events."""
    return f"workspace:{hashed([tenant, name])}"


def name_of(tx: Transaction, space: str) -> tuple[str, str] | None:
    """A workspace's tenant and name."""
    return tx.row("SELECT tenant, name FROM backstay_workspaces WHERE id = ?", space)


def names(tx: Transaction, tenant: str) -> list[str]:
    rows = tx.rows("SELECT name FROM backstay_workspaces WHERE tenant = ?", tenant)
    return sorted(name for (name,) in rows)


def lock(tx: Transaction, tenant: str, name: str) -> None:
    """Create the workspace if need be, and keep its other writers waiting until `tx` ends."""
    space = identify(tenant, name)
    while not tx.row("SELECT 1 FROM backstay_workspaces WHERE id = ? {for_update}", space):
        tx.execute(
            "INSERT INTO backstay_workspaces VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
            *(space, tenant, name),
        )


def recall(tx: Transaction, space: str, key: str) -> Any:
    """What was remembered under `key`, or None."""
    found = "SELECT result FROM backstay_keys WHERE space = ? AND key = ?"
    data = tx.value(found, space, hashed(key))
    return None if data is None else unpack(data)


def remember(tx: Transaction, space: str, key: str, result: object) -> None:
    tx.execute("INSERT INTO backstay_keys VALUES (?, ?, ?)", space, hashed(key), pack(result))


def policies(tx: Transaction, space: str) -> list[Policy]:
    rows = tx.rows("SELECT scope, target FROM backstay_policies WHERE space = ?", space)
    return sorted(Policy(*row) for row in rows)


def set_policy(tx: Transaction, space: str, policy: Policy, *, on: bool) -> bool:
    """Add or remove a policy, and say whether that changed anything."""
    add = "INSERT INTO backstay_policies VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    remove = "DELETE FROM backstay_policies WHERE space = ? AND scope = ? AND target = ?"
    return tx.changed(add if on else remove, space, *policy) > 0


def hashed(value: object) -> str:
    # Hashes have one length, and PostgreSQL limits the size of an index entry.
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
