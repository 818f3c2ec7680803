"""The ways to reach a server. Each opens afresh for every connection."""

import inspect
import logging
import os
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal, TextIO, TypeVar, cast
from urllib.parse import urlsplit

import anyio
import httpx2
from fastmcp.client.transports import SSETransport, StdioTransport, StreamableHttpTransport

from backstay.core import limits
from backstay.core.text import one_line, printable

T = TypeVar("T")
Provider = Callable[[], T | Awaitable[T]]
logger = logging.getLogger("backstay")


@dataclass(repr=False)
class Server:
    """Anything else that pydantic-ai can connect to, such as a server in this process."""

    target: Any

    @property
    def name(self) -> str:
        return type(self.target).__name__

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        yield self.target

    def explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = str(error) or type(error).__name__
        for secret in sorted(filter(None, self._secrets()), key=len, reverse=True):
            text = text.replace(secret, "***")
        return one_line(text, limits.TOOL_ERROR_CHARS)

    def _secrets(self) -> list[str]:
        return []


@dataclass(repr=False)
class Program(Server):
    args: Sequence[str]
    env: Mapping[str, str]
    cwd: str | None
    env_provider: Provider[Mapping[str, str]] | None

    @property
    def name(self) -> str:
        return os.path.basename(str(self.target))

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        env = {**self.env, **(await _ask(self.env_provider) if self.env_provider else {})}
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            try:
                yield StdioTransport(
                    self.target, list(self.args), env, self.cwd, False, cast(TextIO, log)
                )
            except Exception:
                # To the log, not into the error, which is stored: it may hold secrets.
                log.seek(max(0, os.fstat(log.fileno()).st_size - limits.TOOL_ERROR_CHARS))
                if last_words := log.read().strip():
                    logger.warning("%s wrote:\n%s", self.name, printable(last_words))
                raise


@dataclass(repr=False)
class Remote(Server):
    headers: Mapping[str, str]
    transport: Literal["http", "sse"] | None
    token_provider: Provider[str] | None

    def __post_init__(self) -> None:
        parts = urlsplit(self.target)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("The URL must begin with http:// or https://. A program is `command`.")
        if self.transport not in (None, "http", "sse"):
            raise ValueError(f"transport must be 'http' or 'sse', not {self.transport!r}.")
        self.headers = {name: value.strip() for name, value in self.headers.items()}
        for name, value in self.headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"The header {name!r} has a character that HTTP does not allow.")

    @property
    def name(self) -> str:
        return str(urlsplit(self.target).hostname)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        looks_like_sse = urlsplit(self.target).path.rstrip("/").endswith("/sse")
        is_sse = self.transport == "sse" or (self.transport is None and looks_like_sse)
        auth = _Bearer(self.token_provider) if self.token_provider else None
        kind = SSETransport if is_sse else StreamableHttpTransport
        yield kind(self.target, headers=dict(self.headers), auth=auth)

    def _secrets(self) -> list[str]:
        url = urlsplit(self.target)
        parts = [url.password or "", url.query, url.path, *self.headers.values()]
        return [self.target, *(part for part in parts if len(part) > 7)]


class _Bearer(httpx2.Auth):
    def __init__(self, provider: Provider[str]) -> None:
        self._provider = provider

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        request.headers["Authorization"] = f"Bearer {(await _ask(self._provider)).strip()}"
        yield request


async def _ask(provider: Provider[T]) -> T:
    value = await anyio.to_thread.run_sync(provider)  # it may wait on a secrets service
    return cast(T, await value if inspect.isawaitable(value) else value)
