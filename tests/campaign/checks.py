"""What must hold after every fault, judged against what was seen from outside the store."""

import json
from collections import Counter, defaultdict
from itertools import zip_longest

from backstay.core.codec import unpack
from backstay.store import ledger
from tests.campaign.story import PLAN, RUN, SERIAL, THREAD
from tests.support import leaks

LOST = "no acknowledged write lost"
TWICE = "no side effect twice"
REPAID = "no finished request paid again"
LEDGER = "the ledger not below the bill"
CAP = "the bill not above the cap"
GAPS = "the log gap-free"
SECRET = "no secret in the journal or the log"
COURSE = "a resumed run as it was"
TOLD = "each ending is told once"
FOLDER = "a fork and an undo give the right files"
ENDING = "the run can go on to its end"


class Violation(AssertionError):
    def __init__(self, check, detail):
        super().__init__(f"{check}: {detail}")
        self.check = check


def require(holds, check, detail):
    if not holds:
        raise Violation(check, detail)


class Evidence:
    def __init__(self, store, provider, person):
        self._store, self._provider, self._person = store, provider, person
        self.effects = Counter()
        self.replies, self.receipts, self.logged = set(), set(), []
        self._events, self._requests_read = set(), 0
        self._states, self._changes, self.leaps = {}, [], 0

    def note(self, kind, what):
        if kind == "reply":
            self.replies.add(what)
            self._provider.finished.add(self._provider.turns[what])
        elif kind == "state":
            serial, state = what
            pairs = zip_longest(self._states.setdefault(serial, state), state)
            self._changes += [(serial, then, now) for then, now in pairs if then != now]
        elif kind == "leapt":
            self.leaps += 1
        elif kind == "receipt":
            self.receipts.add(what)
        elif kind == "effect":
            self.effects[what] += 1
            is_allowed = what.startswith("pay") or what in self._person.approvals.values()
            require(is_allowed, TWICE, f"{what} was not approved")
        else:
            self.logged.append(what)

    def check(self, cap):
        bill = self._provider.bill  # before the store is read, since a request may be under way
        journal, events, counters, charged, balance = self._store.read_sync(_snapshot)
        plan = self._person.plan().text
        self._check_secrets()
        self._check_log(events, counters)
        self._check_effects(plan)
        self._check_requests(journal)
        self._check_writes(journal, events, plan)
        seen = bill - self._provider.lost_output  # a broken stream is charged for what arrived
        require(seen <= charged == balance, LEDGER, f"{bill=}, {charged=}, {balance=}")
        require(max(bill, charged) <= cap, CAP, f"{bill=}, {charged=}, {cap=}")
        require(not self._changes, COURSE, f"at (reply, then, now) {self._changes[:1]}")

    def check_ending(self):
        """The finished run has done all its work, and was told all that was said to it."""
        lines = self._person.plan().text.splitlines()
        expected = [PLAN.splitlines()[1], "draft: done", "north: done", "main: done"]
        require(lines[1:] == expected, LOST, f"the plan ends as {lines}")
        history = self._history()
        for text in self._person.messages:
            times = self._provider.last_of_main.count(text), history.count(text)
            require(min(times) > 0, LOST, f"{text!r} is in the request and thread {times} times")
            require(max(times) == 1, TWICE, f"{text!r} was delivered {times} times")
        events = self._person.wait(self._person.workspace.events())
        turn = [event.kind for event in events if event.kind.startswith("run.")]
        require(turn[-1] == "run.ended", GAPS, f"the thread's log tells of {turn}")

    def _check_writes(self, journal, events, plan):
        recorded = set(map(int, SERIAL.findall(journal)))
        require(self.replies <= recorded, LOST, f"replies {self.replies - recorded}")
        for effect in self.receipts:
            require(f"Receipt for {effect}" in journal, LOST, f"the result of {effect}")
        words = set(self._person.words) - set(plan.split())
        require(not words, LOST, f"Alice's words {words}")
        said = "".join(data for *_, data in events)
        for text in self._person.messages:
            require(text in said, LOST, f"Alice's {text!r}")
        if approvals := self._person.approvals.keys():
            decided = {r.id for r in self._person.wait(self._store.requests(RUN)) if r.decision}
            require(approvals <= decided, LOST, "an approval")
        require(self._events <= set(events), LOST, f"events {self._events - set(events)}")
        self._events = set(events)

    def _check_effects(self, plan):
        require(max(self.effects.values(), default=0) <= 1, TWICE, self.effects)
        require("done done" not in plan, TWICE, "an edit of the plan")

    def _check_requests(self, journal):
        provider = self._provider
        require(not provider.paid_again, REPAID, provider.paid_again)
        require(not provider.refusals, ENDING, provider.refusals)
        turns = Counter(provider.turns[int(n)] for n in set(SERIAL.findall(journal)))
        require(max(turns.values(), default=0) <= 1, REPAID, f"two replies on record: {turns}")
        provider.finished.update(turns)

    def _check_log(self, events, counters):
        streams = defaultdict(list)
        for stream, seq, *_ in events:
            streams[stream].append(seq)
        for stream in {*streams, *counters}:
            whole = list(range(1, counters.get(stream, 0) + 1))
            require(streams[stream] == whole, GAPS, f"{stream} has {streams[stream]}")

    def _check_secrets(self):
        sent = self._provider.exchanges[self._requests_read :]
        self._requests_read += len(sent)
        places = {
            "the store": leaks.raw(self._store, without=("backstay_revisions",)),  # Alice's own
            "the thread": self._history(),
            "a request": json.dumps([exchange.body for exchange in sent]),
            "the process's log or error": "\n".join(self.logged),
        }
        for place, text in places.items():
            require(not leaks.holds(text), SECRET, f"it is in {place}")

    def _history(self):
        return self._person.wait(self._person.workspace.thread(THREAD)).history.decode()


def _own_content(data):
    """An entry without the histories in it: that of its request, and that of a child's error.

    They would repeat a lost reply or result, or show the start of a stream that broke off.
    """
    content, histories = unpack(data), {"sent": None, "error": None}
    return json.dumps({**content, **histories} if isinstance(content, dict) else content)


def journal_text(tx):
    return "\n".join(_own_content(data) for (data,) in tx.rows("SELECT data FROM backstay_journal"))


def _snapshot(tx):
    return (
        journal_text(tx),
        tx.rows("SELECT stream, seq, kind, data FROM backstay_events ORDER BY stream, seq"),
        dict(tx.rows("SELECT name, seq FROM backstay_streams")),
        sum(spend.usd for spend in ledger.of_run(tx, RUN, RUN, "run").values()),
        ledger.run_usd(tx, RUN) or 0,
    )
