"""Many runs on one store. `benchmarks/concurrency.py` has the same at full size."""

import sqlite3
import threading
from contextlib import ExitStack, closing

import pytest

from backstay import Store, StoreError
from backstay.core import limits
from backstay.store import events, leases
from benchmarks.concurrency import measure
from tests.support.helpers import wait_until


def test_runs_in_several_processes_all_finish(store):
    got = measure(store.name, processes=2, runs=12, calls=1)
    assert (got.done, got.errors) == (24, [])


def test_a_write_waits_for_a_rival_but_not_for_ever(tmp_path, monkeypatch):
    store = Store(tmp_path / "runs.db")
    store.write_sync(events.append, "log", "first", {})
    with closing(sqlite3.connect(store.name, check_same_thread=False)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        with monkeypatch.context() as patch:
            patch.setattr(limits, "LOCK_WAIT_SECONDS", 0.05)
            patch.setattr(limits, "RECONNECT_SECONDS", 0)
            with pytest.raises(StoreError, match="locked"):
                store.write_sync(events.append, "log", "refused", {})
        (release := threading.Timer(0.1, rival.commit)).start()
        assert store.write_sync(events.append, "log", "second", {}) == 2
        release.join()


def test_one_beat_renews_every_lease(store):
    def expiries(tx):
        return {until for (until,) in tx.rows("SELECT expires_at FROM backstay_leases")}

    with ExitStack() as held:
        ids = [held.enter_context(store.heartbeat.lease()) for _ in range(500)]
        store.write_sync(lambda tx: [leases.grant(tx, lease, "a run") for lease in ids])
        granted = max(store.read_sync(expiries))
        wait_until(lambda: min(store.read_sync(expiries)) > granted)
