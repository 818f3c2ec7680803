"""Telling data that is nested too deeply to be stored, masked or sent."""

import json

from backstay.core import limits


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(limits.ARGUMENT_DEPTH + 1):
        nests = {id(each): each for each in level if isinstance(each, dict | list | tuple)}.values()
        if not nests:
            return False
        level = [x for each in nests for x in (each.values() if isinstance(each, dict) else each)]
    return True


def is_too_deep_json(text: str) -> bool:
    try:
        brackets = text.count("[") + text.count("{")
        return brackets > limits.ARGUMENT_DEPTH and is_too_deep(json.loads(text))
    except (ValueError, RecursionError) as error:
        return isinstance(error, RecursionError)
