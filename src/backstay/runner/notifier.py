"""Delivering the outbox's notices: as signed webhooks, or through Apprise."""

import asyncio
import base64
import hashlib
import hmac
import json
import logging
import os
import re
import ssl
import time
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import astuple, dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, cached_property
from typing import Any
from urllib.parse import urlsplit

from backstay.core import limits
from backstay.core.codec import pack, unpack
from backstay.core.errors import InvalidConfig, StoreError
from backstay.core.money import format_usd
from backstay.core.text import printable
from backstay.runtime.context_vars import bound
from backstay.store import SqlStore, links, notifications, sealed
from backstay.store.notifications import Delivery

logger = logging.getLogger("backstay")

SECRET_VARIABLE = "BACKSTAY_NOTIFY_SECRET"

_POLL_SECONDS = 5 * limits.WORKER_POLL_SECONDS
_HEADLINES = {"waiting": "waits", "done": "is done", "failed": "failed", "given_up": "was given up"}
# Chat services make mentions and disguised links of these, also in what they are told is text.
_INERT = str.maketrans({"<": "‹", ">": "›", "@": "@\u200b", "]": "]\u200b"})

# The HTTP client logs each URL, at the level that most services keep.
_is_posting = ContextVar("backstay_is_posting", default=False)
logging.getLogger("httpx2").addFilter(lambda _: not _is_posting.get())


