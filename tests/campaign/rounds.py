"""One round: the run from its start to its end, through as many attempts as its faults take."""

import time
from contextlib import ExitStack
from decimal import Decimal
from multiprocessing.connection import wait

from backstay import Store
from tests.campaign.checks import ENDING, REPAID, Evidence, require
from tests.campaign.person import Person
from tests.campaign.processes import Attempt
from tests.campaign.story import IN_FULL, PLAINLY, STREAMING, Storyteller
from tests.campaign.worker import Orders

_FIRST_CAP, _RAISE = Decimal("0.04"), Decimal("0.06")  # the run costs about 0.046
_SILENT_SECONDS = 120
_IDLE_ATTEMPTS = 20


class Round(ExitStack):
    """`plan` is asked at each write which fault comes next, if any."""

    def __init__(self, ground, chance, plan, breakage=None):
        super().__init__()
        self.ground, self.chance, self._plan, self._breakage = ground, chance, plan, breakage
        self.cap, self.diary = _FIRST_CAP, []
        self.refused_writes = 0

    def play(self):
        with self:
            self._location = self.ground.empty_store()
            self.store = Store(self._location)
            self.callback(self.store.close)
            self.provider = self.enter_context(Storyteller())
            self.person = Person(self.store, self.chance)
            self.callback(self.person.close)
            self.evidence = Evidence(self.store, self.provider, self.person)
            try:
                self._see_through()
            except AssertionError as error:
                error.add_note("\n".join(["The round so far:", *map(str, self.diary[-15:])]))
                raise

    def start(self, way=None):
        way = way or self.chance.choices([PLAINLY, STREAMING, IN_FULL], [4, 3, 1])[0]
        self.attempt = Attempt(
            Orders(self._location, self.provider.url, self.cap, way, self._breakage)
        )
        self.callback(self.attempt.close)
        return self.attempt

    def next_write(self, *attempts, seconds=None):
        """Listen until one asks to write or ends, or the time is up. The caller has to answer."""
        deadline = time.monotonic() + (_SILENT_SECONDS if seconds is None else seconds)
        pipes = {attempt.pipe: attempt for attempt in attempts if not attempt.is_over}
        while pipes and (ready := wait(pipes, max(0, deadline - time.monotonic()))):
            attempt = pipes[ready[0]]
            match attempt.receive():
                case "write", label:
                    return attempt, label
                case ("refused",):
                    self.refused_writes += 1
                case kind, what:
                    self.evidence.note(kind, what)
            if attempt.is_over:
                return None
        require(seconds is not None or not pipes, ENDING, "the run hangs")
        return None

    def let_run(self, *attempts, until=lambda: False, seconds=None):
        """Allow every write, for so long or until all have ended."""
        deadline = seconds and time.monotonic() + seconds
        while not (all(attempt.is_over for attempt in attempts) or until()):
            left = deadline and deadline - time.monotonic()
            if deadline and left <= 0:
                return
            if asked := self.next_write(*attempts, seconds=left):
                asked[0].answer()

    def judge(self, attempt):
        self.diary.append(f"ended: {attempt.ending}")
        self.evidence.note("logged", attempt.detail)
        require(attempt.ending in attempt.may_end, ENDING, attempt.detail or "it died")

    def _see_through(self):
        idle = 0
        while True:
            faults = self._plan.total
            self._drive(self.start())
            ending, output = self.attempt.ending, self.attempt.detail
            if self._plan.total == faults or ending != "killed":
                self.evidence.check(self.cap)
            if ending == "done":
                break
            if ending == "RunPaused":
                self.person.approve()
            elif ending == "BudgetExceeded":
                self.cap += _RAISE
            idle = 0 if self._plan.total > faults else idle + 1
            require(idle < _IDLE_ATTEMPTS, ENDING, "it gets no further")
        self.provider.faults.clear()
        requests = len(self.provider.exchanges)
        self.let_run(again := self.start(IN_FULL))  # which checks what any leap led to
        require(len(self.provider.exchanges) == requests, REPAID, "by a finished run")
        require((again.ending, again.detail) == ("done", output), ENDING, again.detail)
        self.evidence.check(self.cap)
        self.evidence.check_ending()

    def _drive(self, attempt):
        while asked := self.next_write(attempt):
            if self.chance.random() < 0.04:
                self.person.act()
            if fault := self._plan.fault_at(asked[1]):
                self.diary.append((fault.name, asked[1]))
                if fault.strike(self, attempt):
                    self._plan.count(fault)
                    self.evidence.check(self.cap)
                attempt = self.attempt  # a rival may have taken over
            else:
                attempt.answer()
        self.judge(attempt)
        # Waiting for the dead process's leases would take most of the campaign's time.
        self.store.write_sync(lambda tx: tx.execute("UPDATE backstay_leases SET expires_at = 0"))
