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
from pydantic_core import SchemaValidator, core_schema

from backstay.core import limits
from backstay.core.errors import ToolsetUnavailable
from backstay.core.tool_names import tool_names
from backstay.runtime.history import last_response
from backstay.runtime.run import Run
from backstay.toolsets.mcp import results, schemas
from backstay.toolsets.mcp.connection import Client, SharedConnection, Unreachable
from backstay.toolsets.mcp.servers import HTTPServer, Provider, Server, StdioServer
from backstay.toolsets.mcp.session import RAW_SCHEMA, TolerantTransport
from backstay.toolsets.options import failure, require_bool, require_positive, retries

logger = logging.getLogger("backstay")

SERVER_NAME = "mcp_name"
"""In a tool definition's metadata: the server's own name for the tool."""

_UNKNOWN_OUTCOME = (
    " Its outcome is unknown: it may have taken effect. It was not repeated. "
    "Check what happened before you try it again."
)


@dataclass
class _LoopState:
    """The connection and the tools that the runs on one event loop share."""

    connection: SharedConnection
    listed: dict[str, ToolsetTool[Any]] = field(default_factory=dict)
    """The tools as the server last listed them, by its names."""
    repaired: dict[str, ToolsetTool[Any] | None] = field(default_factory=dict)
    """The tools as they are offered. They stay while the server is down, for the prompt cache."""
    server_names: dict[str, str] = field(default_factory=dict)
    """The server's name for each name under which a tool has been offered."""
    instructions: InstructionPart | None = None


