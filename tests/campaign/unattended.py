"""The part of the campaign in which nobody resumes anything: workers die, and others go on.

Each run pays, runs a confined command, waits for a signal, sleeps, needs an approval and forks its
process. One run of each night is then forked, and at the end all their commands are undone.
"""

import asyncio
import json
import random
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from backstay import Store
from backstay.core.rejections import NotFound
from backstay.store import ledger
from backstay.workspace import folders
from tests.campaign import checks
from tests.campaign.checks import require
from tests.campaign.faults import RESTART
from tests.campaign.night_story import (
    CAP,
    CHANGED,
    FILES,
    KILLS,
    MISTAKES,
    SCRIPT,
    NightProvider,
    work,
    worker_on,
)
from tests.campaign.plans import Plan
from tests.campaign.processes import forks
from tests.campaign.story import SERIAL
from tests.support import leaks
from tests.support.provider import Fault
from tests.worker.support import receiver

ERRORS = {
    "429": 429,
    "500": 500,
    "529": "overload",
    "broken response": "cut",
    "dropped connection": "drop",
}
RUNS, NIGHT_SECONDS, NOTICE_SECONDS = 3, 300, 10
_UNKNOWN = "its outcome is unknown"


class Nights(Plan):
    def run(self, ground, seed, breakage=None):
        while not self.is_spent:
            self.rounds += 1
            with Night(ground, random.Random(f"{seed} {self.rounds}"), self, breakage) as night:
                asyncio.run(night.play())
            yield


