"""Masking a history at every step without reading all of it again."""

import operator
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import is_dataclass
from datetime import datetime
from decimal import Decimal
from functools import cache
from typing import Any

from pydantic_ai.messages import ModelMessage

from backstay.core.masking import Masker
from backstay.runtime import upstream
from backstay.runtime.masking import masked
from backstay.runtime.run import Run

_IMMUTABLE = (str, bytes, int, float, Decimal, datetime, type(None))


class HistoryMasker:
    """Remembers the messages that had nothing to mask, by a copy of what was in them.

    A hook may change an old message in place, and a secret may be added. Both are noticed.
    """

    def __init__(self, masker: Masker) -> None:
        self._masker, self._secrets = masker, 0
        self._clean: dict[int, list[dict[str, Any]]] = {}

    def masked(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        """The very same list, if there is nothing to mask."""
        secrets = len(self._masker.secrets())
        if secrets != self._secrets or len(self._clean) > 4 * len(messages) + 100:
            self._secrets, self._clean = secrets, {}
        safe = list(map(self._masked, messages))
        return messages if all(map(operator.is_, safe, messages)) else safe

    def _masked(self, message: ModelMessage) -> ModelMessage:
        # pydantic-ai copies messages on their way to the model, but not their parts.
        key = id(message.parts[0]) if message.parts else 0
        fields = [{**vars(message), "parts": None, "usage": None}, *map(vars, message.parts)]
        with suppress(Exception):  # a value that was put in since may refuse to be compared
            if self._clean.get(key) == fields:
                return message
        safe = masked(message, self._masker)
        if safe is message:
            with suppress(TypeError):
                self._clean[key] = _copied(fields)
        return safe


class HistoryMaskers:
    """One for each `Redact` of a run, which its outer and inner halves share."""

    def __init__(self, run: Run) -> None:
        self.of: Callable[[Masker], HistoryMasker] = cache(HistoryMasker)


def _copied(value: Any) -> Any:
    """A copy that no later change reaches. Raises `TypeError` if equality would not show one."""
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_copied, value))
    if is_dataclass(value) and upstream.is_upstream(type(value)):
        twin = copy(value)
        vars(twin).update(_copied(vars(value)))
        return twin
    raise TypeError
