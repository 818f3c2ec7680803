"""Who acts on which workspace, and how each of their calls becomes one transaction."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypedDict

from backstay.core.diffs import Mask
from backstay.core.names import check_name
from backstay.core.rejections import InvalidInput, NotAllowed
from backstay.store import SqlStore, events, workspaces
from backstay.store.database import Transaction
from backstay.workspace.slow_work import SlowWork
from backstay.workspace.typed import Types

Keys = Callable[[str], AbstractContextManager[str | None]]
"""Gives an idempotency key to a call that has none, from a description of the call."""


class Tags(TypedDict, total=False):
    """What every call that changes a workspace may carry."""

    key: str | None
    """A second call with this key does nothing, and returns what the first did."""
    run: str | None
    thread: str | None


@dataclass(frozen=True)
class Scope:
    """A handle's workspace, actor and defaults."""

    store: SqlStore
    tenant: str
    name: str
    types: Types
    actor: str
    agent: bool = False
    run: str | None = None
    thread: str | None = None
    keys: Keys = lambda about: nullcontext()
    mask: Mask = str
    slow: SlowWork = field(default_factory=SlowWork, compare=False)

    def __post_init__(self) -> None:
        check_name(self.tenant, "tenant")
        check_name(self.name, "workspace's name")
        check_name(self.actor, "actor")
        for kind, name in (("run id", self.run), ("thread", self.thread)):
            if name is not None:
                check_name(name, kind)

    @cached_property
    def space(self) -> str:
        return workspaces.identify(self.tenant, self.name)

    def tagged(self, run: str | None, thread: str | None) -> "Scope":
        if run is None and thread is None:
            return self
        run, thread = self.run if run is None else run, self.thread if thread is None else thread
        return replace(self, run=run, thread=thread)

    def log(self, tx: Transaction, kind: str, data: Mapping[str, object]) -> int:
        stamp = {"actor": self.actor, "run": self.run, "thread": self.thread}
        return events.append(tx, self.space, kind, {**stamp, **data})

    def require_person(self, to: str) -> None:
        if self.agent:
            raise NotAllowed(f"Only a person can {to}.")

    async def once(
        self, call: str, work: Callable[[Transaction, "Scope"], Any], tags: Tags, about: object = ""
    ) -> Any:
        """Run `work`, whose result is JSON, under the workspace's lock; or recall its result."""
        if unknown := tags.keys() - Tags.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        scope = replace(self.tagged(tags.get("run"), tags.get("thread")), slow=SlowWork())
        key = tags.get("key")
        if key is not None and not (isinstance(key, str) and key):
            raise InvalidInput(f"A key is a string that is not empty, not {key!r}.")

        def transact(tx: Transaction) -> Any:
            workspaces.lock(tx, self.tenant, self.name)
            if key and (known := workspaces.recall(tx, self.space, key)):
                if known["call"] != call:
                    raise InvalidInput(f"The key {key!r} was used for another kind of call.")
                return known["result"]
            result = work(tx, scope)
            if key:
                workspaces.remember(tx, self.space, key, {"call": call, "result": result})
            return result

        with nullcontext(key) if key else self.keys(f"{self.space} {call} {about}") as key:
            return await scope.slow.write(self.store, lambda: self.store.write(transact))
