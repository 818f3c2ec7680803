"""The half of a workspace's handle that changes nothing."""

import asyncio
import builtins
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from typing import Any, get_args

from backstay.core import limits
from backstay.core.diffs import unified
from backstay.core.names import check_name, check_number, check_path, utf8
from backstay.core.rejections import InvalidInput, UnknownType
from backstay.store import artifacts, events, notes, proposals, threads, workspaces
from backstay.store.artifacts import Revision
from backstay.store.database import Transaction
from backstay.store.events import Event
from backstay.store.notes import Notes
from backstay.store.proposals import Proposal, Status
from backstay.store.threads import ThreadState
from backstay.store.workspaces import Policy
from backstay.workspace import lookup
from backstay.workspace.scope import Scope
from backstay.workspace.typed import Types


@dataclass(frozen=True)
class Snapshot(Revision):
    """One version with its content. `data` and `text` can be read whatever the schema now says."""

    data: bytes = field(repr=False)
    _types: Types = field(repr=False, compare=False)

    @property
    def text(self) -> str:
        return lookup.text_of(self.data, self.path).text

    @property
    def document(self) -> Any:
        """A new instance of the artifact's type, upgraded if need be."""
        kind = self.type or self._types.name_at(self.path)
        if kind is None:
            raise UnknownType(f"{self.path} is not a typed document.")
        return self._types.load(self._types.named(kind, self.path), self.data, self.path)


def paths_in(paths: Iterable[str]) -> list[str]:
    if isinstance(paths, str):
        raise InvalidInput(f"Paths come in a list, as in [{paths!r}].")
    if len(listed := list(paths)) > limits.FOCUS_PATHS:
        raise InvalidInput(f"Give at most {limits.FOCUS_PATHS:,} paths, not {len(listed):,}.")
    return sorted(set(map(check_path, listed)))


class Reader:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._read, self._space = scope.store.read, scope.space

    async def read(self, path: str, *, version: int | None = None) -> Snapshot:
        """That version, or the latest. An archived artifact is read only by version."""

        def load(tx: Transaction) -> Snapshot:
            if version is None:
                found = lookup.live(tx, self._space, path)
            else:
                found = lookup.revision(tx, self._space, path, version)
            data = artifacts.content(tx, self._space, path, found.version)
            return Snapshot(**vars(found), data=data, _types=self._scope.types)

        return await self._read(load)

    async def head(self, path: str) -> Revision | None:
        """The latest revision, archived or not, or None if the path was never written."""
        return await self._read(artifacts.find, self._space, check_path(path))

    async def list(self, prefix: str = "", *, archived: bool = False) -> builtins.list[Revision]:
        """The latest revision of each path that starts with `prefix`, in order of path."""
        utf8(prefix, "prefix")
        return await self._read(artifacts.heads, self._space, prefix, archived=archived)

    async def history(self, path: str) -> builtins.list[Revision]:
        """Every revision, oldest first."""
        await self._read(lookup.revision, self._space, path)
        return await self._read(artifacts.history, self._space, path)

    async def diff(
        self, path: str, old: int | None = None, new: int | None = None, *, limit: int | None = None
    ) -> str:
        """A unified diff, by default of the latest change. Version 0 is before the first."""

        def compare(tx: Transaction) -> str:
            last = lookup.revision(tx, self._space, path, new).version
            before = lookup.visible(tx, self._space, path, last - 1 if old is None else old)
            after = lookup.visible(tx, self._space, path, last)
            return unified(before, after, path, limit=limit, mask=self._scope.mask)

        return await self._read(compare)

    async def seq(self) -> int:
        """The number of the latest event, or 0."""
        return await self._read(events.last, self._space)

    async def events(self, *, after: int = 0, limit: int | None = None) -> builtins.list[Event]:
        check_number(after, "seq")
        check_number(limit or 0, "limit")
        return await self._read(events.read, self._space, after=after, limit=limit)

    async def subscribe(self, *, after: int = 0) -> AsyncGenerator[Event, None]:
        """Every event after `after`, from any process, in order and for ever."""
        while True:
            found = await self.events(after=after, limit=limits.EVENTS_PER_POLL)
            for event in found:
                after = event.seq
                yield event
            if not found:
                await asyncio.sleep(limits.POLL_SECONDS)

    async def applied(self, key: str) -> bool:
        """Whether a call with this idempotency key has succeeded."""
        return await self._read(workspaces.recall, self._space, key) is not None

    async def policies(self) -> builtins.list[Policy]:
        return await self._read(workspaces.policies, self._space)

    async def proposals(self, status: Status | None = "open") -> builtins.list[Proposal]:
        """The proposals of that status, or with None all, oldest first."""
        if status not in (None, *get_args(Status)):
            raise InvalidInput(f"A status is one of {', '.join(get_args(Status))}, not {status!r}.")
        return await self._read(proposals.having, self._space, status)

    async def proposal(self, id: int) -> Proposal:
        return await self._read(proposals.get, self._space, check_number(id, "proposal's id"))

    async def proposed(self, id: int) -> bytes | None:
        """A proposal's whole content, or None if it is to archive."""
        return await self._read(proposals.content, self._space, check_number(id, "proposal's id"))

    async def thread(self, name: str) -> ThreadState:
        """The thread as it stands. One that was never used is empty."""
        return await self._read(threads.state, self._space, check_name(name, "thread"))

    async def turn_start(self, thread: str, run: str) -> ThreadState | None:
        """The thread as `run` first found it, or None if that run never held it."""
        names = check_name(thread, "thread"), check_name(run, "run id")
        return await self._read(threads.start_of, self._space, *names)

    async def notes(
        self,
        thread: str,
        *,
        after: int,
        until: int | None = None,
        paths: Iterable[str] = (),
        exclude: str | None = None,
    ) -> Notes:
        """The thread's messages and decisions, and changes to `paths`.

        What the actor `exclude` changed or decided in this thread is left out.
        """
        check_number(until or 0, "seq")
        return await self._read(
            notes.gather,
            self._space,
            check_name(thread, "thread"),
            set(paths_in(paths)),
            after=check_number(after, "seq"),
            until=until,
            exclude=exclude,
        )
