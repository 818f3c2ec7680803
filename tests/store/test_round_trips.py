"""Statements are sent together, and what they guard still holds."""

import time
from secrets import token_bytes

import pytest

from backstay import RunDeposed, Store
from backstay.store import events, journal, ledger, outages, runs
from benchmarks.throughput import round_trips

ALL = pytest.mark.parametrize("store", ["sqlite", "postgres", "pgbouncer"], indirect=True)


def charge(name, scope="account"):
    return ledger.Charge(name, name, name, "team", "today", "m", [f"run:{name}", scope])


async def test_a_step_under_a_budget_takes_8_round_trips(network):
    """One each for the inbox, the budget, the settling and three journal entries. Two reserve."""
    bare, step = await round_trips(network)
    assert step == 8
    assert bare <= 27


@ALL
def test_the_first_unmet_condition_is_raised_and_nothing_is_written(store):
    def write(tx):
        events.add(tx, "log", "never", {})
        tx.require(KeyError(), "1 = ?", 1)
        tx.require(IndexError(), "1 = ?", 2)
        tx.require(KeyError(), "1 = ?", 3)

    with pytest.raises(IndexError):
        store.write_sync(write)
    assert store.write_sync(events.append, "log", "first", {}) == 1


@ALL
@pytest.mark.parametrize("size", [10, 200_000])
def test_an_entry_of_any_size_is_saved_only_under_the_lease(store, size):
    def save(tx, lease):
        runs.check_lease(tx, "r", lease)
        journal.save(tx, "r", entry)

    entry = journal.Entry(0, 1, "it's 100%s; \\ ?", "done", token_bytes(size))
    store.write_sync(runs.claim, "r", "mine", task="", origin="here")
    with pytest.raises(RunDeposed):
        store.write_sync(save, "another")
    assert store.read_sync(journal.load, "r") == []
    store.write_sync(save, "mine")
    assert store.read_sync(journal.load, "r") == [entry]


def test_a_flush_takes_the_locks(network):
    def write(tx):
        runs.check_lease(tx, "r", "mine")
        tx.flush()
        free = "SELECT id FROM backstay_runs FOR UPDATE SKIP LOCKED"
        return store.write_sync(lambda other: other.rows(free))

    store = Store(network.direct)
    store.write_sync(runs.claim, "r", "mine", task="", origin="here")
    assert store.write_sync(write) == []


@pytest.mark.parametrize("fault", ["before", "after", "late"])
async def test_a_write_of_one_message_that_got_no_answer_is_made_once(network, fault):
    store, faults = Store(network.url), [fault]
    store.write_sync(events.add, "log", "first", {})
    network.on_send = lambda message: b"second" in message and faults and faults.pop()
    with outages.patience():
        await store.write(events.add, "log", "second", {})
    time.sleep(fault == "late")  # until the first try has reached the server
    assert not faults
    assert [event.kind for event in await store.read(events.read, "log")] == ["first", "second"]


@pytest.mark.parametrize(
    ("ours", "theirs", "is_made"),
    [
        pytest.param(ledger.Ask(0, 990, 990, 990), 20, False, id="past the cap"),
        pytest.param(ledger.Ask(0, 1, 1, 1_000), 70, False, id="a second large share"),
        pytest.param(ledger.Ask(0, 1, 1, 1_000), 10, True, id="room for both"),
    ],
)
def test_a_rival_may_reserve_between_the_sizing_and_the_commit(network, ours, theirs, is_made):
    def reserve(tx):
        amount = ledger.reserve(tx, charge("ours"), caps, ours)
        store.write_sync(ledger.reserve, charge("theirs"), caps, ledger.Ask(0, *[theirs] * 3))
        return amount

    store, caps = Store(network.direct), {"account": 1_000}
    try:
        amount = store.write_sync(reserve)
    except ledger.Contended:
        amount = 0
    [standing] = store.read_sync(ledger.standings, caps)
    assert (bool(amount), standing.free) == (is_made, 1_000 - theirs - amount)


def test_a_reservation_counts_only_for_its_own_scopes(store):
    caps = dict.fromkeys(["a", "A", "ab", 'b"a', "%"], 100)
    with store.heartbeat.lease() as first, store.heartbeat.lease() as second:
        store.write_sync(ledger.reserve, charge(first, "ab"), {"ab": 100}, ledger.Ask(1, 1, 1, 1))
        store.write_sync(ledger.reserve, charge(second, 'b"a'), caps, ledger.Ask(2, 2, 2, 2))
        found = store.read_sync(ledger.standings, caps)
    assert [(each.spent, each.reserved) for each in found] == [(0, n) for n in (0, 0, 1, 2, 0)]