@dataclass(frozen=True)
class Target:
    """A URL to notify. It often holds a token, so it is never logged, or stored in the clear."""

    url: str = field(repr=False)
    secret: str | None = field(repr=False)
    console_url: str | None

    @classmethod
    def of(cls, url: str, secret: str | None = None, console_url: str | None = None) -> "Target":
        """A target that is checked now, and not only when the first message is due."""
        secret = secret or os.environ.get(SECRET_VARIABLE)
        target = cls(url.strip(), secret, console_url or os.environ.get(links.VARIABLE))
        try:
            _ = target.signing_key, urlsplit(target.url).port if target.is_webhook else None
        except ValueError:
            said = "The URL to notify has a bad host or port, or its whsec_ secret is not base64."
            raise InvalidConfig(said) from None
        if "://" not in target.url or (target.is_webhook and not urlsplit(target.url).hostname):
            raise InvalidConfig("A URL to notify begins with https://, or a scheme like slack://")
        if not target.is_webhook:
            target.apprise()
        return target

    @cached_property
    def id(self) -> str:
        """A digest that is slow to make, since the URL may hold a weak password."""
        return hashlib.scrypt(self.url.encode(), salt=b"backstay", n=2**12, r=8, p=1)[:12].hex()

    @property
    def is_webhook(self) -> bool:
        return self.url.lower().startswith(("http://", "https://"))

    @property
    def signing_key(self) -> bytes | None:
        if self.secret and self.secret.startswith("whsec_"):
            return base64.b64decode(self.secret.removeprefix("whsec_") + "==")
        return self.secret.encode() if self.secret else None

    def sealed(self) -> bytes:
        """This target, for the store. Only this user on this machine can open or forge it."""
        return sealed.seal(sealed.owner_key(), self.id, pack(astuple(self)))

    def apprise(self) -> Any:
        try:
            import apprise
        except ImportError as error:
            extra = "Only http(s) URLs work without the extra: pip install 'backstay[notify]'"
            raise InvalidConfig(extra) from error
        service = apprise.Apprise()
        if not service.add(self.url):
            scheme = re.split(r"\W", self.url)[0]
            raise InvalidConfig(f"Apprise does not know the {scheme}:// URL, or finds it faulty.")
        return service

    async def send(self, notice: Delivery) -> str | None:
        """Send the notice. If that fails, say why."""
        link = links.batch_url if "batch" in notice.data else links.run_url
        data = {**notice.data, "url": link(_subject(notice.data), self.console_url)}
        try:
            async with asyncio.timeout(limits.NOTIFY_SECONDS):
                if self.is_webhook:
                    with bound(_is_posting, True):
                        return await self._post(notice, data)
                title, body = _as_text(notice.kind, data)
                is_sent = await self.apprise().async_notify(body, title, body_format="text")
                return None if is_sent else "Apprise could not send it"
        except Exception as error:  # its text may quote the URL
            return type(error).__name__

    async def _post(self, notice: Delivery, data: dict[str, Any]) -> str | None:
        import httpx2

        at, now = datetime.fromtimestamp(notice.created_at, UTC).isoformat(), str(int(time.time()))
        body = json.dumps({"type": notice.kind, "timestamp": at, "data": data}).encode()
        headers = {"content-type": "application/json", "webhook-id": notice.id}
        headers["webhook-timestamp"] = now
        if key := self.signing_key:
            signature = hmac.digest(key, f"{notice.id}.{now}.".encode() + body, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
        async with (
            httpx2.AsyncClient(timeout=None, verify=_tls_context()) as client,
            client.stream("POST", self.url, content=body, headers=headers) as response,
        ):
            return None if response.is_success else f"HTTP {response.status_code}"


class Notifier:
    """Sends what is due to its targets, each in a task of its own, so none holds up another.

    With an `owner` it also sends to the targets that this user's commands have left in the store.
    """

    def __init__(self, store: SqlStore, targets: Iterable[Target] = ()) -> None:
        self.targets = {target.id: target for target in targets}
        self.owner: str | None = None
        self._store = store
        self._sending: dict[str, asyncio.Task[None]] = {}
        self._next_poll = 0.0

    def nudge(self) -> None:
        self._next_poll = 0

    async def poll(self) -> None:
        if time.monotonic() < self._next_poll or not (self.targets or self.owner):
            return
        self._next_poll = time.monotonic() + _POLL_SECONDS
        for target in await self._store.read_inline(
            notifications.due_targets, self.targets, self.owner
        ):
            if target not in self._sending:
                self._sending[target] = asyncio.create_task(self._send_all(target))

    async def finish(self) -> None:
        """Give what is due a moment to go out. The rest stays in the store."""
        self.nudge()
        try:
            await self.poll()
            if self._sending:
                await asyncio.wait(self._sending.values(), timeout=limits.GRACE_SECONDS)
        finally:
            for task in (tasks := list(self._sending.values())):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _send_all(self, target_id: str) -> None:
        try:
            while notice := await self._store.write(notifications.take, target_id):
                target = self.targets.get(target_id) or _opened(notice)
                failure = await target.send(notice) if target else "its URL cannot be decrypted"
                await self._settle(notice, failure)
        except StoreError as error:
            logger.warning("Notifications wait for the store. %s", error)
        finally:
            del self._sending[target_id]

    async def _settle(self, notice: Delivery, failure: str | None) -> None:
        if failure:
            is_old = time.time() - notice.created_at > limits.NOTIFY_HOURS * 3_600
            then = "It is dropped." if is_old else "It will be sent again."
            said = "A notification of %r was not delivered (%s). %s"
            logger.warning(said, _subject(notice.data), failure, then)
            if not is_old:
                pause = min(2 ** (notice.tries - 1), limits.NOTIFY_PAUSE_SECONDS)
                return await self._store.write(notifications.put_off, notice, pause)
        return await self._store.write(notifications.remove, notice)


@cache
def _tls_context() -> ssl.SSLContext:
    """Made once, since loading the certificates holds up the event loop, and so all runs."""
    import httpx2

    return httpx2.create_ssl_context()


def _opened(notice: Delivery) -> Target | None:
    data = sealed.unseal(sealed.owner_key(), notice.target, notice.sealed_target or bytes(32))
    return Target(*unpack(data)) if data else None


def _subject(data: dict[str, Any]) -> str:
    return str(data.get("batch") or data["run"])


def _as_text(kind: str, data: dict[str, Any]) -> tuple[str, str]:
    """A title and a body. All that a model may have written is quoted, and can ping nobody."""
    of, _, kind = kind.partition(".")
    title = f"{of.title()} {_subject(data)} {_HEADLINES.get(kind, f'is {kind}')}"
    cost = "unknown" if data["usd"] is None else format_usd(Decimal(str(data["usd"])))
    quoted = [f"│ {line}" for line in data["message"].splitlines()]
    text = "\n".join([f"Task: {data['task']}", *quoted, f"Cost: {cost}"])
    return printable(title).translate(_INERT), f"{printable(text).translate(_INERT)}\n{data['url']}"
