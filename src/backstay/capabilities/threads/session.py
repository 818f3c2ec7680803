"""`Session`, the `deps` of an agent in a shared workspace."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, overload

from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter

from backstay.capabilities.backends.artifacts import ArtifactBackend
from backstay.runtime.journal import effect_key
from backstay.store import threads
from backstay.workspace import Workspace

AppDeps = TypeVar("AppDeps")


@dataclass
class Session(Generic[AppDeps]):
    """The `deps` of an agent that has `ArtifactWorkspace`. It serves any number of turns."""

    backend: ArtifactBackend
    thread: str
    app: AppDeps
    """Your own dependencies."""
    focus: frozenset[str]
    """The paths that the model is shown, and whose changes it is told of."""
    seen: int
    """The `seq` up to which the model has been told what happened."""
    run_id: str | None = None

    @overload
    @classmethod
    async def start(
        cls, workspace: Workspace, *, thread: str, focus: Iterable[str] = (), actor: str = ...
    ) -> "Session[None]": ...
    @overload
    @classmethod
    async def start(
        cls,
        workspace: Workspace,
        *,
        thread: str,
        app: AppDeps,
        focus: Iterable[str] = (),
        actor: str = ...,
    ) -> "Session[AppDeps]": ...
    @classmethod
    async def start(
        cls,
        workspace: Workspace,
        *,
        thread: str,
        app: Any = None,
        focus: Iterable[str] = (),
        actor: str | None = None,
    ) -> "Session[Any]":
        """Open a thread, new or not, and add `focus` to the paths that it follows.

        The agent writes as `actor`. By default that is "agent", unless the handle is an agent's.
        """
        actor = actor or (workspace.actor if workspace.is_agent else "agent")
        handle = workspace.as_actor(actor, agent=True, thread=thread).with_keys(effect_key)
        if focus:
            await workspace.focus(thread, focus)
        place = await workspace.store.read(threads.place, workspace.id, thread)
        return cls(ArtifactBackend(handle), thread, app, *place)

    @property
    def workspace(self) -> Workspace:
        """The handle, as the agent's actor. Under `Durable`, a tool's writes happen once."""
        return self.backend.workspace

    async def refocus(self, add: Iterable[str] = (), *, remove: Iterable[str] = ()) -> None:
        """Change the focus. Notes follow it at once, and the instructions from the next turn."""
        self.focus = await self.workspace.focus(self.thread, add, remove=remove)

    async def messages(self) -> list[ModelMessage]:
        """The thread's history, as it is stored."""
        return messages_in((await self.workspace.thread(self.thread)).history)


def messages_in(history: bytes) -> list[ModelMessage]:
    return ModelMessagesTypeAdapter.validate_json(history) if history else []
