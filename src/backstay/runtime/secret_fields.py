"""Masking the fields of structured data whose names say that they are secrets.

`masked` sees each text alone. The model gets such data as JSON, with the name beside the value.
"""

from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from typing import Any

from pydantic import BaseModel
from pydantic_ai.messages import ToolReturn

from backstay.core.masking import Masker
from backstay.core.secret_names import needs
from backstay.runtime import upstream
from backstay.runtime.fingerprints import jsonable


def masked_fields(value: Any, masker: Masker) -> Any:
    """Mask secret-named fields. A model with one becomes JSON; a value with none is kept."""
    match value:
        case ToolReturn():
            inner = masked_fields(value.return_value, masker)
            return value if inner is value.return_value else replace(value, return_value=inner)
        case Mapping():
            label = next((value[key] for key in ("name", "Name", "key", "Key") if key in value), "")
            fields = {
                key: _field(label if key in ("value", "Value") else key, item, masker)
                for key, item in value.items()
            }
            return value if all(fields[key] is item for key, item in value.items()) else fields
        case list() | tuple():
            items = [masked_fields(item, masker) for item in value]
            return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    kind = type(value)
    is_record = isinstance(value, BaseModel) or is_dataclass(kind)
    is_internal = upstream.is_upstream(kind) or kind.__module__.startswith("backstay.")
    if is_record and not is_internal:
        try:
            data = jsonable(value)
        except ValueError:  # then no model can be sent it either
            return value
        return value if (safe := masked_fields(data, masker)) is data else safe
    return value


def _field(name: object, value: object, masker: Masker) -> object:
    if not isinstance(value, str):
        return masked_fields(value, masker)
    if not (isinstance(name, str) and needs(name)):
        return value
    quote = '"' if "'" in value else "'"
    start = f"{name}: {quote}"
    safe = masker.mask(line := f"{start}{value}{quote}")
    return value if safe == line else safe.removeprefix(start).removesuffix(quote)
