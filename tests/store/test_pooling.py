"""Sharing connections: behind PgBouncer, and among the stores of one process."""

import asyncio
import threading

import psycopg
import pytest

from backstay import CostTracking, Durable, Store, create_deep_agent
from backstay.store import events
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import command

SESSION = """
    SELECT (SELECT count(*) FROM pg_prepared_statements),
        (SELECT count(*) FROM pg_settings WHERE source = 'session'),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory')
"""


def agent(location, steps=1):
    script = [*(Call("write", file_path=f"{n}", content="hi") for n in range(steps)), "done"]
    model = ScriptedModel(script, model="anthropic:claude-sonnet-4-6")
    return create_deep_agent(model, cost_tracking=CostTracking(5), durable=Durable(location))


@pytest.mark.slow
@pytest.mark.parametrize("bouncer", [1, 3], indirect=True)
async def test_runs_work_behind_pgbouncer_and_leave_nothing_on_its_sessions(bouncer):
    done = await asyncio.gather(*(agent(bouncer.url, steps=6).run("go") for _ in range(4)))
    assert {run.output for run in done} == {"done"}
    assert "Removed 4 runs" in command("prune", "--days", "0", "--store", bouncer.url).stdout
    with psycopg.connect(bouncer.url, autocommit=True, prepare_threshold=None) as other:
        assert {other.execute(SESSION).fetchone() for _ in range(6)} == {(0, 0, 0)}


def test_our_settings_hold_behind_pgbouncer(bouncer):
    asked = "SELECT current_setting('lock_timeout')"
    assert Store(bouncer.url).write_sync(lambda tx: tx.value(asked)) == "30s"


async def test_an_agent_for_each_request_adds_no_connections_or_threads(store):
    def connections(tx):
        return tx.value("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")

    before, agents = threading.active_count(), [agent(store.location, 0) for _ in range(15)]
    for each in agents:
        await each.run("go")
    assert threading.active_count() - before < 10
    assert not store.name.startswith("postgres") or store.read_sync(connections) < 5


def test_a_new_file_in_an_old_place_gets_new_connections(tmp_path):
    old = Store(tmp_path / "runs.db")
    old.write_sync(events.append, "log", "old", {})
    for file in tmp_path.iterdir():
        file.unlink()
    assert Store(tmp_path / "runs.db").write_sync(events.append, "log", "new", {}) == 1
    assert (tmp_path / "runs.db").exists()
