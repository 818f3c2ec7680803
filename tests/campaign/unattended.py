"""A campaign in which nobody resumes anything: a worker is killed, and its successor goes on.

    python -m tests.campaign.unattended --faults 200 --database sqlite

Each run pays, runs a confined command, waits for a signal, sleeps, needs an approval and forks its
process. One run of each round is then forked, and at the end all their commands are undone.
"""

import argparse
import asyncio
import json
import os
import random
import re
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from decimal import Decimal
from itertools import count
from pathlib import Path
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
from backstay.guards import Redact
from backstay.store import run_info
from backstay.testing import Call
from backstay.workspace import folders
from tests.campaign import checks
from tests.campaign.checks import require
from tests.campaign.ground import Ground
from tests.campaign.processes import forks
from tests.support import leaks
from tests.support.provider import Fault, Provider
from tests.worker.support import receiver

TOLD, UNDONE = "each ending is told", "undo restores the folder"
KILLS = ["kill before a commit", "kill after a commit", "kill at a random moment", "SIGTERM"]
PROVIDER_FAULTS = [429, 500, "cut", "drop", "overload"]
RUNS, CAP, ROUND_SECONDS = 3, Decimal(50), 300
FILES = {"a.txt": "a\n", "gone.txt": "gone\n", "log.txt": ""}
SCRIPT = [
    Call("pay"),
    Call("execute", command="mv a.txt b.txt; rm gone.txt; echo x >> log.txt"),
    Call("invoice"),
    Call("sleep", seconds=0.05),
    Call("ship"),
    Call("spawn"),
    "Done.",
]
FORK_AT = 4


class DoomedStore(Store):
    """Kills its process at one of its writes."""

    def __init__(self, location, fault, at):
        super().__init__(location)
        self._fault, self._left = fault, count(at, -1)

    def _commit(self, work, wait="patiently"):
        fault = self._fault if next(self._left) == 0 else None

        def then_commit(tx):
            result = work(tx)
            if fault == KILLS[0]:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        result = super()._commit(then_commit, "patiently" if fault else wait)
        if fault == KILLS[1]:
            os.kill(os.getpid(), signal.SIGKILL)
        return result


def worker_on(store, root, url, hook):
    def effect(ctx, what):
        with open(root / "effects", "a") as file:
            print(f"{ctx.run_id}:{what}", file=file)

    def pay(ctx: RunContext) -> str:
        effect(ctx, "pay")
        return f"Paid with {leaks.SECRET}"

    def invoice(ctx: RunContext) -> str:
        effect(ctx, "invoice")
        raise WaitFor(f"paid-{ctx.run_id}")

    def ship(ctx: RunContext) -> str:
        effect(ctx, "ship")
        return "Shipped."

    def spawn(ctx: RunContext) -> str:
        if not (child := os.fork()):  # it must neither take the run's lease nor end it
            effect(ctx, "spawn")
            os._exit(0)
        return f"It exited with {os.waitpid(child, 0)[1]}."

    agent = create_deep_agent(
        Provider.model(SimpleNamespace(url=url)),
        name="night",
        model_settings={"max_tokens": 400},
        tools=[pay, invoice, ship, spawn],
        capabilities=[Redact([leaks.SECRET]), Approvals("ship"), Waits()],
        cost_tracking=CostTracking(CAP, account="night"),
    )

    def deps(run):
        return DeepAgentDeps(LocalBackend(root / run.id, commands=True))

    return Worker(store, [agent], deps=deps, notify=hook)


def work(location, fault, at, *setting):
    # Faults come far faster than in life, so nobody is suspected, and no wait is long.
    limits.DEATHS = limits.SUSPECT_DEATHS = 10**6
    limits.PARK_SECONDS, limits.FIRST_OUTAGE_SECONDS, limits.NOTIFY_SECONDS = 0, 0.05, 2
    limits.WORKER_POLL_SECONDS, limits.OUTAGE_SECONDS = 0.02, 0.2
    asyncio.run(worker_on(DoomedStore(location, fault, at), *setting).run())
    os._exit(0)


