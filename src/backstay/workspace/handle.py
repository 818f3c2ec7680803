"""`Workspace`, the handle through which one actor reads and changes a workspace."""

import asyncio
import builtins
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Unpack, get_args

from backstay.core import limits
from backstay.core.diffs import Mask, unified
from backstay.core.names import check_name, check_number, check_path, utf8
from backstay.core.rejections import InvalidInput, UnknownType
from backstay.store import SqlStore, artifacts, events, notes, proposals, threads, workspaces
from backstay.store.artifacts import Revision, writer
from backstay.store.database import Transaction
from backstay.store.events import Event
from backstay.store.notes import Notes
from backstay.store.proposals import Proposal, Status
from backstay.store.threads import ThreadState
from backstay.store.workspaces import Policy
from backstay.workspace import lookup, posts, reviews, turns, writing
from backstay.workspace.changes import Archive, Change, Content, Edit, Restore, Revert, Write
from backstay.workspace.scope import Keys, Scope, Tags
from backstay.workspace.typed import Artifact, Types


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


def _checked_paths(paths: Iterable[str]) -> list[str]:
    if isinstance(paths, str):
        raise InvalidInput(f"Paths come in a list, as in [{paths!r}].")
    if len(listed := list(paths)) > limits.FOCUS_PATHS:
        raise InvalidInput(f"Give at most {limits.FOCUS_PATHS:,} paths, not {len(listed):,}.")
    return sorted(set(map(check_path, listed)))


