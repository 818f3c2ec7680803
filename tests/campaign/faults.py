"""The kinds of fault. Each begins while a worker waits to write, and says whether it was felt."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from backstay.store import leases
from tests.support import provider
from tests.support.helpers import wait_until

_MOMENT = 0.06  # seconds: about as long as a step takes


@dataclass(frozen=True)
class Fault:
    name: str
    strike: Callable
    weight: int = 2


def _kill_at_write(order, round, attempt):
    attempt.may_end.add("killed")
    attempt.answer(order)
    round.let_run(attempt)
    return attempt.ending == "killed"


def _fail_write(order, round, attempt):
    """What a restart or a full disk does to one write, aimed more exactly than they can be."""
    attempt.may_end.add("StoreError")
    attempt.answer(order)
    return True


def _run_to_some_moment(round, attempt):
    attempt.answer()
    round.let_run(attempt, seconds=round.chance.uniform(0.0001, _MOMENT))
    return not attempt.is_over


def _kill(round, attempt):
    if not _run_to_some_moment(round, attempt):
        return False
    attempt.may_end.add("killed")
    attempt.kill()
    round.let_run(attempt)
    return attempt.ending == "killed"


def _restart(round, attempt):
    if not _run_to_some_moment(round, attempt):
        return False
    round.ground.restart()
    return True


def _fill_disk(round, attempt):
    """Room is made at the first refused write, or only once the attempt has ended."""
    refused, is_brief = round.refused_writes, round.chance.random() < 0.5
    attempt.may_end.add("StoreError")
    round.ground.fill()
    try:
        attempt.answer()
        round.let_run(attempt, until=lambda: is_brief and round.refused_writes > refused)
    finally:
        round.ground.make_room()
    round.ground.revive()
    return round.refused_writes > refused


def _freeze(round, frozen):
    """The lease times out and a rival takes over. The frozen process wakes beside it, or after."""
    if not _run_to_some_moment(round, frozen):
        return False
    frozen.freeze()
    if round.ground.is_locked():
        frozen.thaw()
        return False
    waits = round.next_write(frozen, seconds=0)
    if frozen.is_over or frozen.ending != "killed":
        frozen.thaw()
        return False
    in_flight = round.store.read_sync(_reservations)
    wait_until(lambda: not round.store.read_sync(_live_leases))
    rival = round.start()
    rival.may_end |= frozen.may_end - {"StoreError"}
    round.let_run(rival, until=lambda: rival.has_begun)
    round.let_run(rival, seconds=round.chance.uniform(0.0001, 8 * _MOMENT))
    frozen.may_end |= {"RunDeposed", "RunBusy"}
    if round.ground.server:  # which ends a transaction that is left open
        frozen.may_end.add("StoreError")
    frozen.thaw()
    if waits:
        frozen.answer()
    round.let_run(frozen, rival, until=lambda: frozen.is_over)
    round.judge(frozen)
    # A request that was reserved for was as good as sent, and nothing can call it back.
    del round.provider.paid_again[:in_flight]
    return True


def _live_leases(tx):
    return tx.value(f"SELECT count(*) FROM backstay_leases WHERE {leases.live(tx)}")


def _reservations(tx):
    return tx.value("SELECT count(*) FROM backstay_charges JOIN backstay_leases USING (id)")


def _fail_request(kind, round, attempt):
    faults = round.provider.faults
    faults.append(provider.Fault(kind, {"retry-after": "0"}))
    attempt.answer()
    round.let_run(attempt, until=lambda: not faults)
    was_felt = not faults
    faults.clear()
    return was_felt


def _at_write(name, strike):
    return Fault(name, partial(strike, name), 1)


BEFORE = _at_write("kill before a commit", _kill_at_write)
AFTER = _at_write("kill after a commit", _kill_at_write)
RESTART, FULL = Fault("restart of PostgreSQL", _restart), Fault("full disk", _fill_disk)
FAULTS = [
    BEFORE,
    AFTER,
    Fault("kill at a random moment", _kill, 5),
    RESTART,
    FULL,
    _at_write("refused write", _fail_write),
    _at_write("unanswered commit", _fail_write),
    Fault("freeze and takeover", _freeze),
    Fault("429", partial(_fail_request, 429)),
    Fault("500", partial(_fail_request, 500)),
    Fault("broken response", partial(_fail_request, "cut"), 3),
    Fault("dropped connection", partial(_fail_request, "drop"), 1),
]
