"""Delivering the store's queued notifications: as signed webhooks, or through Apprise."""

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
# Chat services turn these into mentions and disguised links, even in plain text.
_INERT = str.maketrans({"<": "‹", ">": "›", "@": "@\u200b", "]": "]\u200b"})

# The HTTP client would log each URL, with its token, at the level INFO.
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
        """Make a target, and check it now rather than when the first notification is due."""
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

    @classmethod
    def each(cls, urls: str | Iterable[str], *options: str | None) -> list["Target"]:
        return [cls.of(url, *options) for url in ([urls] if isinstance(urls, str) else urls)]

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

    async def send(self, delivery: Delivery) -> str | None:
        """Send a notification. Return why that failed, if it did."""
        link = links.batch_url if "batch" in delivery.data else links.run_url
        data = {**delivery.data, "url": link(_subject(delivery.data), self.console_url)}
        try:
            async with asyncio.timeout(limits.NOTIFY_SECONDS):
                if self.is_webhook:
                    with bound(_is_posting, True):
                        return await self._post(delivery, data)
                title, body = _as_text(delivery.kind, data)
                is_sent = await self.apprise().async_notify(body, title, body_format="text")
                return None if is_sent else "Apprise could not send it"
        except Exception as error:  # its text may quote the URL
            return type(error).__name__

    async def _post(self, delivery: Delivery, data: dict[str, Any]) -> str | None:
        import httpx2

        at, now = (
            datetime.fromtimestamp(delivery.created_at, UTC).isoformat(),
            str(int(time.time())),
        )
        body = json.dumps({"type": delivery.kind, "timestamp": at, "data": data}).encode()
        headers = {"content-type": "application/json", "webhook-id": delivery.id}
        headers["webhook-timestamp"] = now
        if key := self.signing_key:
            signature = hmac.digest(key, f"{delivery.id}.{now}.".encode() + body, "sha256")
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
        due = await self._store.read_inline(notifications.due_targets, self.targets, self.owner)
        for target in due:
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
            while delivery := await self._store.write(notifications.take, target_id):
                target = self.targets.get(target_id) or _unsealed_target(delivery)
                failure = await target.send(delivery) if target else "its URL cannot be decrypted"
                await self._settle(delivery, failure)
        except StoreError as error:
            logger.warning("Notifications wait for the store. %s", error)
        finally:
            del self._sending[target_id]

    async def _settle(self, delivery: Delivery, failure: str | None) -> None:
        if failure:
            is_old = time.time() - delivery.created_at > limits.NOTIFY_HOURS * 3_600
            then = "It is dropped." if is_old else "It will be sent again."
            said = "A notification of %r was not delivered (%s). %s"
            logger.warning(said, _subject(delivery.data), failure, then)
            if not is_old:
                pause = min(2 ** (delivery.tries - 1), limits.NOTIFY_PAUSE_SECONDS)
                return await self._store.write(notifications.put_off, delivery, pause)
        return await self._store.write(notifications.remove, delivery)


@cache
def _tls_context() -> ssl.SSLContext:
    """Made once, since loading the certificates holds up the event loop, and so all runs."""
    import httpx2

    return httpx2.create_ssl_context()


def _unsealed_target(delivery: Delivery) -> Target | None:
    data = sealed.unseal(sealed.owner_key(), delivery.target, delivery.sealed_target or bytes(32))
    return Target(*unpack(data)) if data else None


def _subject(data: dict[str, Any]) -> str:
    return str(data.get("batch") or data["run"])


def _as_text(kind: str, data: dict[str, Any]) -> tuple[str, str]:
    """A title and a body. All that a model may have written is quoted, and can ping nobody."""
    of, _, kind = kind.partition(".")
    title = f"{of.title()} {_subject(data)} {_HEADLINES.get(kind, f'is {kind}')}"
    cost = format_usd(None if data["usd"] is None else Decimal(str(data["usd"])))
    quoted = [f"│ {line}" for line in data["message"].splitlines()]
    text = "\n".join([f"Task: {data['task']}", *quoted, f"Cost: {cost}"])
    return printable(title).translate(_INERT), f"{printable(text).translate(_INERT)}\n{data['url']}"
