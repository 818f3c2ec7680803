"""Remembering the values that a tool may be given in place of their placeholders."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic_ai import RunContext

from backstay.core import limits
from backstay.runtime.run import Run
from backstay.store import vault


class Vault:
    """In memory, and for a durable run also in its store, encrypted."""

    def __init__(self, key: Callable[[], bytes]) -> None:
        self._key = key
        self._values: OrderedDict[str, str] = OrderedDict()

    def remember(self, placeholder: str, value: str) -> None:
        self._values[placeholder] = value
        with suppress(KeyError):  # another thread may have been quicker
            self._values.move_to_end(placeholder)
            if len(self._values) > limits.REMEMBERED_VALUES:
                self._values.popitem(last=False)

    async def save(self, ctx: RunContext[Any], placeholders: set[str]) -> None:
        """Call this before the placeholders are recorded, so that no kill can come between."""
        values = {name: self._values.get(name) for name in placeholders}
        if values and (store := Run.of(ctx).journal.store):
            _, conversation = Run.of(ctx).root.conversation
            await store.write(vault.keep, self._key(), conversation, values)

    async def recall(self, ctx: RunContext[Any], placeholder: str) -> str | None:
        value, store = self._values.get(placeholder), Run.of(ctx).journal.store
        if value is None and store is not None:
            return await store.read(vault.recall, self._key(), placeholder)
        return value
