"""Checking a reviewer's edit of a call's arguments, while they can still correct it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from backstay.core.rejections import InvalidInput
from backstay.core.requests import Request
from backstay.core.text import one_line

_NAMED_FAULTS = 5
_OPENERS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


def check_edit(request: Request, args: dict[str, Any], parameters: dict[str, Any]) -> None:
    """Refuse arguments that do not fit the tool's JSON schema.

    What the model's own arguments get wrong is let through, since the tool has accepted those.
    """
    # A schema that cannot be applied leaves the check to the tool. Nothing is ever fetched.
    with suppress(SchemaError, Unresolvable, re.error, RecursionError):
        _Closed.check_schema(parameters)
        formats = FormatChecker(["date", "uuid"])
        validator = _Closed(parameters, registry=Registry(), format_checker=formats)
        known = set(map(_described, validator.iter_errors(request.args)))
        if new := [it for it in map(_described, validator.iter_errors(args)) if it not in known]:
            told = f"These arguments do not fit {request.tool}, so nothing was approved:"
            raise InvalidInput("\n- ".join([told, *new[:_NAMED_FAULTS]]))


def _properties(validator: Any, names: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Also refuse a name that the schema neither lists nor allows. The tool would ignore it."""
    yield from Draft202012Validator.VALIDATORS["properties"](validator, names, value, schema)
    if isinstance(value, dict) and not _OPENERS & schema.keys():
        for name in value.keys() - names.keys():
            yield ValidationError(f"{name!r} is not one of {list(names)}")


def _described(error: ValidationError) -> str:
    error = best_match([error])
    place = ".".join(map(str, error.absolute_path))
    return one_line(f"{place}: {error.message}" if place else error.message, 300)


_Closed = validators.extend(Draft202012Validator, {"properties": _properties})  # type: ignore[no-untyped-call]
