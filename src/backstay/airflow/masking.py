"""Keeping the secrets that Airflow knows of from the model, the journal, XCom and the log."""

import json
import os
import re
import threading
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from inspect import isawaitable
from secrets import token_hex
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus

from airflow.sdk import conf
from airflow.sdk._shared.secrets_masker import _secrets_masker
from airflow.sdk.execution_time.comms import DeadlockImminentError
from airflow.sdk.log import mask_secret
from anyio import to_thread

from backstay.guards import Redact

T = TypeVar("T")

_learning = threading.RLock()
_seen: set[str] = set()
_values: list[str] = []


def _learn() -> None:
    """Note the secrets of every connection and variable that this task has fetched.

    Airflow masks only their exact text in the log, so it is told of their encoded forms here.
    """
    untold: list[str] = []
    with _learning:
        while news := set(_secrets_masker().patterns) - _seen:
            pattern = news.pop()
            value = re.sub(r"\\(.)", r"\1", pattern, flags=re.DOTALL)
            forms = set(_encoded(value))
            _seen.update([pattern, *map(re.escape, forms)])
            _values.append(value)
            untold += forms
    if untold:
        _tell_airflow(untold)


def _secrets() -> list[str]:
    _learn()  # a plain task runs outside `watching`
    return _values


def _tell_airflow(secrets: list[Any]) -> None:
    try:
        mask_secret(secrets)
    except DeadlockImminentError:  # the event loop may not wait for its turn with the supervisor
        threading.Thread(target=mask_secret, args=[secrets], daemon=True).start()


@contextmanager
def watching() -> Iterator[None]:
    """Learn of each secret as it is fetched, before the tool that fetched it can log it."""
    masker: Any = _secrets_masker()
    add_mask = masker.add_mask

    def add_with_forms(secret: object, name: str | None = None) -> None:
        add_mask(secret, name)
        _learn()

    masker.add_mask = add_with_forms
    try:
        _learn()
        yield
    finally:
        masker.add_mask = add_mask


@cache
def redact() -> Redact:
    """Return the task's `Redact`. Workers share its key, so placeholders are the same each try."""
    shared = os.environ.get("BACKSTAY_REDACT_KEY") or conf.get("core", "fernet_key", fallback=None)
    key = sha256(f"backstay {shared or token_hex()}".encode()).hexdigest()
    return Redact(_secrets, tokens=False, key=key)


def mask(value: T) -> T:
    return redact().mask(value)


def masked_provider(provide: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap a function that returns a token, or an environment, so that its secrets are masked."""

    async def provide_masked() -> Any:
        given = await to_thread.run_sync(provide)
        given = await given if isawaitable(given) else given
        values = list(given.values()) if isinstance(given, Mapping) else [given]
        if news := [value for value in values if value not in _values]:
            _tell_airflow(news)
        return given

    return provide_masked


def _encoded(value: str) -> Iterator[str]:
    data = value.encode(errors="surrogatepass")
    yield from (quote(data), quote(data, safe=""), quote_plus(data), repr(value)[1:-1])
    yield from (json.dumps(value, ensure_ascii=escaped)[1:-1] for escaped in (True, False))
    for offset in range(3):  # wherever it starts within base64, as it does in Basic auth
        encoded = b64encode(bytes(offset) + data).decode()
        yield encoded[(8 * offset + 5) // 6 : 8 * (offset + len(data)) // 6]
