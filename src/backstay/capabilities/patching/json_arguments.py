"""Accepting a list or an object that a model sent as a string of JSON, a common slip."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import RawToolArgs
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_core import from_json, to_json

from backstay.core.nesting import is_too_deep
from backstay.runtime.run import Run

Schema = dict[str, Any]

RULE = "json_arguments"
"""Recorded with each step. One from an older store lacks it, and its calls fail as they did."""


def decoded(run: Run, args: RawToolArgs, schema: Schema) -> RawToolArgs:
    """Return the arguments with such strings parsed, as text if they came as text."""
    journal = run.journal
    if 0 < journal.current_step <= journal.answered_steps and not journal.has_input(RULE):
        return args
    given = _parsed(args) if isinstance(args, str) else args
    if not isinstance(given, dict):
        return args
    new: dict[str, Any] = _decoded(given, [schema], schema)
    if new is given or is_too_deep(new):
        return args
    return to_json(new).decode() if isinstance(args, str) else new


class DecodingToolset(WrapperToolset[Any]):
    """Decodes as a part of validation, so the journal knows a call by what the model sent."""

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            name: replace(tool, args_validator=_DecodingValidator(Run.of(ctx), tool))
            for name, tool in (await super().get_tools(ctx)).items()
        }


@dataclass
class _DecodingValidator:
    """Decodes JSON strings in the arguments, then calls the tool's own validator."""

    run: Run  # a context would keep the tools of every earlier step in memory
    tool: ToolsetTool[Any]

    def validate_json(self, input: Any, **options: Any) -> Any:
        return self.tool.args_validator.validate_json(self._decoded(input), **options)

    def validate_python(self, input: Any, **options: Any) -> Any:
        return self.tool.args_validator.validate_python(self._decoded(input), **options)

    def _decoded(self, args: Any) -> Any:
        return decoded(self.run, args, self.tool.tool_def.parameters_json_schema)


def _decoded(value: Any, schemas: list[Any], root: Schema) -> Any:
    """Decode a value that any of `schemas` describes. An unchanged one is the same object."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        kinds = _kinds(schemas, root)
        if "string" in kinds or (parsed := _parsed(value)) is None or is_too_deep(parsed):
            return value
        is_wanted = ("array" if isinstance(parsed, list) else "object") in kinds
        return _decoded(parsed, schemas, root) if is_wanted else value
    if not isinstance(value, dict | list) or not schemas:
        return value
    forms = _reachable(schemas, root)
    keys: Iterable[Any] = value if isinstance(value, dict) else range(len(value))
    new = {key: _decoded(value[key], _schemas_at(key, forms), root) for key in keys}
    if all(item is value[key] for key, item in new.items()):
        return value
    return new if isinstance(value, dict) else list(new.values())


def _schemas_at(key: str | int, forms: list[Schema]) -> list[Any]:
    """Return what `forms` say of an object's property or of a list's item."""
    found = []
    for form in forms:
        if isinstance(key, int):
            first = form.get("prefixItems") or ()
            found.append(first[key] if key < len(first) else form.get("items"))
        elif key in (form.get("properties") or ()):
            found.append(form["properties"][key])
        elif patterns := form.get("patternProperties"):
            found += [*patterns.values(), form.get("additionalProperties")]
        else:
            found.append(form.get("additionalProperties"))
    return [schema for schema in found if schema not in (None, False)]


def _kinds(schemas: list[Any], root: Schema) -> set[str]:
    """Return the JSON types that the schemas name. One that leaves it open takes a string."""
    kinds: set[str] = set()
    for form in _reachable(schemas, root, stop_at="type"):
        if kind := form.get("type"):
            kinds.update([kind] if isinstance(kind, str) else kind)
        elif not _branches(form, root):
            kinds.add("string")
    return kinds


def _reachable(schemas: list[Any], root: Schema, stop_at: str | None = None) -> list[Schema]:
    """Return the schemas with all that they refer to or combine, each once."""
    found: dict[int, Schema] = {}
    pending = list(schemas)
    while pending:
        if id(schema := pending.pop()) not in found:
            form = found[id(schema)] = schema if isinstance(schema, dict) else {}
            pending += [] if stop_at in form else _branches(form, root)
    return list(found.values())


def _branches(schema: Schema, root: Schema) -> list[Any]:
    branches = [it for key in ("anyOf", "oneOf", "allOf") for it in schema.get(key) or ()]
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        target: Any = root
        for token in reference.split("/")[1:]:
            target = target.get(token) if isinstance(target, dict) else None
        branches.append(target)
    return branches


def _parsed(text: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):  # the second for a lone surrogate
        return None
