"""One connection to a server, shared by all who use it and replaced when it dies."""

import asyncio
import contextvars
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from mcp.shared.exceptions import RequestTimeoutError
from pydantic_ai import mcp

from backstay.core import limits
from backstay.toolsets.mcp.servers import Server

Client = mcp.MCPToolset[Any]


class Unreachable(Exception):
    """No connection could be made. The message gives the cause, without secrets."""


class _Connection:
    """One connection. A task of its own holds it, so that cancelling one run harms no other."""

    def __init__(self, server: Server, build: Callable[[Any], Client]) -> None:
        self.client: Client | None = None
        self.failure = "the connection was closed"
        self.settled = asyncio.Event()
        self._closing = asyncio.Event()
        self.task = asyncio.create_task(self._hold(server, build), context=contextvars.Context())
        self.task.add_done_callback(lambda _: self.settled.set())

    @property
    def is_over(self) -> bool:
        return self._closing.is_set() or self.task.done()

    def close(self) -> None:
        if not self.is_over and not self.settled.is_set():
            self.task.cancel()
        self._closing.set()

    async def _hold(self, server: Server, build: Callable[[Any], Client]) -> None:
        try:
            async with server.open() as transport, build(transport) as client, _listening(client):
                self.client = client
                self.settled.set()
                await self._closing.wait()
        except Exception as error:
            self.failure = server.explain(error)


class SharedConnection:
    """The connection that concurrent runs share. It is opened again when it has died."""

    def __init__(self, server: Server, build: Callable[[Any], Client]) -> None:
        self.users = 0
        self._server, self._build = server, build
        self._current: _Connection | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_worked = False

    @property
    def client(self) -> Client | None:
        """The current client, or None. Reading this does not connect."""
        return self._current.client if self._current and not self._current.is_over else None

    async def connect(self) -> Client:
        """Return a client whose server has just answered. Wait for a server that is restarting."""
        deadline = time.monotonic() + limits.RECONNECT_SECONDS * self._has_worked
        while True:
            if self._current is None or self._current.is_over:
                self._current = _Connection(self._server, self._build)
                self._tasks.add(self._current.task)
                self._current.task.add_done_callback(self._tasks.discard)
            connection = self._current
            is_new = not connection.settled.is_set()
            await connection.settled.wait()
            if connection.client is None:
                if time.monotonic() >= deadline:
                    self._has_worked = False
                    raise Unreachable(connection.failure)
                await asyncio.sleep(0.25)
            elif not connection.is_over and (is_new or await self._is_alive(connection.client)):
                self._has_worked = True
                return connection.client
            else:
                connection.close()

    async def close(self) -> None:
        if self._current:
            self._current.close()
        if self._tasks:
            with anyio.CancelScope(shield=True):
                await asyncio.wait(self._tasks)

    async def _is_alive(self, client: Client) -> bool:
        """Ping the server. A dead connection fails at once, so a slow answer counts as alive."""

        async def ping() -> bool:
            try:
                await client.client.ping()
            except Exception as error:  # newer protocols have no ping; a refusal is a sign of life
                return isinstance(error, RequestTimeoutError) or self._server.has_answered(error)
            return True

        # Not cancelled when late: some servers die of a cancellation.
        done, _ = await asyncio.wait([asyncio.create_task(ping())], timeout=limits.MCP_PING_SECONDS)
        return all(task.result() for task in done)


@asynccontextmanager
async def _listening(client: Client) -> AsyncIterator[None]:
    """Subscribe to changes of the server's tools, as protocol 2026-07-28 requires.

    pydantic-ai drops its cached list when it is notified. With no subscription, it must not cache.
    """
    has_handshake = client.client.initialize_result is not None
    if has_handshake or not (client.cache_tools and client.capabilities.tools_list_changed):
        yield
        return
    client.cache_tools = False

    async def listen() -> None:
        with suppress(Exception):
            async with client.client.listen(tools_list_changed=True) as changes:
                client.cache_tools = bool(changes.honored.tools_list_changed)
                async for _ in changes:
                    pass
        client.cache_tools = False

    task = asyncio.create_task(listen())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
