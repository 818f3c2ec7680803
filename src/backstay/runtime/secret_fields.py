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
from backstay.runtime.masking import masked


def masked_data(value: Any, masker: Masker) -> Any:
    """`masked`, and with the fields masked too whose names say that they are secrets."""
    return masked(_masked_fields(value, masker), masker)


def _masked_fields(value: Any, masker: Masker) -> Any:
    """Mask secret-named fields. A model with one becomes JSON; a value with none is kept."""
    match value:
        case ToolReturn():
            inner = _masked_fields(value.return_value, masker)
            return value if inner is value.return_value else replace(value, return_value=inner)
        case Mapping():
            fields = {key: _member(value, key, item, masker) for key, item in value.items()}
            return value if all(fields[key] is item for key, item in value.items()) else fields
        case list() | tuple():
            items = [_masked_fields(item, masker) for item in value]
            return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    kind = type(value)
    is_record = isinstance(value, BaseModel) or is_dataclass(kind)
    is_internal = upstream.is_upstream(kind) or kind.__module__.startswith("backstay.")
    if is_record and not is_internal:
        try:
            data = jsonable(value)
        except ValueError:  # then no model can be sent it either
            return value
        return value if (safe := _masked_fields(data, masker)) is data else safe
    return value


def _member(record: Mapping[Any, Any], key: object, value: Any, masker: Masker) -> object:
    """A field of a mapping. Its siblings may say that it is a secret, though its name does not."""
    if "kty" in record and isinstance(value, str):  # a JSON Web Key
        return _after(f"kty: '', {key}: ", value, masker)
    is_data = key in ("data", "stringData") and isinstance(value, Mapping)
    if is_data and str(record.get("kind")) == "Secret":  # of Kubernetes
        safe = {name: _field("secret", item, masker) for name, item in value.items()}
        return value if all(safe[name] is item for name, item in value.items()) else safe
    if key in ("value", "Value"):
        key = next((record[it] for it in ("name", "Name", "key", "Key") if it in record), "")
    return _field(key, value, masker)


def _field(name: object, value: object, masker: Masker) -> object:
    if not isinstance(value, str):
        return _masked_fields(value, masker)
    return _after(f"{name}: ", value, masker) if isinstance(name, str) and needs(name) else value


def _after(label: str, value: str, masker: Masker) -> str:
    """The value as it is masked in a text, where this label stands before it."""
    quote = '"' if "'" in value else "'"
    safe = masker.mask(line := f"{label}{quote}{value}{quote}")
    return value if safe == line else safe.removeprefix(label + quote).removesuffix(quote)