class Night(ExitStack):
    """One round: some runs, from their submission until all have ended and been told of."""

    def __init__(self, ground, chance, counts, limit):
        super().__init__()
        self.chance, self.counts, self.limit = chance, counts, limit
        self.store = Store(location := ground.empty_store())
        self.callback(self.store.close)
        self.root = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.provider, self.hook = map(self.enter_context, (Provider(SCRIPT), receiver()))
        self.setting = location, self.root, self.provider.url, self.hook.url
        self.ids = [f"r{number}" for number in range(RUNS)]
        self.recorded, self.seen = set(), 0

    async def play(self):
        client = worker_on(self.store, *self.setting[1:])
        for run_id in self.ids:
            (self.root / run_id).mkdir()
            for name, text in FILES.items():
                (self.root / run_id / name).write_text(text)
            await client.submit("night", f"Job {run_id}. Use {leaks.SECRET}", run_id=run_id)
        deadline = time.monotonic() + ROUND_SECONDS
        while not await self._shift(deadline):
            pass
        self._check_end()

    async def _shift(self, deadline):
        """One worker's life. Returns whether all is done."""
        chance, (location, *rest) = self.chance, self.setting
        fault = chance.choice(KILLS) if self.counts.total() < self.limit else None
        process = forks.Process(target=work, args=(location, fault, chance.randint(1, 25), *rest))
        process.start()
        strike_at, is_done = time.monotonic() + chance.uniform(0.3, 1.2), False
        if fault and not self.provider.faults and chance.random() < 0.3:
            self.provider.faults.append(Fault(chance.choice(PROVIDER_FAULTS), {"retry-after": "0"}))
            self.counts["a provider's error, or a broken response"] += 1
        if fault and not self.hook.statuses and chance.random() < 0.1:
            self.hook.statuses.append(500)
            self.counts["a receiver's error"] += 1
        try:
            while process.is_alive() and not (is_done := await self._attend()):
                require(time.monotonic() < deadline, checks.ENDING, await self.store.runs())
                if fault in KILLS[2:] and time.monotonic() > strike_at:
                    process.terminate() if fault == "SIGTERM" else process.kill()
                    process.join()
                await asyncio.sleep(0.05)
        finally:
            process.kill()
            process.join()
        if not is_done:
            require(fault and process.exitcode in (0, -9, -15), checks.ENDING, "the worker failed")
            self.counts[fault] += 1
        # Waiting for the dead process's leases would take most of the campaign's time.
        self.store.write_sync(lambda tx: tx.execute("UPDATE backstay_leases SET expires_at = 0"))
        self._check()
        return is_done

    async def _attend(self):
        """Do what people and other systems do, which is never to resume. True once all is told."""
        store = self.store
        for request in await store.pending():
            await store.approve(request.id, by="alice")
        if self.chance.random() < 0.3:  # early or late, and again and again
            run_id = self.chance.choice(self.ids[:RUNS])
            await store.signal(f"paid-{run_id}", f"payment of {run_id}", id=run_id)
        runs = await store.runs()
        for run in runs:
            require(run.status not in ("failed", "stopped"), checks.ENDING, run.error)
        if "fork" not in self.ids and any((run.id, run.status) == ("r0", "done") for run in runs):
            await store.fork("r0", at=FORK_AT, id="fork", folder=self.root / "fork")
            await store.resume("fork")
            self.ids.append("fork")
        told = {it["data"]["run"] for it in self.hook.got if it["type"] == "run.done"}
        return told == {*self.ids, "fork"}

    def _check(self):
        effects = self._effects()
        require(max(effects.values(), default=0) <= 1, checks.TWICE, effects)
        require(not self.provider.refusals, checks.ENDING, self.provider.refusals)
        for exchange in self.provider.exchanges[self.seen :]:
            job = re.search(r"Job (r\d+)\.", json.dumps(exchange.body))[1]
            is_forks = job == "r0" and "fork" in self.ids and (exchange.turn or 0) >= FORK_AT
            asked = "fork" if is_forks else job, exchange.turn
            require(asked not in self.recorded, checks.REPAID, asked)
        self.seen = len(self.provider.exchanges)
        responses = "SELECT run, step - 1 FROM backstay_journal WHERE key = 'model:0'"
        recorded = set(self.store.read_sync(lambda tx: tx.rows(responses)))
        require(self.recorded <= recorded, checks.LOST, self.recorded - recorded)
        self.recorded = recorded
        charged = sum(run.usd or 0 for run in self.store.read_sync(_runs))
        bill = self.provider.bill
        require(bill - self.provider.lost_output <= charged, checks.LEDGER, (bill, charged))
        require(max(bill, charged) <= CAP, checks.CAP, (bill, charged))
        sent = json.dumps([[it.body for it in self.provider.exchanges], self.hook.got])
        require(not leaks.holds(leaks.raw(self.store) + sent), checks.SECRET, "")

    def _check_end(self):
        effects = self._effects()
        require(not {"fork:pay", "fork:invoice"} & effects.keys(), checks.TWICE, effects)
        ids = Counter(
            json.loads(body)["data"]["run"]
            for body in {head["webhook-id"]: body for head, body in self.hook.tries}.values()
            if json.loads(body)["type"] == "run.done"
        )
        require(set(ids.values()) == {1}, TOLD, ids)
        for run_id in self.ids:
            folder = self.root / run_id
            require((folder / "log.txt").read_text() in ("", "x\n"), checks.TWICE, "a command")
            folders.undo(self.store, run_id)
            found = {path.name: path.read_text() for path in folder.iterdir()}
            require(found == FILES, UNDONE, (run_id, found))

    def _effects(self):
        log = self.root / "effects"
        return Counter(log.read_text().split() if log.exists() else ())


def _runs(tx):
    return run_info.search(tx, status=None, agent=None, tenant=None, before=None, limit=100)


def campaign(database, faults, seed):
    """The faults by kind, and the number of rounds."""
    counts, chance, rounds = Counter(), random.Random(seed), 0
    with Ground(database) as ground:
        while counts.total() < faults:
            with Night(ground, chance, counts, faults) as night:
                asyncio.run(night.play())
            rounds += 1
    return counts, rounds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.campaign.unattended")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--database", choices=["sqlite", "postgres"], default="sqlite")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the disk is unmounted
    counts, rounds = campaign(given.database, given.faults, given.seed)
    for name, number in sorted(counts.items()):
        print(f"{number:6}  {name}")
    print(f"{counts.total():6}  faults in {rounds * (RUNS + 1)} runs. Every check held.")
