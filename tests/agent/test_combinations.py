"""Children, a budget, guards, redaction, approvals, streaming, kills and stops, all together."""

import asyncio
from collections import Counter

import pytest

from backstay import RunPaused, StoppedByPerson, Store
from backstay.core.money import Spend
from backstay.store import ledger, runs
from tests.support.family import BUDGET, FORBIDDEN, SECRET, Family
from tests.support.faults import DyingStore, Killed, lapse_leases
from tests.support.helpers import ROOT, python, wait_until
from tests.support.leaks import raw

pytestmark = pytest.mark.anyio

ONCE = [
    *("lead 0", "lead 1", "config 0", "config 1", "config 2", "gossip 0"),
    *("mail 0", "mail 1", "mail 2", "receipt 0", "receipt 1", "sent team", "sent archive"),
]


async def approving(family, store):
    """Run to the end, and say yes to whatever is asked on the way."""
    asked = []
    while True:
        try:
            return await family.run(), asked
        except RunPaused as error:
            paused = error
        assert (paused.run_id, statuses(store)["r"]) == ("r", "waiting")
        for request in paused.requests:
            asked.append(request.args["to"])
            await store.approve(request.id, by="ada")


def statuses(store):
    children = store.read_sync(runs.descendants, "r")
    return {"r": store.read_sync(runs.get, "r").status} | {c.title: c.status for c in children}


def check_promises(family, store, output, shown=""):
    config, mail, gossip, rogue = output.split("\n")
    assert config == "success: configured"
    assert mail.startswith("success: ")
    for text in ("not to rivals", "sent to team with [REDACTED", "sent to archive"):
        assert text in mail
    assert all(it.startswith("failed: ") and "GuardBlocked" in it for it in (gossip, rogue))
    assert (family.work / "app.env").read_text() == f"PORT=2\nKEY={SECRET}\n"
    shown += "".join(family.seen) + output
    assert "configured" in shown
    assert FORBIDDEN not in shown
    assert SECRET not in shown + raw(store, without="backstay_folder")
    spend = Spend.total(store.read_sync(ledger.of_run, "r", "r", "run").values())
    assert 0 < spend.usd <= BUDGET
    assert spend.usd == store.read_sync(ledger.run_usd, "r")
    return spend


async def test_it_all_holds_through_pauses_in_a_child_and_a_grandchild(store, tmp_path):
    family = Family(store, tmp_path)
    with pytest.raises(RunPaused):
        await family.run()
    assert statuses(store).items() >= {"mail": "waiting", "config": "done"}.items()
    output, asked = await approving(family, store)
    assert asked == ["team", "archive"]
    assert Counter(family.log) == Counter(ONCE)
    assert check_promises(family, store, output).requests == 11
    assert await Family(store, tmp_path).run() == output
    assert Counter(family.log) == Counter(ONCE)


@pytest.mark.slow
async def test_it_all_holds_through_a_kill_inside_children(store, tmp_path):
    family = Family(store, tmp_path)
    (tmp_path / "hold").touch()
    with python(ROOT / "tests/support/family.py", store.location, tmp_path) as process:
        wait_until(lambda: "config 2" in family.log)
        settled = {"mail": "waiting", "gossip": "stopped"}.items()
        wait_until(lambda: statuses(store).items() >= settled)
        process.kill()
    (tmp_path / "hold").unlink()
    output, asked = await approving(family, store)
    assert asked == ["team", "archive"]
    assert Counter(family.log) == Counter([*ONCE, "config 2"])  # the request that was in flight
    assert check_promises(family, store, output).unconfirmed_usd > 0


async def test_stopping_the_parent_stops_its_children_and_they_go_on_later(store, tmp_path):
    family = Family(store, tmp_path)
    (tmp_path / "hold").touch()
    attempt = asyncio.create_task(family.run())
    settled = {"mail": "waiting", "gossip": "stopped"}.items()
    await asyncio.to_thread(
        wait_until, lambda: "config 2" in family.log and statuses(store).items() >= settled
    )
    await store.stop("r", by="ada")
    with pytest.raises(StoppedByPerson):
        await attempt
    assert statuses(store).items() >= {"r": "stopped", "config": "interrupted"}.items()
    (tmp_path / "hold").unlink()
    output, _ = await approving(family, store)
    assert Counter(family.log) == Counter([*ONCE, "config 2"])
    check_promises(family, store, output)


@pytest.mark.slow
@pytest.mark.parametrize("at", range(3, 130, 25))
async def test_no_effect_is_repeated_whichever_commit_is_the_last(tmp_path, at):
    store, dying = Store(tmp_path / "s.db"), DyingStore(tmp_path / "s.db", at, after_commit=at % 2)
    try:
        await approving(Family(dying, tmp_path), store)
    except* Killed:
        lapse_leases(store)
    assert dying.dead
    family = Family(store, tmp_path)
    output, _ = await approving(family, store)
    made = Counter(family.log)
    assert set(made) <= set(ONCE)
    assert max(made["sent team"], made["sent archive"]) <= 1
    if "outcome is unknown" not in output:
        check_promises(family, store, output, shown="configured")
