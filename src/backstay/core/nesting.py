"""Detecting data that is nested too deeply to be stored, masked or sent."""

import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass

from backstay.core import limits

_SCALARS = {str, int, float, bool, type(None)}  # most of a large result, so passed over first


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(limits.ARGUMENT_DEPTH + 1):
        others = (each for each in level if type(each) not in _SCALARS)
        nests = {id(each): parts for each in others if (parts := _parts(each)) is not None}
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
    names = getattr(kind, "__pydantic_fields__", ())
    if is_dataclass(kind):
        names = [field.name for field in fields(kind)]
    return [getattr(value, name, None) for name in names] if names else None
