"""The arguments that a call leaves out and its tool fills in. An approval covers these too."""

import json
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelRetry, ToolFailed
from pydantic_ai.toolsets import ToolsetTool

from backstay.capabilities.approvals.previews import preview
from backstay.runtime import fingerprints, upstream
from backstay.runtime.journal import Record
from backstay.runtime.masking import holds_secret
from backstay.runtime.run import Run

KeyPath = tuple[str | int, ...]
"""The keys and indexes that lead to a value in nested arguments."""

_SECRET = "[REDACTED]"
_KEY = "held:defaults:{}"


class Defaults(NamedTuple):
    """The default values that a tool would add to one call's arguments."""

    schema: str
    """A digest of the tool's schema, which holds every default but those that a factory makes."""
    values: dict[KeyPath, Any]

    @classmethod
    def of(cls, ctx: RunContext[Any], name: str, args: dict[str, Any]) -> "Defaults":
        """What the tool would add to `args` now. A secret is noted without its value."""
        if (tool := upstream.tools_of(ctx).get(name)) is None:
            return cls("", {})
        masker = Run.of(ctx).masker
        values = {
            path: _SECRET if holds_secret({str(path[-1]): value}, masker) else value
            for path, value in _added(args, _complete(ctx, tool, args))
        }
        return cls(fingerprints.of(tool.tool_def.parameters_json_schema), values)

    def by_name(self) -> dict[str, Any]:
        return {".".join(map(str, path)): value for path, value in self.values.items()}

    def differing(self, other: "Defaults") -> set[KeyPath]:
        """The arguments that both have, with different values."""
        shared = self.values.keys() & other.values.keys()
        return {p for p in shared if json.dumps(self.values[p]) != json.dumps(other.values[p])}

    def added_to(self, args: dict[str, Any], paths: Iterable[KeyPath]) -> dict[str, Any]:
        """A copy of `args` that states these defaults. Secrets are left for the tool to fill in."""
        args = deepcopy(args)
        for path in sorted(paths, key=str):
            inner: Any = args
            for key in path[:-1]:
                inner = inner[key]
            if self.values[path] != _SECRET:
                inner[path[-1]] = self.values[path]
        return args


def recorded(ctx: RunContext[Any], request_id: str) -> Defaults | None:
    """The defaults that an earlier attempt noted for this request."""
    step = Run.of(ctx).journal.step(ctx.run_step, _KEY.format(request_id))
    step.release()  # it may be read again
    if step.found is None:
        return None
    record = step.found.content()
    return Defaults(record["schema"], {tuple(path): value for path, value in record["values"]})


async def when_asked(
    ctx: RunContext[Any], request_id: str, tool: str, args: dict[str, Any]
) -> Defaults:
    """The defaults as they were when this request was first made, which may be now."""
    if known := recorded(ctx, request_id):
        return known
    now = Defaults.of(ctx, tool, args)

    async def record() -> Record:
        shown = await preview(ctx, tool, args) if Run.of(ctx).is_durable else {}
        return {"schema": now.schema, "values": list(now.values.items()), **shown}

    await Run.of(ctx).journal.step(ctx.run_step, _KEY.format(request_id)).run(record)
    return now


def _complete(ctx: RunContext[Any], tool: ToolsetTool[Any], args: dict[str, Any]) -> dict[str, Any]:
    """The arguments after validation, and the defaults that only a schema states, as in MCP."""
    properties = tool.tool_def.parameters_json_schema.get("properties", {})
    declared = {
        name: schema["default"]
        for name, schema in properties.items()
        if isinstance(schema, dict) and "default" in schema
    }
    try:
        typed = tool.args_validator.validate_json(json.dumps(args), context=ctx.validation_context)
    except (ValidationError, ModelRetry, ToolFailed):  # reported when the call is made
        return declared
    validated = fingerprints.jsonable(typed)
    if len(validated) == 1 and not validated.keys() & properties.keys():
        [only] = validated.values()  # a function that takes one model has its fields as arguments
        validated = only if isinstance(only, dict) else {}
    return declared | {name: value for name, value in validated.items() if name in properties}


def _added(given: Any, complete: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(given, dict) and isinstance(complete, dict):
        for key, value in complete.items():
            if key in given:
                yield from _added(given[key], value, (*path, key))
            else:
                yield (*path, key), value
    elif isinstance(given, list) and isinstance(complete, list) and len(given) == len(complete):
        for index, pair in enumerate(zip(given, complete, strict=True)):
            yield from _added(*pair, (*path, index))
