"""The job of the unattended campaign: its agent, its worker, and the provider that scripts it."""

import asyncio
import json
import logging
import os
import re
import signal
import threading
import time
from decimal import Decimal
from itertools import count
from types import SimpleNamespace

from pydantic_ai import RunContext

from backstay import (
    Approvals,
    CostTracking,
    DeepAgentDeps,
    LocalBackend,
    Store,
    WaitFor,
    Waits,
    Worker,
    create_deep_agent,
)
from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.guards import Redact
from tests.campaign.breakages import AFTER, BEFORE, NIGHT_BREAKAGES
from tests.support.leaks import SECRET
from tests.support.provider import Provider
from tests.support.wire import Reply

ANY_MOMENT, SIGTERM = "kill at a random moment", "SIGTERM"
KILLS = [BEFORE, AFTER, ANY_MOMENT, SIGTERM]
CAP = Decimal(50)
FILES = {"a.txt": "a\n", "gone.txt": "gone\n", "log.txt": ""}
CHANGED = {"b.txt": "a\n", "log.txt": "x\n"}
SCRIPT = {
    "pay": {},
    "execute": {"command": "mv a.txt b.txt; rm gone.txt; echo x >> log.txt"},
    "invoice": {},
    "sleep": {"seconds": 0.05},
    "ship": {},
    "spawn": {},
}
MISTAKES = {
    "an answer that is cut off": lambda text: Reply(text + " And so on." * 200),
    "a refusal": lambda text: Reply(text, stop="refusal"),
    "an unknown tool": lambda text: Reply(text, [(_id("wrong", text), "refund", {})]),
    "wrong arguments": lambda text: Reply(text, [(_id("wrong", text), "sleep", {"seconds": []})]),
}


def _id(name, text):
    return f"toolu_{name}_{text.split()[1].rstrip('.')}"


class NightProvider(Provider):
    """Numbers its replies, and goes on with the script from the results that it is sent."""

    def __init__(self):
        super().__init__()
        self.turns, self.finished, self.paid_again = [], set(), []
        """As the `Storyteller` has them. A mistake is no turn."""
        self.results = {}
        """By run, what its last request had as the result of each tool."""
        self.mistakes, self._mistaken = [], set()
        self.forked = None
        """The run that has ended and been forked. Requests with its prompt are the fork's."""

    def _reply(self, protocol, body, exchange):
        job = re.search(r"Job (\w+)\.", json.dumps(body["messages"]))[1]
        job = "fork" if job == self.forked else job
        blocks = [block for _, content in protocol.turns(body) for block in content]
        results = {
            name: json.dumps(block["content"])
            for block in blocks
            if block["type"] == "tool_result"
            and (name := block["tool_use_id"].split("_")[1]) in SCRIPT
        }
        self.results[job] = results
        turn, text = (job, len(results)), f"Reply {len(self.turns)}."
        if turn in self.finished:
            self.paid_again.append(turn)
        # The first run makes no mistakes, so that its steps are the script's when it is forked.
        if self.mistakes and job != "r0" and turn not in self._mistaken:
            self._mistaken.add(turn)
            self.turns.append(None)
            return self.mistakes.pop()(text)
        self.turns.append(turn)
        next_calls = list(SCRIPT.items())[len(results) :][:1]
        return Reply(text, [(_id(name, text), name, args) for name, args in next_calls])


class DoomedStore(Store):
    """Ends its process at one of its writes, or a moment after it."""

    def __init__(self, location, fault, at, delay):
        super().__init__(location)
        self._fault, self._left, self._delay = fault, count(at, -1), delay

    def _commit(self, work, wait="patiently"):
        fault = self._fault if next(self._left) == 0 else None
        if fault in (ANY_MOMENT, SIGTERM):
            number = signal.SIGTERM if fault == SIGTERM else signal.SIGKILL
            threading.Timer(self._delay, os.kill, (os.getpid(), number)).start()

        def then_commit(tx):
            result = work(tx)
            if fault == BEFORE:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        result = super()._commit(then_commit, "patiently" if fault else wait)
        if fault == AFTER:
            os.kill(os.getpid(), signal.SIGKILL)
        return result


def worker_on(store, root, url, hook):
    def effect(ctx, what):
        with open(root / "effects", "a") as file:
            print(f"{ctx.run_id}:{what}", file=file)

    def pay(ctx: RunContext) -> str:
        effect(ctx, "pay")
        return f"Paid with {SECRET}"

    def invoice(ctx: RunContext) -> str:
        effect(ctx, "invoice")
        raise WaitFor(f"paid-{ctx.run_id}")

    def ship(ctx: RunContext) -> str:
        effect(ctx, "ship")
        return "Shipped."

    def spawn(ctx: RunContext) -> str:
        if not (child := os.fork()):  # it uses the store, and must neither take nor end the lease
            try:
                signal.alarm(30)
                asyncio.run(store.run(ctx.run_id))
                effect(ctx, "spawn")
            finally:
                os._exit(0)
        return f"It exited with {os.waitpid(child, 0)[1]}."

    agent = create_deep_agent(
        Provider.model(SimpleNamespace(url=url)),
        name="night",
        model_settings={"max_tokens": 400},
        tools=[pay, invoice, ship, spawn],
        capabilities=[Redact([SECRET]), Approvals("ship"), Waits()],
        cost_tracking=CostTracking(CAP, account="night"),
    )

    def deps(run):
        return DeepAgentDeps(LocalBackend(root / run.id, commands=True))

    return Worker(store, [agent], deps=deps, notify=hook)


def work(doom, breakage, location, root, *urls):
    """A worker's process."""
    logging.basicConfig(filename=root / "log")
    # Faults come far faster than in life, so nobody is suspected, and no wait is long.
    limits.DEATHS = limits.SUSPECT_DEATHS = 10**6
    limits.PARK_SECONDS, limits.FIRST_OUTAGE_SECONDS, limits.NOTIFY_SECONDS = 0, 0.05, 2
    limits.WORKER_POLL_SECONDS, limits.OUTAGE_SECONDS = 0.02, 0.2
    if breakage:
        NIGHT_BREAKAGES[breakage].apply()
    worker, has_started = worker_on(DoomedStore(location, *doom), root, *urls), False

    async def for_ever():
        nonlocal has_started
        has_started = True
        await asyncio.Future()

    # A worker refuses to start while its store is down, and a supervisor would start it again.
    while True:
        try:
            asyncio.run(worker.run(for_ever))
            break
        except StoreError:
            if has_started:
                raise
            time.sleep(0.1)
    os._exit(0)
