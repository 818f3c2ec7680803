"""Placeholders in a tool's arguments: which get their values, and where those are kept.

A value that the model generated is no secret from it, and its calls would be wrong without it.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelResponse
from pydantic_ai.tools import ToolAnnotations

from backstay.capabilities.builtin_tools import is_builtin
from backstay.core import limits
from backstay.core.masking import PLACEHOLDER, Rules
from backstay.runtime.masking import texts_in
from backstay.runtime.run import Run
from backstay.store import vault

# In a response's metadata: the placeholders of values that the model itself put in its calls.
_MODEL_GENERATED = "backstay_own_values"
_PATH_ARGUMENTS = {"path", "file_path", "filename"}
_PLAIN_WORD = re.compile(r"\w[\w.+=@%:-]*")


def placeholders_in(value: object) -> set[str]:
    return {name for text in texts_in(value) for name in PLACEHOLDER.findall(text)}


def model_generated_in(response: ModelResponse, rules: Rules) -> dict[str, str]:
    """By placeholder, the values in its calls that are masked but hold no given secret."""
    found = dict(it for text in texts_in(response.tool_calls) for it in rules.values(text).items())
    given = Rules(rules.secrets, tokens=False, pii=False, private_key=bytes)
    return {name: it for name, it in found.items() if name != it and not given.spans(it)}


def with_model_generated(response: ModelResponse, names: Iterable[str]) -> ModelResponse:
    metadata = response.metadata or {}
    return replace(
        response,
        metadata={**metadata, _MODEL_GENERATED: [*metadata.get(_MODEL_GENERATED, ()), *names]},
    )


def model_generated(ctx: RunContext[Any]) -> set[str]:
    """The placeholders of the values that this run's model, or a parent's, has generated."""
    responses = (message for message in ctx.messages if isinstance(message, ModelResponse))
    own = {
        name
        for response in responses
        for name in (response.metadata or {}).get(_MODEL_GENERATED, ())
    }
    return own | model_generated(parent) if (parent := Run.of(ctx).caller) else own


def without_sought(tool: ToolDefinition, args: dict[str, Any]) -> dict[str, Any]:
    """The arguments without our `edit`'s `old_string`, which is matched against masked text."""
    return {key: it for key, it in args.items() if not (key == "old_string" and is_builtin(tool))}


def check_model_generated(
    tool: ToolDefinition, args: dict[str, Any], name: str, value: str
) -> None:
    """Refuse a call in which what passed for a secret might be part of a command, path or query."""
    if is_builtin(tool):  # their other arguments are only text
        could_act = name in placeholders_in(
            [args.get(k) for k in ("command", "new_path", *_PATH_ARGUMENTS)]
        )
    else:
        could_act = name.startswith(("[REDACTED:secret:", "[REDACTED:password:"))
    if could_act and not _PLAIN_WORD.fullmatch(value):
        raise ToolFailed(
            f"{name} looks like a secret, so guards and reviewers were not shown it, and "
            "nothing was done. Use a value of only letters and digits there."
        )


def check_left(tool: ToolDefinition, args: dict[str, Any], name: str, *, is_allowed: bool) -> None:
    """Refuse a placeholder to a tool that expects its value, or might write it over that value."""
    if is_allowed:
        raise ToolFailed(f"{name} stands for no known value, so nothing was done.")
    if is_builtin(tool):
        may_write = tool.name == "execute"  # our other tools put a file's own values back
    else:
        hints = tool.annotations or ToolAnnotations()
        may_write = not hints.read_only and bool(hints.destructive or args.keys() & _PATH_ARGUMENTS)
    if may_write:
        raise ToolFailed(
            f"{name} stands for a value that this tool may not be given, so nothing "
            "was done. Leave it out; to change the file that holds it, use edit. "
            f"The user can allow it with `--reveal {tool.name}`, or `reveal` on `Redact`."
        )


class Vault:
    """The values behind placeholders: in memory, and encrypted in a durable run's store."""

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
        """Store the values. Call it before their placeholders are recorded, in case of a kill."""
        values = {name: self._values.get(name) for name in placeholders}
        if values and (store := Run.of(ctx).journal.store):
            _, conversation = Run.of(ctx).root.conversation
            await store.write(vault.keep, self._key(), conversation, values)

    async def recall(self, ctx: RunContext[Any], placeholder: str) -> str | None:
        value, store = self._values.get(placeholder), Run.of(ctx).journal.store
        if value is None and store is not None:
            return await store.read(vault.recall, self._key(), placeholder)
        return value
