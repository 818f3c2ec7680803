"""The tools of an MCP server, through pydantic-ai's client."""

import asyncio
import logging
import os
import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from httpx2 import Auth
from mcp.shared.exceptions import MCPError, RequestTimeoutError, SessionNotFoundError
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
from pydantic_ai.messages import InstructionPart
from pydantic_ai.tools import ToolAnnotations, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from backstay.core import limits
from backstay.core.errors import ToolsetUnavailable
from backstay.toolsets import common
from backstay.toolsets.mcp.link import Client, Link, Unreachable
from backstay.toolsets.mcp.servers import Program, Provider, Remote, Server

logger = logging.getLogger("backstay")

_UNKNOWN_OUTCOME = (
    " Its outcome is unknown: it may have taken effect. It was not repeated. "
    "Check what happened before you try it again."
)


@dataclass
class _Shared:
    """What the runs on one event loop have in common."""

    link: Link
    tools: dict[str, ToolsetTool[Any]] = field(default_factory=dict)
    """As last listed. They stay on offer while the server is down, which keeps the prompt cache."""
    instructions: InstructionPart | None = None


class MCPToolset(AbstractToolset[Any]):
    """The tools of an MCP server, which is reconnected if it dies. No write is repeated.

    Args:
        server: A URL, a FastMCP transport or a server in this process. Or give `command`.
        command: A program to start and speak to over stdio, with `args`, `env` and `cwd`.
        transport: For a URL. By default `sse` if its path ends in `/sse`, else `http`.
        token_provider: Gives the bearer token for each request.
        auth, verify: For a URL, as pydantic-ai takes them.
        env_provider: Gives more environment variables for each start of the program.
        timeout: The most seconds for a call.
        init_timeout: The most seconds for connecting.
        optional: Go on without the server if it cannot be reached.
        tool_prefix: Goes before each tool's name.
        max_retries: End the run after this many errors in a row. By default none ends it.
        options: For pydantic-ai's `MCPToolset`, such as `include_instructions`.
    """

    def __init__(
        self,
        server: Any = None,
        *,
        command: str | os.PathLike[str] | None = None,
        args: Sequence[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        transport: Literal["http", "sse"] | None = None,
        token_provider: Provider[str] | None = None,
        auth: Auth | str | None = None,
        verify: ssl.SSLContext | bool | str | None = None,
        env_provider: Provider[Mapping[str, str]] | None = None,
        timeout: float = limits.MCP_CALL_SECONDS,
        init_timeout: float = limits.MCP_CONNECT_SECONDS,
        optional: bool = False,
        tool_prefix: str | None = None,
        max_retries: int | None = None,
        id: str | None = None,
        **options: Any,
    ) -> None:
        common.require_positive(timeout=timeout, init_timeout=init_timeout)
        if (server is None) == (command is None):
            raise ValueError("Give a server's URL or a command, and not both.")
        if command is None and (args or env or cwd or env_provider):
            raise ValueError("args, env, cwd and env_provider are for a command.")
        if not isinstance(server, str) and any([headers, transport, token_provider, auth, verify]):
            raise ValueError("headers, transport, token_provider, auth and verify are for a URL.")
        if "http_client" in options:
            raise ValueError("For an HTTP client of your own, give a FastMCP transport as server.")
        if isinstance(args, str):
            raise ValueError("args must be a list.")
        self._server = Server(server)
        if command is not None:
            words, folder = [str(arg) for arg in args], os.fspath(cwd) if cwd else None
            self._server = Program(os.fspath(command), words, env or {}, folder, env_provider)
        elif isinstance(server, str):
            self._server = Remote(
                server, headers or {}, transport, token_provider, auth, verify, timeout
            )
        self._options = {"read_timeout": timeout, "init_timeout": init_timeout, **options}
        self._id, self._prefix, self._name = id, tool_prefix, id or tool_prefix or self._server.name
        self._optional, self._max_retries = optional, max_retries
        self._by_loop: dict[asyncio.AbstractEventLoop, _Shared] = {}
        self._client("http://localhost")  # a wrong option fails here, not as a failure to connect

    def __repr__(self) -> str:
        return f"MCPToolset({self._name!r})"

    @property
    def id(self) -> str | None:
        return self._id

    @property
    def tool_name_conflict_hint(self) -> str:
        return "Give each MCPToolset a `tool_prefix` of its own."

    async def __aenter__(self) -> Self:
        fresh = _Shared(Link(self._server, self._client))
        link = self._by_loop.setdefault(asyncio.get_running_loop(), fresh).link
        link.users += 1
        try:
            await self._connect()
        except ToolFailed as error:
            logger.warning("%s Going on without it.", error)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *args: Any) -> None:
        link = self._shared.link
        link.users -= 1
        if not link.users:
            del self._by_loop[asyncio.get_running_loop()]
            await link.close()

    async def get_instructions(self, ctx: RunContext[Any]) -> InstructionPart | None:
        shared = self._by_loop.get(asyncio.get_running_loop())
        if shared and (client := shared.link.client):
            shared.instructions = await client.get_instructions(ctx)
        return shared.instructions if shared else None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        if asyncio.get_running_loop() not in self._by_loop:
            async with self:
                return await self.get_tools(ctx)
        shared = self._shared
        try:
            if client := shared.link.client:
                listed = (await _tools_of(client, ctx)).items()
                shared.tools = {common.tool_name(self._prefix, n): tool for n, tool in listed}
        except Exception as error:
            problem = self._problem("did not list its tools", self._server.explain(error))
            if not (shared.tools or self._optional):
                raise ToolsetUnavailable(problem) from None
            logger.warning("%s", problem)
        retries = common.retries(self._max_retries)
        return {
            name: replace(tool, toolset=self, tool_def=_offered(tool, name), max_retries=retries)
            for name, tool in shared.tools.items()
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if asyncio.get_running_loop() not in self._by_loop:
            async with self:
                await self.get_tools(ctx)
                return await self.call_tool(name, tool_args, ctx, tool)
        if (listed := self._shared.tools.get(name)) is None:
            raise ToolFailed(f"The tool {name!r} is no longer available.")
        hints = tool.tool_def.annotations
        may_repeat = bool(hints and (hints.read_only or hints.idempotent))
        is_last = False
        while True:
            client = await self._connect()
            try:
                return await client.call_tool(listed.tool_def.name, tool_args, ctx, listed)
            except (ApprovalRequired, CallDeferred):
                raise  # from the user's `process_tool_call`
            except (ModelRetry, ToolFailed) as reported:
                # pydantic-ai would also have the model retry a call whose answer was lost.
                if not isinstance(reported.__cause__, MCPError):
                    raise type(reported)(reported.message[: limits.TOOL_ERROR_CHARS]) from None
                error: BaseException = reported.__cause__
            except Exception as other:
                error = other
            if self._server.has_answered(error):
                raise common.failure(self._server.explain(error), self._max_retries)
            is_safe = may_repeat or isinstance(error, SessionNotFoundError)  # it was turned away
            if is_last or not is_safe or isinstance(error, RequestTimeoutError):
                problem = self._problem("did not finish the call", self._server.explain(error))
                raise ToolFailed(problem + ("" if is_safe else _UNKNOWN_OUTCOME))
            is_last = True

    @property
    def _shared(self) -> _Shared:
        return self._by_loop[asyncio.get_running_loop()]

    def _client(self, transport: Any) -> Client:
        behavior: Literal["failed", "retry"] = "failed" if self._max_retries is None else "retry"
        return Client(transport, tool_error_behavior=behavior, **self._options)

    async def _connect(self) -> Client:
        try:
            return await self._shared.link.connect()
        except Unreachable as error:
            problem = self._problem("cannot be reached", str(error))
            raise (ToolFailed if self._optional else ToolsetUnavailable)(problem) from None

    def _problem(self, what: str, why: str) -> str:
        return f"The MCP server {self._name!r} {what}: {why.rstrip('.')}."


async def _tools_of(client: Client, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
    try:
        return await client.get_tools(ctx)
    except MCPError:
        if client.capabilities.tools:
            raise
        return {}  # it offers only resources or prompts


def _offered(tool: ToolsetTool[Any], name: str) -> ToolDefinition:
    """In MCP a tool is destructive unless it says otherwise. pydantic-ai leaves that unknown."""
    hints = tool.tool_def.annotations or ToolAnnotations()
    if hints.destructive is None and not hints.read_only:
        hints = replace(hints, destructive=True)
    return replace(tool.tool_def, name=name, annotations=hints)
