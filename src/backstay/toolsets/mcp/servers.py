"""The kinds of MCP server: in this process, over stdio and over HTTP."""

import inspect
import logging
import os
import ssl
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TextIO, TypeVar, cast
from urllib.parse import urlsplit

import anyio
import httpx2
from fastmcp.client.transports import SSETransport, StdioTransport, StreamableHttpTransport
from mcp.shared.exceptions import (
    ConnectionClosedError,
    MCPError,
    RequestTimeoutError,
    SessionNotFoundError,
)
from mcp.types import INTERNAL_ERROR, INVALID_REQUEST, PARSE_ERROR

from backstay.core import limits
from backstay.core.text import one_line, printable

T = TypeVar("T")
Provider = Callable[[], T | Awaitable[T]]
logger = logging.getLogger("backstay")


@dataclass(repr=False)
class Server:
    """A server that pydantic-ai connects to as it is, such as one in this process."""

    target: Any

    # Over HTTP the client makes these up itself, as for a gateway's 502 or a broken body.
    _doubtful_codes: ClassVar[tuple[int, ...]] = (INTERNAL_ERROR, INVALID_REQUEST, PARSE_ERROR)

    @property
    def name(self) -> str:
        return type(self.target).__name__

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        yield self.target

    def has_answered(self, error: BaseException) -> bool:
        """Whether the error is the server's own. It may use the codes of a lost connection too."""
        lost = (ConnectionClosedError, RequestTimeoutError, SessionNotFoundError)
        is_reply = isinstance(error, MCPError) and error.code not in self._doubtful_codes
        return is_reply and not isinstance(error, lost)

    def note_noise(self, line: str) -> None:
        """Take a line of output that is not a message, such as a banner."""

    def explain(self, error: BaseException) -> str:
        """Describe an error in one line, without the URL's or the headers' secrets."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = str(error) or type(error).__name__
        for secret in sorted(filter(None, self._secrets()), key=len, reverse=True):
            text = text.replace(secret, "***")
        return one_line(text, limits.TOOL_ERROR_CHARS)

    def _secrets(self) -> list[str]:
        return []


@dataclass(repr=False)
class StdioServer(Server):
    """A program that is started for each connection, and spoken to over stdio."""

    args: Sequence[str]
    env: Mapping[str, str]
    cwd: str | None
    env_provider: Provider[Mapping[str, str]] | None
    _noise: str = field(default="", init=False)

    _doubtful_codes = ()

    @property
    def name(self) -> str:
        return os.path.basename(str(self.target))

    def note_noise(self, line: str) -> None:
        self._noise = f"{self._noise}{line}\n"[-limits.TOOL_ERROR_CHARS :]

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        self._noise = ""
        env = {**self.env, **(await _ask(self.env_provider) if self.env_provider else {})}
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            try:
                yield StdioTransport(
                    self.target, list(self.args), env, self.cwd, False, cast(TextIO, log)
                )
            except Exception:
                # To the log, not into the error, which is stored: it may hold secrets.
                log.seek(max(0, os.fstat(log.fileno()).st_size - limits.TOOL_ERROR_CHARS))
                if output := (self._noise + log.read()).strip():
                    logger.warning("%s wrote:\n%s", self.name, printable(output))
                raise


@dataclass(repr=False)
class HTTPServer(Server):
    """A server at a URL, over streamable HTTP or SSE."""

    headers: Mapping[str, str]
    transport: Literal["http", "sse"] | None
    token_provider: Provider[str] | None
    auth: httpx2.Auth | str | None
    verify: ssl.SSLContext | bool | str | None
    timeout: float
    _refusal: str = field(default="", init=False)

    def __post_init__(self) -> None:
        parts = urlsplit(self.target)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("The URL must begin with http:// or https://. A program is `command`.")
        if self.transport not in (None, "http", "sse"):
            raise ValueError(f"transport must be 'http' or 'sse', not {self.transport!r}.")
        if self.auth is not None and not isinstance(self.auth, httpx2.Auth | str):
            raise ValueError("auth is a token or an httpx2.Auth. A function is `token_provider`.")
        if self.auth is not None and self.token_provider:
            raise ValueError("Give auth or token_provider, and not both.")
        self.headers = {name: value.strip() for name, value in self.headers.items()}
        for name, value in self.headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"The header {name!r} has a character that HTTP does not allow.")

    @property
    def name(self) -> str:
        return str(urlsplit(self.target).hostname)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        self._refusal = ""
        looks_like_sse = urlsplit(self.target).path.rstrip("/").endswith("/sse")
        is_sse = self.transport == "sse" or (self.transport is None and looks_like_sse)
        options: dict[str, Any] = {
            "headers": dict(self.headers),
            "auth": _Bearer(self.token_provider) if self.token_provider else self.auth,
            "httpx_client_factory": self._http_client,
        }
        if is_sse:  # the stream would end after five silent minutes, even during a longer call
            silence = self.timeout + limits.MCP_CALL_SECONDS
            yield SSETransport(self.target, sse_read_timeout=silence, **options)
        else:
            yield StreamableHttpTransport(self.target, **options)

    def explain(self, error: BaseException) -> str:
        text = super().explain(error)
        is_vague = self._refusal and not self.has_answered(error)
        return f"{text.rstrip('.')} ({self._refusal})" if is_vague else text

    def _http_client(self, **options: Any) -> httpx2.AsyncClient:
        """Build an HTTP client that notes a failing status, which the MCP client's error omits."""

        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                status = response.status_code
                phrase = httpx2.codes.get_reason_phrase(status)
                self._refusal = f"HTTP {status} {phrase}".strip() if response.is_error else ""

        options["follow_redirects"] = False  # or the headers could go to another host
        options["verify"] = True if self.verify is None else self.verify
        return httpx2.AsyncClient(**options, event_hooks={"response": [note]})

    def _secrets(self) -> list[str]:
        url = urlsplit(self.target)
        parts = [url.password or "", url.query, url.path, *self.headers.values()]
        return [self.target, *(part for part in parts if len(part) > 7)]


class _Bearer(httpx2.Auth):
    """Asks the token provider for each request."""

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
