"""Keeping deeply nested calls and results from ending a run.

Masking, guarding and recording all recurse, and any of them may be the first to see a value.
"""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelResponse, ToolReturn
from pydantic_core import to_jsonable_python

from backstay.core import limits
from backstay.core.nesting import is_too_deep, is_too_deep_json

_TOO_DEEP = f"These arguments were nested over {limits.ARGUMENT_DEPTH} levels deep. Flatten them."


def void_deep_calls(response: ModelResponse) -> None:
    """Replace too deeply nested arguments with invalid JSON, so the model is asked to retry."""
    for call in response.tool_calls:
        if is_too_deep_json(call.args) if isinstance(call.args, str) else is_too_deep(call.args):
            call.args = _TOO_DEEP


def flattened(result: Any) -> Any:
    """A tool's result; or if that is too deep, its JSON, which is what the model is sent."""
    if isinstance(result, ToolReturn):
        return replace(result, return_value=flattened(result.return_value))
    if not is_too_deep(result):
        return result
    try:
        plain = partial(to_jsonable_python, fallback=str)
        return json.dumps(result, ensure_ascii=False, default=plain)
    except (TypeError, ValueError, RuntimeError):
        raise ToolFailed(
            "The call was made, but its result is nested too deeply to show."
        ) from None
