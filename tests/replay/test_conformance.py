"""pydantic-ai's own suite for durable engines."""

from secrets import token_hex

import pytest

from backstay import Durable, Store
from backstay.store import journal

conformance = pytest.importorskip("pydantic_ai.durable_exec.conformance")


class Engine:
    name = "Backstay"

    def __init__(self):
        self._store, self._started = Store(), {}

    def durability(self):
        return Durable(self._store)

    async def run(self, agent, prompt):
        self._started[run_id := token_hex(4)] = agent, prompt
        return await self._attempt(run_id)

    async def recover(self, run, *, after=None):
        return await self._attempt(run.id)

    async def _attempt(self, run_id):
        agent, prompt = self._started[run_id]
        try:
            output = (await agent.run(prompt, run_id=run_id)).output
        except Exception as error:
            output = error
        entries = await self._store.read(journal.load, run_id)
        return conformance.EngineRun(run_id, output, [entry.key for entry in entries])


class TestDurable(conformance.DurableEngineSuite):
    @pytest.fixture
    def engine(self):
        return Engine()

    @pytest.fixture
    def can_fork_mid_run(self):
        return False
