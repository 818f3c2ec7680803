"""Masking what is not plain text: nested values, messages, records and errors.

What holds nothing to mask comes back as the very same object, and nothing given is changed, except
errors.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from copy import copy
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_ai.messages import BaseToolCallPart, BinaryContent, TextPart, ThinkingPart
from pydantic_core import to_jsonable_python

from backstay.core.masking import NOTHING, Masker
from backstay.core.text import as_text
from backstay.runtime import upstream
from backstay.store.journal import OPAQUE

T = TypeVar("T")
Change = Callable[[str], str]

# Fields that are never masked: pydantic-ai and providers need them, and no user or tool wrote them.
_STRUCTURE = {
    *("id", "kind", "signature", "state", "outcome", "usage", "timestamp", "finish_reason"),
    *("tool_name", "model_name", "provider_name", "provider_url", "media_type", "workspace_ref"),
    *("authority", "canonical_system", "pricing_provider", "types", OPAQUE),
}
_SHORTEST_CARD = 10**11
_WIDE_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE


def masked(value: T, masker: Masker) -> T:
    """`value` with every text inside it masked. An object that cannot be rebuilt becomes text."""
    result: T = value if masker is NOTHING else changed(value, masker.mask)
    return result


def holds_secret(value: object, masker: Masker) -> bool:
    return masked(value, masker) is not value


def changed(value: Any, change: Change) -> Any:
    """`value` with `change` made to every text inside it."""
    match value:
        case None | bool() | float() | type():
            return value
        case str():
            return _unless_same(value, change(value))
        case int():
            return _by_text(value, change) if abs(value) >= _SHORTEST_CARD else value
        case bytes() | bytearray():
            return _unless_same(value, _in_bytes(bytes(value), change))
        case Mapping():
            pairs = [changed(pair, change) for pair in value.items()]
            is_same = all(k is a and v is b for (k, v), (a, b) in zip(pairs, value.items()))  # noqa: B905
            return value if is_same else dict(pairs)
        case list() | tuple() | Set():
            items = [changed(item, change) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            build = set if isinstance(value, Set) else getattr(value, "_make", type(value))
            return build(items)
        case BinaryContent() if not is_text(value):
            return value
        case BaseToolCallPart(args=str(args)):
            return _with(value, {"args": _in_json(args, change)})
        case ThinkingPart():  # a provider refuses a signature that does not match
            if (text := change(value.content)) == value.content:
                return value
            signature = value.signature if is_paired_item(value) else None
            return replace(value, content=text, signature=signature)
        case BaseModel():
            return _in_model(value, change)
    if is_dataclass(value):
        kind: type = type(value)
        names = _fields_of(kind)
        return _with(value, {name: changed(getattr(value, name, None), change) for name in names})
    if isinstance(value, Iterator):
        return changed(list(value), change)
    return _by_text(value, change)


def texts_in(value: object) -> list[str]:
    texts: list[str] = []

    def note(text: str) -> str:
        texts.append(text)
        return text

    changed(value, note)
    return texts


def is_paired_item(part: TextPart | ThinkingPart) -> bool:
    """Whether OpenAI's Responses API needs this part back in place. It ignores the text."""
    return (part.id or "").startswith(("rs_", "msg_"))


def is_text(content: BinaryContent) -> bool:
    kind = content.media_type.partition(";")[0].strip().lower()
    return kind.startswith("text/") or kind.endswith(("json", "/xml", "+xml", "yaml", "toml"))


def masked_record(data: Any, masker: Masker) -> Any:
    """Mask JSON that pydantic-ai is to read back."""
    if masker is NOTHING:
        return data
    if isinstance(data, str):
        return masker.mask(data)
    if isinstance(data, list | tuple):
        return [masked_record(item, masker) for item in data]
    if isinstance(data, Mapping) and data.get("kind") != "binary":
        return {
            _masked_key(key, masker): value if _is_structure(key) else masked_record(value, masker)
            for key, value in data.items()
        }
    return data


def _masked_key(key: Any, masker: Masker) -> Any:
    """A plain word is taken for a field's name, without which the record could not be read."""
    is_field = not isinstance(key, str) or key == OPAQUE or re.fullmatch("[a-z_]+", key)
    return key if is_field else masker.mask(key)


def masked_error(error: BaseException, masker: Masker) -> BaseException:
    """The error, masked in place with its causes; or a stand-in, if it cannot be changed."""
    if masker is NOTHING:
        return error
    seen: set[int] = set()

    def clean(error: BaseException) -> BaseException:
        if id(error) in seen:
            return error
        seen.add(id(error))
        if isinstance(error, BaseExceptionGroup):
            members = [clean(member) for member in error.exceptions]
            if members != list(error.exceptions):
                error = error.derive(members)
        _mask_attributes(error, masker)
        error.__context__ = error.__context__ and clean(error.__context__)
        if error.__cause__ is not None:
            error.__cause__ = clean(error.__cause__)
        text = _described(error)
        if (safe := masker.mask(text)) == text:
            return error
        kind = ValueError if isinstance(error, ValueError) else RuntimeError
        stand_in = kind(f"{type(error).__name__}: {safe}")
        stand_in.__suppress_context__ = True
        return stand_in.with_traceback(error.__traceback__)

    return clean(error)


def _described(error: BaseException) -> str:
    if isinstance(error, ValidationError):  # its own text cuts the middle out of long inputs
        return repr(error.errors(include_url=False, include_context=False))
    return str(error)


def _mask_attributes(error: BaseException, masker: Masker) -> None:
    for name in ("args", "filename", "filename2", "strerror", *vars(error)):
        value = getattr(error, name, None)
        if isinstance(value, str | bytes | list | tuple | dict):
            if (safe := masked(value, masker)) is not value:
                with suppress(AttributeError, TypeError):
                    setattr(error, name, safe)


def _is_structure(name: object) -> bool:
    return name in _STRUCTURE or str(name).endswith(("_id", "_kind"))


@cache
def _fields_of(kind: type) -> list[str]:
    names = [field.name for field in fields(kind)]
    if upstream.is_upstream(kind):
        return [name for name in names if not (name[0] == "_" or _is_structure(name))]
    return names


def _with(value: Any, attributes: Mapping[str, object]) -> Any:
    differing = {
        name: new for name, new in attributes.items() if new is not getattr(value, name, None)
    }
    if differing:
        value = copy(value)
        for name, new in differing.items():
            object.__setattr__(value, name, new)
    return value


def _in_model(model: BaseModel, change: Change) -> Any:
    update = {name: new for name, old in model if (new := changed(old, change)) is not old}
    model = model.model_copy(update=update) if update else model
    try:  # computed fields and serializers may say more than the fields do
        dumped = model.model_dump(mode="json", by_alias=True, warnings=False, fallback=repr)
    except ValueError:
        return model
    safe = changed(dumped, change)
    return model if safe is dumped else safe


def _in_bytes(data: bytes, change: Change) -> bytes:
    if data.startswith(_WIDE_MARKS) and (file := as_text(data)):
        return replace(file, text=change(file.text)).encode()
    return change(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _in_json(text: str, change: Change) -> str:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return _unless_same(text, change(text))
    new = changed(data, change)
    return text if new is data else json.dumps(to_jsonable_python(new), ensure_ascii=False)


def _by_text(value: Any, change: Change) -> Any:
    try:
        text = str(value)
    except Exception:  # then nothing else can show it either
        return value
    return value if (new := change(text)) == text else new


def _unless_same(old: T, new: T) -> T:
    return old if new == old else new
