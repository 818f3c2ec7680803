"""Digests that tell whether two attempts are about the same thing."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from pydantic import BaseModel
from pydantic_ai.messages import BinaryContent, ModelMessage, SystemPromptPart
from pydantic_ai.models import ModelRequestContext
from pydantic_core import to_jsonable_python

from backstay.core.packing import digest

_SAID = ("part_kind", "tool_name", "args", "content")


def origin(prompt: object, history: Sequence[ModelMessage]) -> str:
    """What a run starts from, without timestamps, generated ids or instructions."""
    said = [
        [getattr(part, name, None) for name in _SAID]
        for message in history
        for part in message.parts
        if not isinstance(part, SystemPromptPart) and "instruction" not in part.part_kind
    ]
    return digest(stable([prompt, said]))


def setup(request: ModelRequestContext) -> dict[str, str]:
    parameters = request.model_request_parameters
    tools = [(t.name, t.description, t.parameters_json_schema) for t in parameters.function_tools]
    system = [p.content for p in request.messages[0].parts if isinstance(p, SystemPromptPart)]
    return {
        "model": request.model.model_id,
        "instructions": digest([*system, *(p.content for p in parameters.instruction_parts or ())]),
        "settings": digest(stable(request.model_settings)),
        "tools": digest(stable(tools)),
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
        case BaseModel():  # an unset field may default to the time, or to a fresh id
            return stable({name: item for name, item in value if name in value.model_fields_set})
        case Mapping():
            return {str(key): stable(item) for key, item in value.items()}
        case Set():
            return sorted(map(stable, value), key=repr)
        case list() | tuple():
            return [stable(item) for item in value]
    return to_jsonable_python(value, bytes_mode="base64", fallback=lambda v: type(v).__qualname__)


def jsonable(value: object) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", fallback=repr, inf_nan_mode="strings")
