"""The MCP client's session, made tolerant of servers that bend the protocol.

The SDK refuses a whole list of tools for a fault in one of them, and logs a traceback for each line
on a program's standard output that is not a message.
"""

import logging
import re
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from anyio.abc import ObjectReceiveStream
from fastmcp.client.transports.base import ClientTransport, TransportOptions
from mcp import ClientSession
from mcp.client import MCPMessage, SendNext
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCError, JSONRPCResponse, jsonrpc_message_adapter
from mcp.types.methods import validate_server_result
from pydantic import ValidationError

from backstay.toolsets.mcp import results

RAW_SCHEMA = "x-backstay-input-schema"
"""In a listed input schema: the one that the server sent, if the SDK would have refused it."""

_MESSAGE_START = re.compile(r'\{\s*"(?:jsonrpc|id|result|error)"')
_is_ours: ContextVar[bool] = ContextVar("backstay_mcp_connection", default=False)

# `_MessageFilter` deals with such lines. The connections of other clients keep their logging.
logging.getLogger("mcp.client.stdio").addFilter(
    lambda record: (
        not (_is_ours.get() and record.exc_info and record.exc_info[0] is ValidationError)
    )
)


class TolerantTransport(ClientTransport):
    """Wraps a transport, to set up its sessions. FastMCP's client has no option for that.

    Args:
        on_noise: Gets each line of a program's output that is not a message.
        warn: Gets the end of a sentence about the server, such as "lists the tool 'a' twice".
    """

    def __init__(
        self, wrapped: ClientTransport, on_noise: Callable[[str], None], warn: Callable[[str], None]
    ) -> None:
        self._wrapped, self._on_noise, self._warn = wrapped, on_noise, warn
        self.legacy_only = wrapped.legacy_only

    @asynccontextmanager
    async def connect_session(
        self, *, transport_options: TransportOptions | None = None, **session_options: Any
    ) -> AsyncGenerator[ClientSession, None]:
        options = transport_options or TransportOptions()
        build = cast(type[ClientSession], partial(self._session, options.session_class))
        _is_ours.set(True)  # in the client's own task, from which the transport's tasks start
        async with self._wrapped.connect_session(
            transport_options=replace(options, session_class=build), **session_options
        ) as session:
            yield session

    async def close(self) -> None:
        await self._wrapped.close()  # type: ignore[no-untyped-call]

    def get_session_id(self) -> str | None:
        return self._wrapped.get_session_id()

    def _session(
        self, kind: type[ClientSession], read_stream: Any, write_stream: Any, **options: Any
    ) -> ClientSession:
        return kind(
            _MessageFilter(read_stream, self._on_noise),
            write_stream,
            middleware=[self._check_listing, results.capture],
            # The tool has run, so a result that misses the server's own schema is still its result.
            validate_tool_results=False,
            **options,
        )

    async def _check_listing(
        self, message: MCPMessage[ClientSession], call_next: SendNext
    ) -> dict[str, Any]:
        result = await call_next(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result

        def is_valid(*tools: object) -> bool:
            try:
                version = str(message.context.protocol_version)
                validate_server_result(message.method, version, result | {"tools": list(tools)})
            except ValidationError:
                return False
            return True

        tools = []
        for tool in result["tools"]:
            if isinstance(tool, dict) and isinstance(tool.get("name"), str):
                tools.append(tool)
            else:
                self._warn("lists a tool that has no name, which is left out")
        for name, count in Counter(tool["name"] for tool in tools).items():
            if count > 1:
                self._warn(f"lists the tool {name!r} more than once, so the last one counts")
        if not is_valid(*tools):
            tools = [tool if is_valid(tool) else _valid_part(tool, is_valid) for tool in tools]
        return result | {"tools": tools}


def _valid_part(tool: dict[str, Any], is_valid: Callable[[object], bool]) -> dict[str, Any]:
    """Drop a tool's invalid fields, and wrap an invalid input schema for `schemas.repair`."""
    least = {
        "name": tool["name"],
        "inputSchema": {"type": "object", RAW_SCHEMA: tool.get("inputSchema")},
    }
    return least | {key: value for key, value in tool.items() if is_valid(least | {key: value})}


@dataclass
class _MessageFilter(ObjectReceiveStream[SessionMessage | Exception]):
    """Takes banners and log lines out of a server's messages. They arrive as errors of parsing."""

    wrapped: Any
    on_noise: Callable[[str], None]

    async def receive(self) -> SessionMessage | Exception:
        while isinstance(item := await self.wrapped.receive(), ValidationError):
            line = str(item.errors()[0]["input"])
            # Text with no line break after it, such as a prompt, shares the next response's line.
            if start := _MESSAGE_START.search(line):
                with suppress(ValidationError):
                    message = jsonrpc_message_adapter.validate_json(line[start.start() :])
                    if isinstance(message, JSONRPCResponse | JSONRPCError):
                        return SessionMessage(message)
            self.on_noise(line)
        return cast(SessionMessage | Exception, item)

    async def aclose(self) -> None:
        await self.wrapped.aclose()
