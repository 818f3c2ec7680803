"""The paths that a file tool's call really leads to, for guards and approval rules to judge."""

from contextlib import suppress
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.durable_exec import durable_unit_scope
from pydantic_ai.exceptions import ToolFailed

from backstay.capabilities.files import moving, near_matches
from backstay.capabilities.files.paths import explaining_errors, locate

_TOOLSETS = ("backstay_files", "backstay_proposals")
_PATHS = ("file_path", "path", "new_path")


async def resolved(
    ctx: RunContext[Any], tool: ToolDefinition, args: dict[str, Any]
) -> dict[str, Any] | None:
    """The arguments with each path as it is from the root. None if they are so already."""
    if tool.toolset_id not in _TOOLSETS:
        return None
    find, real = moving.locate_entry if moving.write_tool_for(tool) else locate, dict(args)
    for name in args.keys() & _PATHS:
        typed, may_be_new = args[name], name == "new_path" or "content" in args
        # The scope keeps these reads out of the journal. What fails here, the tool refuses too.
        with durable_unit_scope(), suppress(ToolFailed), explaining_errors(typed):
            place = await find(ctx, typed, may_be_new=may_be_new)
            path = place.masker.mask(await near_matches.as_listed(ctx.workspace, place))
            real[name] = (path or ".") + "/" * typed.endswith("/")
    return None if real == args else real
