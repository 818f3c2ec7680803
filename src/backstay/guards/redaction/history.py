"""Masking a history at every step without reading all of it again."""

import operator
from contextlib import suppress
from itertools import count
from typing import Any

from pydantic_ai.messages import ModelMessage

from backstay.core.masking import Masker
from backstay.runtime import fingerprints
from backstay.runtime.masking import masked


class HistoryMasker:
    """Masks a history, skipping the messages that were clean and have not changed since.

    A hook may change an old message in place, and a secret may be added. Both are noticed.
    """

    def __init__(self, masker: Masker) -> None:
        self._masker, self._secrets = masker, 0
        self._clean: dict[int, list[dict[str, Any]]] = {}

    def masked(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        """The masked messages, or the same list if there is nothing to mask."""
        if (secrets := len(self._masker.secrets())) != self._secrets:
            self._secrets, self._clean = secrets, {}
        safe = list(map(self._masked, count(), messages))
        return messages if all(map(operator.is_, safe, messages)) else safe

    def _masked(self, place: int, message: ModelMessage) -> ModelMessage:
        fields = [{**vars(message), "parts": None, "usage": None}, *map(vars, message.parts)]
        with suppress(Exception):  # a value that was put in since may refuse to be compared
            if self._clean.get(place) == fields:
                return message
        if (safe := masked(message, self._masker)) is message:
            with suppress(TypeError):
                self._clean[place] = fingerprints.snapshot(fields)
        return safe
