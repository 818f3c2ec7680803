"""Digests and snapshots that tell whether two things are the same, or one has changed."""

from collections.abc import Mapping, Sequence, Set
from copy import copy
from dataclasses import fields, is_dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from pydantic import BaseModel
from pydantic_ai.messages import BinaryContent, ModelMessage, SystemPromptPart
from pydantic_ai.models import ModelRequestContext
from pydantic_core import to_jsonable_python

from backstay.core.codec import digest
from backstay.runtime import upstream

_IMMUTABLE = (str, bytes, int, float, Decimal, datetime, timedelta, type(None))
_SAID = ("part_kind", "tool_name", "args", "content")


def of(value: object) -> str:
    """A digest of any value, the same in every process."""
    return digest(stable(value))


def origin(prompt: object, history: Sequence[ModelMessage]) -> str:
    """A digest of a run's prompt and history, without timestamps, ids or instructions."""
    said = [
        [getattr(part, name, None) for name in _SAID]
        for message in history
        for part in message.parts
        if not isinstance(part, SystemPromptPart) and "instruction" not in part.part_kind
    ]
    return of([prompt, said])


def setup(request: ModelRequestContext) -> dict[str, str]:
    """The model's id, and digests of the request's instructions, settings and tools."""
    parameters = request.model_request_parameters
    tools = [(t.name, t.description, t.parameters_json_schema) for t in parameters.function_tools]
    system = [p.content for p in request.messages[0].parts if isinstance(p, SystemPromptPart)]
    return {
        "model": request.model.model_id,
        "instructions": digest([*system, *(p.content for p in parameters.instruction_parts or ())]),
        "settings": of(request.model_settings),
        "tools": of(tools),
    }


def stable(value: object) -> Any:
    """`value` as JSON that is the same in every process."""
    match value:
        case str() | int() | float() | None:
            return value
        case bytes():
            return digest(value)
        case BinaryContent():
            return digest(value.data)
        case BaseModel():
            return stable(dict(value))
        case Mapping():
            return {str(key): stable(item) for key, item in value.items()}
        case Set():
            return sorted(map(stable, value), key=repr)
        case list() | tuple():
            return [stable(item) for item in value]
    if is_dataclass(value):
        return stable({field.name: getattr(value, field.name) for field in fields(value)})
    return to_jsonable_python(value, bytes_mode="base64", fallback=lambda v: type(v).__qualname__)


def difference(before: Any, after: Any) -> Any:
    """What changed between two results of `stable`, or None."""
    if before == after:
        return None
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        return list(map(difference, before, after))
    if isinstance(before, dict) and isinstance(after, dict):
        changes = {key: difference(before.get(key), after.get(key)) for key in {*before, *after}}
        return {key: change for key, change in changes.items() if change is not None}
    return [after]


def jsonable(value: object) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", fallback=repr, inf_nan_mode="strings")


def snapshot(value: Any) -> Any:
    """A copy that no later change reaches. Raises `TypeError` if equality would not show one."""
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(snapshot, value))
    if is_dataclass(value) and upstream.is_upstream(type(value)):
        twin = copy(value)
        vars(twin).update(snapshot(vars(value)))
        return twin
    raise TypeError
