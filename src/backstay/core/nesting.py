"""Telling data that is nested too deeply to be stored, masked or sent."""

import json
from collections.abc import Iterable

from backstay.core import limits


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(limits.ARGUMENT_DEPTH + 1):
        nests = {id(each): parts for each in level if (parts := _parts(each)) is not None}
        if not nests:
            return False
        level = [part for parts in nests.values() for part in parts]
    return True


def is_too_deep_json(text: str) -> bool:
    try:
        brackets = text.count("[") + text.count("{")
        return brackets > limits.ARGUMENT_DEPTH and is_too_deep(json.loads(text))
    except (ValueError, RecursionError) as error:
        return isinstance(error, RecursionError)


def _parts(value: object) -> Iterable[object] | None:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    kind = type(value)
    names = getattr(kind, "__pydantic_fields__", None) or getattr(
        kind, "__dataclass_fields__", None
    )
    return [getattr(value, name, None) for name in names] if names else None
