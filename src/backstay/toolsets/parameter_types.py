"""Converting a method's parameter types to JSON Schema, and a model's arguments back."""

import datetime
import inspect
import typing
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import AfterValidator, AwareDatetime, PydanticUserError, TypeAdapter

Schema = dict[str, Any]


class _Opaque(type):
    """The type of a stand-in for a name that is imported for type checkers only."""

    def __getattr__(cls, name: str) -> "_Opaque":
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, _: object) -> "_Opaque":
        return cls


def json_type(method: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Return the parameter's type, or None if a model could not supply one, as with a callback."""

    def alone() -> None: ...

    if parameter.annotation is parameter.empty:
        return Any
    alone.__annotations__ = {"it": parameter.annotation}
    known = getattr(inspect.unwrap(method), "__globals__", {})
    guessed: dict[str, Any] = {}
    while True:
        try:
            kind = _in_json(typing.get_type_hints(alone, known, guessed)["it"])
        except NameError as error:
            if not error.name or error.name in guessed:
                return Any
            guessed[error.name] = _guess(error.name, str(parameter.annotation))
        except (AttributeError, TypeError):
            return Any
        else:  # a guess is only good for finding bytes and times, which JSON gives as text
            return Any if guessed and not (kind and (has_bytes(kind) or _has_time(kind))) else kind


def _guess(name: str, annotation: str) -> Any:
    """What a name stands for that is imported for type checkers only."""
    if name == "datetime":
        return datetime if "datetime." in annotation else datetime.datetime
    return getattr(typing, name, _Opaque(name, (), {}))


def _has_time(kind: Any) -> bool:
    return kind is AwareDatetime or any(map(_has_time, get_args(kind)))


def has_bytes(kind: Any) -> bool:
    schema = TypeAdapter(kind).json_schema()
    return any(_bytes_in(schema, schema.get("$defs", {}), set()))


def ask_for_base64(parameters: Schema) -> None:
    """Mark the bytes in a tool's schema as base64, and say so where each parameter is described."""
    found = []
    for schema in parameters["properties"].values():
        if inside := list(_bytes_in(schema, parameters.get("$defs", {}), set())):
            note = "Give bytes in base64, even those of a text."
            schema["description"] = f"{schema.get('description', '')} {note}".strip()
            found += inside
    for schema in found:  # only now, since parameters may share a definition
        schema.pop("format", None)
        schema["contentEncoding"] = "base64"


def decoded(name: str, argument: Any, kind: Any) -> Any:
    """Validate an argument as the model sent it, with bytes in the place of its base64."""
    adapter = TypeAdapter(kind)
    whole = adapter.json_schema()

    def decode(value: Any, schemas: Iterable[Any]) -> Any:
        choices = [one for schema in schemas for one in _choices(schema, whole.get("$defs", {}))]
        if isinstance(value, dict):
            return {k: decode(it, (_member(c, k) for c in choices)) for k, it in value.items()}
        if isinstance(value, list):
            return [decode(it, (_item(c, at) for c in choices)) for at, it in enumerate(value)]
        if isinstance(value, str) and _as_bytes(choices):
            return b64decode("".join(value.split()), validate=True)
        return value

    try:
        plain = decode(argument, [whole])
    except ValueError:
        raise ValueError(f"{name} takes bytes in base64. The call was not made.") from None
    return adapter.validate_python(plain)


def _in_json(kind: Any) -> Any:
    """The type without the members of its unions that JSON cannot give. None if nothing is left."""
    origin, members = get_origin(kind), get_args(kind)
    if kind is datetime.datetime:  # without a zone, one hook would guess and another would fail
        return AwareDatetime
    if kind in (bytearray, memoryview):
        return Annotated[bytes, AfterValidator(lambda data: kind(data))]
    if origin in (Union, UnionType):
        kept = [it for it in map(_in_json, members) if it and not (it is bytes and str in members)]
        return None if kept in ([], [NoneType]) else Union[tuple(kept)]  # noqa: UP007
    if members and isinstance(origin, type) and issubclass(origin, Iterable):
        kind = GenericAlias(origin, tuple(_in_json(member) or member for member in members))
    with suppress(PydanticUserError):
        TypeAdapter(kind).json_schema()
        return kind
    return None


def _choices(schema: Any, definitions: Schema) -> Iterator[Schema]:
    """The schemas of which a value must match one, with references followed."""
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        yield from _choices(definitions.get(schema["$ref"].rpartition("/")[2]), definitions)
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        yield from (one for member in members for one in _choices(member, definitions))
    else:
        yield schema


def _as_bytes(choices: list[Schema]) -> list[Schema]:
    """The choices that are bytes; none if text is a choice too, lest it be taken for base64."""
    texts = [choice for choice in choices if choice.get("type") == "string"]
    takes_text = any("format" not in text for text in texts)
    return [] if takes_text else [text for text in texts if text["format"] == "binary"]


def _bytes_in(schema: Any, definitions: Schema, seen: set[int]) -> Iterator[Schema]:
    choices = [choice for choice in _choices(schema, definitions) if id(choice) not in seen]
    seen.update(map(id, choices))
    yield from _as_bytes(choices)
    for choice in choices:
        named = [*choice.get("properties", {}).values(), *choice.get("prefixItems", ())]
        for inner in (*named, choice.get("items"), choice.get("additionalProperties")):
            yield from _bytes_in(inner, definitions, seen)


def _member(schema: Schema, key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))


def _item(schema: Schema, at: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[at] if at < len(first) else schema.get("items")