class Night(ExitStack):
    """Some runs, from their submission until all have ended and been told of."""

    def __init__(self, ground, chance, plan, breakage):
        super().__init__()
        self.ground, self.chance, self.plan, self.breakage = ground, chance, plan, breakage
        self.store = Store(location := ground.empty_store())
        self.callback(self.store.close)
        self.root = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.provider, self.hook = map(self.enter_context, (NightProvider(), receiver()))
        self.setting = location, self.root, self.provider.url, self.hook.url
        self.ids = [f"r{number}" for number in range(RUNS)]
        self.recorded, self.shared, self.quiet_since = set(), [], None
        self.deadline = time.monotonic() + NIGHT_SECONDS

    async def play(self):
        client = worker_on(self.store, *self.setting[1:])
        for run_id in self.ids:
            (self.root / run_id).mkdir()
            for name, text in FILES.items():
                (self.root / run_id / name).write_text(text)
            await client.submit("night", f"Job {run_id}. Use {leaks.SECRET}", run_id=run_id)
        try:
            while not await self._shift():
                pass
            self._check_end()
        except AssertionError as error:
            error.add_note("The workers' log ends:\n" + self._read("log")[-3_000:])
            raise
        # What was dealt but never met is no fault.
        self.plan.counts.subtract(
            [
                name
                for name, kind in ERRORS.items()
                for it in self.provider.faults
                if it.kind == kind
            ]
            + [name for name, it in MISTAKES.items() if it in self.provider.mistakes]
            + ["a receiver's error"] * len(self.hook.statuses)
        )

    async def _shift(self):
        """The lives of one worker, or of two side by side. Returns whether all is done."""
        workers = [self._start() for _ in range(1 + (self.chance.random() < 0.15))]
        self._deal()
        is_done, self.quiet_since = False, None
        try:
            while any(process.is_alive() for process, _ in workers) and not is_done:
                is_done = await self._attend()
                await asyncio.sleep(0.05)
            for process, fault in workers:
                if not process.is_alive():
                    require(fault and process.exitcode in (0, -9, -15), checks.ENDING, "it failed")
                    self.plan.counts[fault] += 1
        finally:
            for process, _ in workers:
                process.kill()
                process.join()
        # Waiting for the dead processes' leases would take most of the campaign's time.
        self.store.write_sync(lambda tx: tx.execute("UPDATE backstay_leases SET expires_at = 0"))
        self._check()
        return is_done

    def _start(self):
        fault = None if self.plan.is_spent else self.chance.choice(KILLS)
        doom = fault, self.chance.randint(1, 25), self.chance.uniform(0, 0.06)
        (process := forks.Process(target=work, args=(doom, self.breakage, *self.setting))).start()
        return process, fault

    def _deal(self):
        """Faults of the provider, the model, the receiver and the database."""
        chance, provider, dealt = self.chance, self.provider, []
        if self.plan.is_spent:
            return
        if not provider.faults and chance.random() < 0.3:
            dealt.append(chance.choice(list(ERRORS)))
            provider.faults.append(Fault(ERRORS[dealt[-1]], {"retry-after": "0"}))
        if not provider.mistakes and chance.random() < 0.25:
            dealt.append(chance.choice(list(MISTAKES)))
            provider.mistakes.append(MISTAKES[dealt[-1]])
        if not self.hook.statuses and chance.random() < 0.1:
            dealt.append("a receiver's error")
            self.hook.statuses.append(500)
        if self.ground.server and chance.random() < 0.03:
            dealt.append(RESTART.name)
            time.sleep(chance.uniform(0.2, 0.5))
            self.ground.restart()
        self.plan.counts.update(dealt)

    async def _attend(self):
        """Do what people and other systems do, which is never to resume. True once all is told."""
        store = self.store
        for request in await store.pending():
            await store.approve(request.id, by="alice")
        if self.chance.random() < 0.3:  # early or late, and again and again
            run_id = self.chance.choice(self.ids)
            await store.signal(f"paid-{run_id}", f"payment of {run_id}", id=run_id)
        runs = await store.runs()
        require(time.monotonic() < self.deadline, checks.ENDING, runs)
        for run in runs:
            require(run.status not in ("failed", "stopped"), checks.ENDING, run.error)
        done = {run.id for run in runs if run.status == "done"}
        if "r0" in done and "fork" not in self.ids:
            await self._fork()
        told = {it["data"]["run"] for it in self.hook.got if it["type"] == "run.done"}
        if done == set(self.ids):
            self.quiet_since = self.quiet_since or time.monotonic()
            require(time.monotonic() < self.quiet_since + NOTICE_SECONDS, checks.TOLD, done - told)
        return told == set(self.ids)

    async def _fork(self):
        self.shared = list(SCRIPT)[: self.chance.randint(1, len(SCRIPT))]
        self.provider.finished.update(("fork", turn) for turn in range(len(self.shared)))
        self.provider.forked = "r0"
        await self.store.fork("r0", at=len(self.shared), id="fork", folder=self.root / "fork")
        expected = self._files("r0") if "execute" in self.shared else FILES
        require(self._files("fork") == expected, checks.FOLDER, self._files("fork"))
        await self.store.resume("fork")  # which starts it
        self.ids.append("fork")

    def _check(self):
        provider = self.provider
        require(max(self._effects().values(), default=0) <= 1, checks.TWICE, self._effects())
        require(not provider.refusals, checks.ENDING, provider.refusals)
        require(not provider.paid_again, checks.REPAID, provider.paid_again)
        bill = provider.bill - provider.lost_output
        recorded = set(map(int, SERIAL.findall(self.store.read_sync(checks.journal_text))))
        require(self.recorded <= recorded, checks.LOST, self.recorded - recorded)
        turns = Counter(filter(None, (provider.turns[serial] for serial in recorded)))
        require(max(turns.values(), default=0) <= 1, checks.REPAID, turns)
        self.recorded = recorded
        provider.finished.update(turns)
        charged = sum(self.store.read_sync(ledger.run_usd, run_id) or 0 for run_id in self.ids)
        require(bill <= charged, checks.LEDGER, (bill, charged))
        require(max(provider.bill, charged) <= CAP, checks.CAP, (bill, charged))
        sent = json.dumps([[it.body for it in provider.exchanges], self.hook.got])
        require(
            not leaks.holds(leaks.raw(self.store) + sent + self._read("log")), checks.SECRET, ""
        )

    def _check_end(self):
        messages = {head["webhook-id"]: json.loads(body) for head, body in self.hook.tries}
        endings = Counter(it["data"]["run"] for it in messages.values() if it["type"] == "run.done")
        require(set(endings.values()) == {1}, checks.TOLD, endings)
        effects = self._effects()
        for name in self.shared:
            require(f"fork:{name}" not in effects, checks.TWICE, f"the fork ran {name}")
        for run_id in self.ids:
            results = self.provider.results[run_id]
            require(results.keys() == SCRIPT.keys(), checks.ENDING, results)
            # What the model was told had happened did happen.
            whose = {
                name: "r0" if run_id == "fork" and name in self.shared else run_id
                for name, result in results.items()
                if _UNKNOWN not in result
            }
            for name in whose.keys() - {"execute", "sleep"}:
                require(effects[f"{whose[name]}:{name}"], checks.LOST, (run_id, results[name]))
            if "invoice" in whose:
                payment = f"payment of {whose['invoice']}"
                require(payment in results["invoice"], checks.LOST, (run_id, results["invoice"]))
            found = self._files(run_id)
            require(found == CHANGED or "execute" not in whose, checks.LOST, (found, results))
            require(found["log.txt"] in ("", "x\n"), checks.TWICE, "a command")
        for run_id in self.ids:
            with suppress(NotFound):  # a command may be cut off before it has changed anything
                folders.undo(self.store, run_id)
            require(self._files(run_id) == FILES, checks.FOLDER, (run_id, self._files(run_id)))

    def _files(self, run_id):
        return {path.name: path.read_text() for path in (self.root / run_id).iterdir()}

    def _effects(self):
        return Counter(self._read("effects").split())

    def _read(self, name):
        return (self.root / name).read_text() if (self.root / name).exists() else ""