class Workspace:
    """One tenant's workspace, as one actor. `Store.workspace` makes it.

    Each call that changes it is one transaction, and takes the `Tags` key, run and thread.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._read, self._space = scope.store.read, scope.space

    def __repr__(self) -> str:
        return f"Workspace({self.name!r}, actor={self.actor!r}, tenant={self.tenant!r})"

    @property
    def store(self) -> SqlStore:
        return self._scope.store

    @property
    def tenant(self) -> str:
        return self._scope.tenant

    @property
    def name(self) -> str:
        return self._scope.name

    @property
    def actor(self) -> str:
        return self._scope.actor

    @property
    def writer(self) -> str:
        """An id for this actor in this thread."""
        return writer(self.actor, self._scope.thread)

    @property
    def is_agent(self) -> bool:
        return self._scope.agent

    @property
    def id(self) -> str:
        """The workspace's id, which is unique in the store."""
        return self._scope.space

    def as_actor(
        self, name: str, *, agent: bool = False, run: str | None = None, thread: str | None = None
    ) -> "Workspace":
        """The same workspace as another actor, whose calls carry `run` and `thread`.

        Policies bind an `agent`, and every handle made from an agent's is an agent's too.
        """
        scope = self._scope.tagged(run, thread)
        return Workspace(replace(scope, actor=name, agent=agent or scope.agent))

    def with_keys(self, keys: Keys) -> "Workspace":
        """The same handle, whose calls take their idempotency keys from `keys` by default."""
        return Workspace(replace(self._scope, keys=keys))

    def with_mask(self, mask: Mask) -> "Workspace":
        """The same handle, whose diffs are of texts that went through `mask`."""
        return Workspace(replace(self._scope, mask=mask))

    # Reading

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
        """The events after that `seq`, oldest first.

        Each one's `data` has `actor`, the `run` and `thread` that the call was given, and by kind:

        - `artifact.created`, `.changed`, `.reverted`, `.archived`, `.restored`: `path`, `version`,
          `base`, `size`, `type`, `merged`, `proposal`
        - `proposal.opened`: `proposal`, `author`, `path`, `base`, `rationale`
        - `proposal.accepted`, `.rejected`, `.withdrawn`: `proposal`, `author`, `path`, `base`,
          `reason`, `amended`, `version`
        - `policy.changed`: `scope`, `target`, `propose_only`
        - `thread.message`: `text`
        - `thread.focus`: `added`, `removed`
        - `run.started`, `.ended`: nothing more
        - `run.paused`, `.failed`: `step`, and the type of the `error`
        - `tool.called`, `.returned`: `step`, `tool`, `call`, and on return `ok`
        """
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
            set(_checked_paths(paths)),
            after=check_number(after, "seq"),
            until=until,
            exclude=exclude,
        )

    # Writing

    async def commit(
        self, changes: Iterable[Change], **tags: Unpack[Tags]
    ) -> builtins.list[Revision]:
        """Make all of the changes, in order, or none."""
        listed = list(changes)
        made = await self._scope.once(
            "commit",
            lambda tx, scope: list(map(vars, writing.commit(tx, scope, listed))),
            tags,
            about=[getattr(change, "path", None) for change in listed],
        )
        return [Revision(**fields) for fields in made]

    async def write(
        self, path: str, content: Content, *, base: int | None = None, **tags: Unpack[Tags]
    ) -> Revision:
        """Create an artifact, or change version `base`, merging with what has changed since."""
        return await self._one(Write(path, content, base=base), tags)

    async def edit(
        self,
        path: str,
        old: str,
        new: str,
        *,
        replace_all: bool = False,
        base: int | None = None,
        **tags: Unpack[Tags],
    ) -> Revision:
        return await self._one(Edit(path, old, new, replace_all=replace_all, base=base), tags)

    async def revert(
        self, path: str, *, to: int, base: int | None = None, **tags: Unpack[Tags]
    ) -> Revision:
        return await self._one(Revert(path, to=to, base=base), tags)

    async def archive(
        self, path: str, *, base: int | None = None, **tags: Unpack[Tags]
    ) -> Revision:
        return await self._one(Archive(path, base=base), tags)

    async def restore(self, path: str, **tags: Unpack[Tags]) -> Revision:
        return await self._one(Restore(path), tags)

    async def propose(self, change: Change, *, rationale: str, **tags: Unpack[Tags]) -> Proposal:
        return await self._review(reviews.propose, tags, change, rationale)

    async def accept(
        self,
        id: int,
        content: Content | None = None,
        *,
        base: int | None = None,
        **tags: Unpack[Tags],
    ) -> Proposal:
        """Merge a proposal from its own base; or `content` in its place, from that or `base`."""
        return await self._review(reviews.accept, tags, id, content, base)

    async def reject(self, id: int, *, reason: str, **tags: Unpack[Tags]) -> Proposal:
        return await self._review(reviews.reject, tags, id, reason)

    async def withdraw(self, id: int, **tags: Unpack[Tags]) -> Proposal:
        return await self._review(reviews.withdraw, tags, id)

    async def propose_only(
        self,
        *,
        path: str | None = None,
        type: type[Artifact] | str | None = None,
        in_thread: str | None = None,
        on: bool = True,
        **tags: Unpack[Tags],
    ) -> None:
        """Let agents only propose: for a path pattern, for a type or in a thread."""
        kind = type if type is None or isinstance(type, str) else type.artifact_type
        given: dict[Any, str | None] = {"path": path, "type": kind, "thread": in_thread}
        named = [Policy(scope, target) for scope, target in given.items() if target is not None]
        if len(named) != 1:
            raise InvalidInput("Give exactly one of path, type and in_thread.")
        await self._call(posts.set_policy, tags, named[0], on)

    async def log(
        self, kind: str, data: Mapping[str, object] | None = None, **tags: Unpack[Tags]
    ) -> int:
        """Append an event of your own, and return its `seq`."""
        return int(await self._call(posts.log, tags, kind, data or {}))

    async def post(
        self,
        thread: str,
        text: str,
        *,
        viewing: str | None = None,
        key: str | None = None,
        run: str | None = None,
    ) -> int:
        """Post a message to a thread, and return its `seq`. The sender has `viewing` open."""
        return int(await self._call(posts.post, Tags(key=key, run=run), thread, text, viewing))

    async def focus(
        self,
        thread: str,
        add: Iterable[str] = (),
        *,
        remove: Iterable[str] = (),
        key: str | None = None,
        run: str | None = None,
    ) -> frozenset[str]:
        """Change the set of paths that a thread follows, and return it."""
        paths = _checked_paths(add), _checked_paths(remove)
        return frozenset(await self._call(posts.focus, Tags(key=key, run=run), thread, *paths))

    def turn(self, thread: str, *, run: str) -> AbstractAsyncContextManager[turns.Turn]:
        """Hold a thread for `run`. Waits out a dead holder; a live one raises `ThreadBusy`."""
        return turns.hold(self._scope, thread, run)

    async def _one(self, change: Change, tags: Tags) -> Revision:
        return (await self.commit([change], **tags))[0]

    async def _call(self, work: Callable[..., Any], tags: Tags, *arguments: object) -> Any:
        return await self._scope.once(work.__name__, lambda *on: work(*on, *arguments), tags)

    async def _review(
        self, work: Callable[..., Proposal], tags: Tags, *arguments: object
    ) -> Proposal:
        made = await self._scope.once(work.__name__, lambda *on: vars(work(*on, *arguments)), tags)
        return Proposal(**made)