class MCPToolset(AbstractToolset[Any]):
    """The tools of an MCP server, which is reconnected if it dies. No write is repeated.

    Hooks get a result as the model does: text as the server wrote it, structured content as data,
    and a list as JSON text. `process_tool_call` and `CodeMode` always get data. Results are not
    checked against the tool's output schema.

    A tool that was renamed for providers has its own name in `metadata["mcp_name"]`, and guards and
    hooks get the server's names for arguments. One that cannot be mended is left out, with a
    warning.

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
        require_bool(optional=optional)
        require_positive(timeout=timeout, init_timeout=init_timeout)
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
            self._server = StdioServer(os.fspath(command), words, env or {}, folder, env_provider)
        elif isinstance(server, str):
            self._server = HTTPServer(
                server, headers or {}, transport, token_provider, auth, verify, timeout
            )
        self._options = {"read_timeout": timeout, "init_timeout": init_timeout, **options}
        self._id, self._prefix, self._name = id, tool_prefix, id or tool_prefix or self._server.name
        self._optional, self._max_retries = optional, max_retries
        self._retries = retries(max_retries)
        self.yields_to: Sequence[AbstractToolset[Any]] = ()
        """Toolsets that keep a tool's name when one of this server's would have it too."""
        self._warned: set[str] = set()
        self._by_loop: dict[asyncio.AbstractEventLoop, _LoopState] = {}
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
        fresh = _LoopState(SharedConnection(self._server, self._client))
        self._by_loop.setdefault(asyncio.get_running_loop(), fresh).connection.users += 1
        try:
            await self._connect()
        except ToolFailed as error:
            logger.warning("%s Going on without it.", error)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *args: Any) -> None:
        connection = self._state.connection
        connection.users -= 1
        if not connection.users:
            del self._by_loop[asyncio.get_running_loop()]
            await connection.close()

    async def get_instructions(self, ctx: RunContext[Any]) -> InstructionPart | None:
        state = self._by_loop.get(asyncio.get_running_loop())
        if state and (client := state.connection.client):
            state.instructions = await client.get_instructions(ctx)
        return state.instructions if state else None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        if asyncio.get_running_loop() not in self._by_loop:
            async with self:
                return await self.get_tools(ctx)
        state = self._state
        try:
            if client := state.connection.client:
                self._take_listing(await _tools_of(client, ctx))
        except Exception as error:
            problem = self._problem("did not list its tools", self._server.explain(error))
            if not (state.listed or self._optional):
                raise ToolsetUnavailable(problem) from None
            logger.warning("%s", problem)
        taken = {name for other in self.yields_to for name in await other.get_tools(ctx)}
        tools = {name: tool for name, tool in state.repaired.items() if tool}
        # Only Gemini refuses a digit at the start. For others such names stay as guards know them.
        names = tool_names(self._prefix, tools, taken, letter_first=_is_gemini(ctx))
        state.server_names |= names
        return {
            name: replace(tools[own], tool_def=replace(tools[own].tool_def, name=name))
            for name, own in names.items()
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if asyncio.get_running_loop() not in self._by_loop:
            async with self:
                await self.get_tools(ctx)
                return await self.call_tool(name, tool_args, ctx, tool)
        own_name = self._state.server_names.get(name)
        if own_name is None or (listed := self._state.listed.get(own_name)) is None:
            raise ToolFailed(f"The tool {name!r} is no longer available.")
        hints = tool.tool_def.annotations
        may_repeat = bool(hints and (hints.read_only or hints.idempotent))
        is_last = False
        while True:
            client = await self._connect()
            try:
                with results.capturing() as received:
                    value = await client.call_tool(own_name, tool_args, ctx, listed)
                break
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
                raise failure(self._server.explain(error), self._max_retries)
            is_safe = may_repeat or isinstance(error, SessionNotFoundError)  # it was turned away
            if is_last or not is_safe or isinstance(error, RequestTimeoutError):
                problem = self._problem("did not finish the call", self._server.explain(error))
                raise ToolFailed(problem + ("" if is_safe else _UNKNOWN_OUTCOME))
            is_last = True
        return results.as_sent(value, received, Run.of(ctx).masker) if _is_for_model(ctx) else value

    @property
    def _state(self) -> _LoopState:
        return self._by_loop[asyncio.get_running_loop()]

    def _client(self, transport: Any) -> Client:
        behavior: Literal["failed", "retry"] = "failed" if self._max_retries is None else "retry"
        client = Client(transport, tool_error_behavior=behavior, **self._options)
        inner = client.client
        inner.transport = TolerantTransport(inner.transport, self._server.note_noise, self._warn)
        return client

    def _take_listing(self, listed: dict[str, ToolsetTool[Any]]) -> None:
        """Repair the tools that are new or have changed. They are listed at every step."""
        state = self._state
        state.repaired = {
            name: state.repaired[name]
            if old and old.tool_def == tool.tool_def
            else self._repair(tool)
            for name, tool in listed.items()
            for old in [state.listed.get(name)]
        }
        state.listed = listed

    def _repair(self, tool: ToolsetTool[Any]) -> ToolsetTool[Any] | None:
        given = tool.tool_def.parameters_json_schema
        try:
            repaired = schemas.repair(given.get(RAW_SCHEMA, given))
        except schemas.UnusableSchema as error:
            self._warn(f"has a tool {tool.tool_def.name!r} that is left out: {error}")
            return None
        return ToolsetTool(
            toolset=self,
            tool_def=_definition(tool.tool_def, repaired),
            max_retries=self._retries,
            args_validator=_renaming(repaired.server_names),
        )

    def _warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            logger.warning("The MCP server %r %s.", self._name, problem)

    async def _connect(self) -> Client:
        try:
            return await self._state.connection.connect()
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


def _definition(listed: ToolDefinition, repaired: schemas.RepairedSchema) -> ToolDefinition:
    # In MCP a tool is destructive unless it says otherwise. pydantic-ai leaves that unknown.
    hints = listed.annotations or ToolAnnotations()
    if hints.destructive is None and not hints.read_only:
        hints = replace(hints, destructive=True)
    return replace(
        listed,
        description="\n".join(filter(None, [listed.description, *repaired.notes])) or None,
        parameters_json_schema=repaired.schema,
        # pydantic-ai would close every open object, and choose OpenAI's strict mode for some
        # schemas that this mode refuses, such as one with `allOf` or an untyped property.
        strict=False,
        annotations=hints,
        metadata={**(listed.metadata or {}), SERVER_NAME: listed.name},
    )


def _renaming(server_names: Mapping[str, str]) -> SchemaValidator:
    """Build a validator that restores the server's argument names, for guards and hooks too."""
    arguments = core_schema.no_info_after_validator_function(
        lambda args: {server_names.get(name, name): value for name, value in args.items()},
        core_schema.dict_schema(core_schema.str_schema(), core_schema.any_schema()),
    )
    return SchemaValidator(arguments)


def _is_gemini(ctx: RunContext[Any]) -> bool:
    return "gemini" in ctx.model.model_name.lower() or "google" in ctx.model.system


def _is_for_model(ctx: RunContext[Any]) -> bool:
    """Whether the model made this call itself. Code that it wrote wants data, not JSON text."""
    return any(c.tool_call_id == ctx.tool_call_id for c in last_response(ctx.messages).tool_calls)
