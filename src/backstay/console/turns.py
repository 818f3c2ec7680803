"""Running the console agent's turns. Their queue is in the store, so a restart loses none."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import (
    AgentStreamEvent,
    ModelResponseRejectedEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)

from backstay.capabilities.threads import Session
from backstay.capabilities.threads.adopting import for_threads
from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.core.text import well_formed
from backstay.guards import Redact
from backstay.runner import RunSpec, drive
from backstay.runtime.model_errors import describe
from backstay.runtime.run import capabilities_of_type
from backstay.store import turn_queue
from backstay.store.turn_queue import Address
from backstay.workspace import Store, Workspace
from backstay.workspace.typed import TypesGiven

logger = logging.getLogger("backstay")


class TurnWorker:
    """Polls the queue, and runs a turn for each thread that is owed a reply."""

    def __init__(
        self, store: Store, agent: Agent[Any, Any], app: object, types: TypesGiven
    ) -> None:
        self._store, self._app, self._types = store, app, types
        self._agent, self._added = for_threads(agent)
        self._driving: dict[Address, asyncio.Task[None]] = {}
        self._said: dict[Address, str] = {}

    def typing(self, ws: Workspace) -> dict[str, str]:
        """By thread, the end of what the turn in progress has said so far."""
        return {
            address.thread: well_formed(text)
            for address, text in self._said.items()
            if (address.tenant, address.workspace) == (ws.tenant, ws.name)
        }

    def mask(self, text: str) -> str:
        for redact in capabilities_of_type(self._agent.root_capability, Redact):
            text = redact.mask(text)
        return text

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        watching = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            tasks = [watching, *self._driving.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _watch(self) -> None:
        while True:
            try:
                await self._start_queued()
            except Exception:
                logger.exception("Turns could not be started. This is tried again.")
                await asyncio.sleep(limits.RECONNECT_SECONDS)
            await asyncio.sleep(limits.STREAM_POLL_SECONDS * 2)

    async def _start_queued(self) -> None:
        for address in await self._store.read(turn_queue.ready):
            if address not in self._driving and len(self._driving) < limits.CHAT_TURNS:
                if run_id := await self._store.write(turn_queue.next_run, address, self.mask):
                    self._driving[address] = asyncio.create_task(self._drive(address, run_id))

    async def _drive(self, address: Address, run_id: str) -> None:
        async def listen(_: RunContext[Any], stream: AsyncIterable[AgentStreamEvent]) -> None:
            before = self._said.get(address, "")
            async for event in stream:
                said = self._said.get(address, "")
                if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    said += "\n\n" * bool(said) + event.part.content
                elif isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    said += event.delta.content_delta
                elif isinstance(event, ModelResponseRejectedEvent):
                    said = before
                self._said[address] = said[-limits.TYPING_CHARS :]

        try:
            ws = self._store.workspace(
                address.workspace, actor="agent", tenant=address.tenant, types=self._types
            )
            deps = await Session.start(ws, thread=address.thread, app=self._app)
            outcome = await drive(
                RunSpec(
                    agent=self._agent,
                    run_id=run_id,
                    store=self._store,
                    deps=deps,
                    capabilities=self._added,
                    on_event=listen,
                )
            )
            # After these two, a person or another server has the next move.
            if outcome.error and outcome.ending.cause not in ("paused", "taken"):
                raise outcome.error
        except Exception as error:
            logger.warning("Run %r ended early. Its page says why.", run_id)
            with suppress(StoreError):
                await self._store.write(turn_queue.give_up, run_id, self.mask(describe(error)))
        finally:
            self._said.pop(address, None)
            del self._driving[address]
