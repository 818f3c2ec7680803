"""The schema and the diff that a reviewer is shown. Only the asking process can make them."""

from contextlib import suppress
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.workspaces import WorkspaceError

from backstay.capabilities.files.capability import TOOLSET_ID
from backstay.capabilities.files.paths import locate
from backstay.core.diffs import unified
from backstay.core.editor_text import editable
from backstay.core.text import well_formed
from backstay.runtime import upstream


async def preview(ctx: RunContext[Any], name: str, args: dict[str, Any]) -> dict[str, Any]:
    """The tool's `parameters`, to check edits by, and the `diff` of a file that it replaces."""
    if (tool := upstream.tools_of(ctx).get(name)) is None:
        return {}
    found = {"parameters": _rules(tool.tool_def.parameters_json_schema)}
    path, content = args.get("file_path"), args.get("content")
    is_write = tool.tool_def.toolset_id == TOOLSET_ID and name == "write"
    if is_write and isinstance(path, str) and isinstance(content, str):
        with suppress(OSError, ToolFailed, WorkspaceError):  # it is new, or the call will say why
            place = await locate(ctx, path)
            data = await place.read()
            file = place.decode(place.path, data)
            old = well_formed(editable(file.text)).encode() if file else data
            new = well_formed(editable(content)).encode()
            found["diff"] = unified(old, new, path, mask=place.masker.mask)
    return found


def _rules(schema: Any, *, are_names: bool = False) -> Any:
    """A JSON schema without its prose, and without its defaults, which may be secrets."""
    if isinstance(schema, list):
        return [_rules(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _rules(value, are_names=not are_names and key in ("properties", "$defs"))
        for key, value in schema.items()
        if are_names or key not in ("default", "description", "examples")
    }
