"""Tokens for the console. Only their hashes are kept."""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Any

from backstay.core.codec import well_typed
from backstay.core.names import check_name
from backstay.core.rejections import NotFound
from backstay.store.database import Transaction

_LIVE = (
    "SELECT id, actor, tenant, read_only, created_at, expires_at FROM backstay_tokens "
    "WHERE (expires_at IS NULL OR expires_at > {now}) "
)


@dataclass(frozen=True)
class Token:
    id: str
    actor: str
    tenant: str
    read_only: bool
    created_at: float
    expires_at: float | None


def issue(
    tx: Transaction,
    actor: str,
    *,
    tenant: str = "default",
    read_only: bool = False,
    days: float | None = None,
) -> tuple[str, Token]:
    """A new token's secret, which cannot be read again, and its record."""
    name = secrets.token_hex(4)
    secret = f"bst_{name}_{secrets.token_hex(24)}"
    tx.execute("DELETE FROM backstay_tokens WHERE expires_at <= {now}")
    tx.execute(
        "INSERT INTO backstay_tokens VALUES (?, ?, ?, ?, ?, {now}, {now} + ?)",
        *(name, _hashed(secret), check_name(actor, "actor"), check_name(tenant, "tenant")),
        *(int(read_only), None if days is None else days * 86_400.0),
    )
    return secret, _token(tx.rows(_LIVE + "AND id = ?", name)[0])


def find(tx: Transaction, secret: str) -> Token | None:
    row = tx.row(_LIVE + "AND hash = ?", _hashed(secret))
    return None if row is None else _token(row)


def live(tx: Transaction) -> list[Token]:
    return [_token(row) for row in tx.rows(_LIVE + "ORDER BY created_at")]


def revoke(tx: Transaction, name: str) -> None:
    """Revoke the token that has this id, or this secret."""
    check_name(name, "token's id")
    if not tx.changed("DELETE FROM backstay_tokens WHERE id = ? OR hash = ?", name, _hashed(name)):
        raise NotFound("There is no such token. `backstay token list` shows their ids.")


def _hashed(secret: str) -> str:
    # A secret has 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _token(row: tuple[Any, ...]) -> Token:
    name, actor, tenant, read_only, *times = row
    return well_typed(Token(name, actor, tenant, bool(read_only), *times))
