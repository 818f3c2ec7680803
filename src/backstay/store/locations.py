"""Reading a store's location. What cannot be read is never quoted, as it may hold a password."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from platformdirs import user_data_path

from backstay.core.errors import StoreError

_POSTGRES = re.compile(r"\s*postgres(ql)?(\+\w+)?://", re.IGNORECASE)
_SCHEME = re.compile(r"([a-z][a-z0-9+]*)://")
_PASSWORD = re.compile(r"(password|pwd)\s*=", re.IGNORECASE)
# A URL with a slash or its scheme missing, or one that has been through `Path`.
_BROKEN_URL = re.compile(r"^(postgres(ql)?/)?/*[^/:]*:[^@]*@|postgres(ql)?(\+\w+)?:/", re.I)


def parse(location: str | os.PathLike[str] | None) -> str | Path:
    """A PostgreSQL URL, or the absolute path of a SQLite file."""
    default = os.environ.get("BACKSTAY_STORE") or user_data_path("backstay") / "store.db"
    given = os.fspath(location or default)
    if scheme := _POSTGRES.match(given):
        return "postgresql://" + given[scheme.end() :].rstrip()
    if (scheme := _SCHEME.match(given)) or given == ":memory:":
        kind = scheme[1] if scheme else given
        raise StoreError(f"A store is a file path or a postgresql:// URL, not {kind!r}.")
    path = os.path.expanduser(given)
    if "://" in given or _BROKEN_URL.search(given) or _PASSWORD.search(given):
        if not os.path.isfile(path):
            raise malformed()
    return Path(path).resolve()


def is_unambiguous(url: str, options: Mapping[str, object]) -> bool:
    """Whether libpq has taken no part of a password for something that errors would show.

    It ends the password at the first `@`, and finds none if a `/` comes before that.
    """
    rest = url.removeprefix("postgresql://")
    user = re.match(r"[^/@]*@", rest)
    shown = (str(value) for key, value in options.items() if not key.endswith("password"))
    return not (
        "@" in rest[user.end() if user else 0 :].partition("?")[0]
        or (user and "?" in user[0] and _PASSWORD.search(user[0]))
        or ":" in str(options.get("user", ""))
        or not re.fullmatch(r"[\d,]*", str(options.get("port", "")))
        or any(map(_PASSWORD.search, shown))
    )


def malformed() -> StoreError:
    return StoreError(
        "The store's URL is malformed. Its form is postgresql://user:password@host/name, with "
        "special characters percent-encoded, such as %2F for / and %40 for @."
    )
