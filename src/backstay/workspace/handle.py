"""The handle on a workspace."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, Unpack

from backstay.core.diffs import Mask
from backstay.core.rejections import InvalidInput
from backstay.store import SqlStore
from backstay.store.artifacts import Revision, writer
from backstay.store.proposals import Proposal
from backstay.store.workspaces import Policy
from backstay.workspace import posts, reviews, turns, writing
from backstay.workspace.changes import Archive, Change, Content, Edit, Restore, Revert, Write
from backstay.workspace.reading import Reader, paths_in
from backstay.workspace.scope import Keys, Tags
from backstay.workspace.typed import Artifact


class Workspace(Reader):
    """One tenant's workspace, as one actor. `Store.workspace` makes it.

    Each call that changes it is one transaction, and takes the `Tags` key, run and thread.
    """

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
        """Tells this actor, in this thread, from every other."""
        return writer(self.actor, self._scope.thread)

    @property
    def is_agent(self) -> bool:
        return self._scope.agent

    @property
    def id(self) -> str:
        """Tells this workspace from every other in the store."""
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

    async def commit(self, changes: Iterable[Change], **tags: Unpack[Tags]) -> list[Revision]:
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
        self, thread: str, text: str, *, key: str | None = None, run: str | None = None
    ) -> int:
        """Post a message to a thread, and return its `seq`."""
        return int(await self._call(posts.post, Tags(key=key, run=run), thread, text))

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
        paths = paths_in(add), paths_in(remove)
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
