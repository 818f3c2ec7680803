"""The console agent's turns, as runs for a worker. Their queue is in the store."""

from collections.abc import AsyncIterable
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
from backstay.core.text import well_formed
from backstay.runner.drive import RunSpec
from backstay.runner.scheduler import Driver
from backstay.runner.worker import attempt, masker_of
from backstay.runtime.drain import Drain
from backstay.store import schedule, threads, turn_queue
from backstay.store.database import Transaction
from backstay.store.turn_queue import Address
from backstay.workspace import Store, Workspace
from backstay.workspace.typed import TypesGiven


class TurnDriver(Driver):
    """Schedules a turn for each thread that is owed a reply, and drives it."""

    name = turn_queue.DRIVER

    def __init__(
        self, store: Store, agent: Agent[Any, Any], app: object, types: TypesGiven
    ) -> None:
        self._store, self._app, self._types = store, app, types
        self._agent, self._added = for_threads(agent)
        self._masker = masker_of(self._agent)
        self.agent_name = agent.name or "agent"
        self._said: dict[Address, str] = {}

    def typing(self, ws: Workspace) -> dict[str, str]:
        """By thread, the end of what the turn in progress has said so far."""
        return {
            address.thread: well_formed(text)
            for address, text in self._said.items()
            if (address.tenant, address.workspace) == (ws.tenant, ws.name)
        }

    def mask(self, text: str) -> str:
        return self._masker.mask(text)

    async def start(self, ws: Workspace, thread: str, task: str) -> str:
        """Open a thread with a task, unless it is open, and return the id of its first turn."""
        address = Address(ws.tenant, ws.name, thread)
        seq = await ws.post(thread, task, key=f"task {thread}")

        def begin(tx: Transaction) -> str:
            turn_queue.ask(tx, address, seq)
            turn_queue.schedule_turn(tx, address, self.mask)
            return threads.runs(tx, *address.key, limit=limits.LISTED_ROWS)[-1]

        return await self._store.write(begin)

    async def poll(self) -> None:
        for address in await self._store.read(turn_queue.ready):
            await self._store.write(turn_queue.schedule_turn, address, self.mask)

    async def drive(self, run_id: str, ticket: str, drain: Drain) -> str | None:
        address = Address(*await self._store.read(schedule.start_of, run_id))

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

        async def spec() -> RunSpec:
            ws = self._store.workspace(
                address.workspace, actor="agent", tenant=address.tenant, types=self._types
            )
            return RunSpec(
                agent=self._agent,
                run_id=run_id,
                store=self._store,
                deps=await Session.start(ws, thread=address.thread, app=self._app),
                capabilities=self._added,
                ticket=ticket,
                on_event=listen,
            )

        try:
            return await attempt(spec, self._masker, drain)
        finally:
            self._said.pop(address, None)
