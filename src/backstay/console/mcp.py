"""A workspace as an MCP server. An outside agent writes through the same handle as anyone."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import wraps
from importlib.metadata import version as version_of
from typing import Annotated, ParamSpec

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from backstay.core import limits
from backstay.core.editor_text import retyped
from backstay.core.errors import BackstayError
from backstay.core.paging import UNREAD, WHOLE, PastTheEnd, Stretch, joined, page
from backstay.core.text import counted
from backstay.workspace import Edit, Revision, Workspace, Write

P = ParamSpec("P")
Tool = Callable[P, Awaitable[str]]
Positive = Annotated[int, Field(ge=1)]

INSTRUCTIONS = """\
A shared workspace of versioned artifacts, which people and other agents change while you work. \
Read an artifact before you change it, and pass the version that you read as `base`: your change \
is then merged with theirs. If it clashes, read again. Where you may only propose, use `propose`."""


def server(workspace: Workspace, *, read_only: bool = False) -> MCPServer:
    """Tools on `workspace`, whose actor counts as an agent: policies bind it."""
    ws = workspace.as_actor(workspace.actor, agent=True)
    mcp = MCPServer(
        "backstay", instructions=INSTRUCTIONS, version=version_of("backstay"), log_level="WARNING"
    )

    shown: dict[str, dict[int, list[Stretch]]] = defaultdict(dict)  # by path and version

    def tool(*, changes: bool = False, replaces: bool = False) -> Callable[[Tool[P]], Tool[P]]:
        def register(function: Tool[P]) -> Tool[P]:
            @wraps(function)
            async def call(*args: P.args, **kwargs: P.kwargs) -> str:
                try:
                    return await function(*args, **kwargs)
                except (BackstayError, PastTheEnd) as error:
                    raise ToolError(str(error)) from error

            if not (changes and read_only):
                hints = ToolAnnotations(
                    read_only_hint=not changes, destructive_hint=replaces, open_world_hint=False
                )
                mcp.tool(annotations=hints, structured_output=False)(call)
            return call

        return register

    async def rewrite(path: str, content: str, base: int | None) -> Write:
        # After an edit, the client knows a version as well as it knew the one before.
        known = [version for version in shown[path] if version <= (base or 0)]
        if known and shown[path][max(known)] != [WHOLE]:
            raise ToolError(f"{path} {UNREAD}")
        before = b"" if base is None else (await ws.read(path, version=base)).data
        return Write(path, retyped(before, content), base=base)

    @tool()
    async def list_artifacts(prefix: str = "") -> str:
        """List the artifacts whose paths start with `prefix`, each with its latest version."""
        found = await ws.list(prefix)
        lines = [f"{each.path}: {_described(each)}" for each in found[: limits.LISTED_PATHS]]
        if more := len(found) - len(lines):
            lines.append(f"[{more:,} more. Give a longer prefix.]")
        return "\n".join(lines) or "There are no artifacts here."

    @tool()
    async def read(
        path: str, version: int | None = None, offset: Positive = 1, column: Positive = 1
    ) -> str:
        """Read an artifact from line `offset` on. The first line of the answer is its version."""
        found = await ws.read(path, version=version)
        text, stretch = page(found.text, offset, limits.PAGE_LINES, column)
        shown[path][found.version] = joined([stretch, *shown[path].get(found.version, [])])
        return f"[{path}, version {found.version}]\n{text}"

    @tool()
    async def history(path: str) -> str:
        """List an artifact's latest versions with their authors, newest first."""
        return "\n".join(map(_described, (await ws.history(path))[::-1][: limits.LISTED_PATHS]))

    @tool()
    async def diff(path: str, old: int | None = None, new: int | None = None) -> str:
        """Show what changed between two versions, by default in the latest."""
        return await ws.diff(path, old, new, limit=limits.PAGE_BYTES) or "Nothing changed."

    @tool()
    async def proposals() -> str:
        """List the latest proposals, and what people decided on them."""
        lines = [
            f"{p.id}: {p.path} by {p.author}, {p.status}" + (f": {p.reason}" if p.reason else "")
            for p in (await ws.proposals(None))[-limits.LISTED_PATHS :]
        ]
        return "\n".join(lines) or "There are no proposals."

    @tool(changes=True, replaces=True)
    async def write(path: str, content: str, base: int | None = None) -> str:
        """Create an artifact; or replace the text of version `base`, merging later changes."""
        [made] = await ws.commit([await rewrite(path, content, base)])
        if not made.merged:
            shown[path][made.version] = [WHOLE]
        return _written(made)

    @tool(changes=True, replaces=True)
    async def edit(
        path: str,
        old_string: str,
        new_string: str,
        replace_all: bool = False,
        base: int | None = None,
    ) -> str:
        """Replace a passage that occurs once in version `base`, by default the latest."""
        change = Edit(path, old_string, new_string, replace_all=replace_all, base=base)
        return _written((await ws.commit([change]))[0])

    @tool(changes=True)
    async def propose(path: str, content: str, rationale: str, base: int | None = None) -> str:
        """Like `write`, but a person reviews the change before it is made."""
        made = await ws.propose(await rewrite(path, content, base), rationale=rationale)
        return f"Proposal {made.id} waits for a person."

    return mcp


def _described(revision: Revision) -> str:
    return (
        f"version {revision.version}, {revision.action} by {revision.actor}, "
        f"{counted(revision.size, 'byte')}"
    )


def _written(revision: Revision) -> str:
    note = " It was merged with changes by others: read it again." if revision.merged else ""
    return f"{revision.path} is at version {revision.version}.{note}"
