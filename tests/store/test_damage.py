"""A damaged row gives an error that says so, and does not make a run repeat its work."""

import random

import pytest

from backstay import Durable, StoreError, create_deep_agent
from backstay.core import limits
from backstay.core.codec import pack
from backstay.store import journal, overview
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import backstay, command

DAMAGE = {"junk": b"junk", "empty": b"", "cut": pack({"a": "b" * 99})[:-6], "other": pack([1])}


async def run(store, calls, pages=1):
    def page(n: int) -> int:
        calls.append(n)
        return n

    model = ScriptedModel([*(Call("page", n=n) for n in range(pages)), "done"])
    agent = create_deep_agent(model, tools=[page], durable=Durable(store))
    return (await agent.run("go", run_id="r")).output


def damage(store, change, value):
    assert store.write_sync(lambda tx: tx.changed(f"UPDATE backstay_{change}", value))


@pytest.mark.parametrize("kind", ["model", "tool"])
@pytest.mark.parametrize("data", [*DAMAGE.values(), pack({})], ids=[*DAMAGE, "hollow"])
async def test_a_damaged_step_stops_the_run_and_can_be_pruned(local, kind, data):
    await run(local, calls := [])
    damage(local, f"journal SET data = ? WHERE step = 1 AND key LIKE '{kind}%'", data)
    with pytest.raises(StoreError, match=r"step.* is damaged"):
        await run(local, calls)
    with pytest.raises(StoreError, match=r"step.* is damaged"):
        command("show", "r")
    assert calls == [0]
    assert "Removed 1 run" in command("prune", "--days", "0").stdout


@pytest.mark.parametrize(
    ("change", "value"),
    [
        ("events SET data = ?", "{"),
        ("events SET data = ?", "[]"),
        ("events SET data = ?", "{}"),
        ("runs SET parent = ?", "nobody"),
        ("runs SET outcome = ?", b"junk"),
        ("runs SET created_at = ?", "yesterday"),
        ("runs SET created_at = ?", 1e18),
        ("journal SET data = ?", "text"),
    ],
)
async def test_the_command_says_that_a_row_is_damaged(local, change, value):
    await run(local, [])
    damage(local, change, value)
    done = backstay("show", "r")
    assert (done.returncode, "damaged" in done.stderr, "Traceback" in done.stderr) == (
        1,
        True,
        False,
    )


async def test_what_may_be_a_bug_can_be_traced(local):
    await run(local, [])
    damage(local, "events SET data = ?", "{}")
    assert "KeyError: 'step', at show.py" in backstay("show", "r").stderr
    assert "Traceback" in backstay("show", "r", env={"PYTHONDEVMODE": "1"}).stderr


def test_a_flipped_bit_never_passes_for_other_data():
    value = {"result": random.Random(0).randbytes(40).hex()}
    for bit in range(8 * len(data := pack(value))):
        flipped = (int.from_bytes(data) ^ 1 << bit).to_bytes(len(data))
        try:
            assert journal.Entry(1, 1, "tool", "done", flipped).content() == value
        except StoreError:
            continue


async def test_a_damaged_checkpoint_is_passed_over(store, monkeypatch):
    monkeypatch.setattr(limits, "CHECKPOINT_STEPS", 2)
    await run(store, calls := [], pages=4)
    damage(store, "checkpoints SET state = ?", b"junk")
    assert (await run(store, calls, pages=4), calls) == ("done", [0, 1, 2, 3])


async def test_a_damaged_run_is_listed_with_the_others(store):
    await run(store, [])
    damage(store, "runs SET status = 'failed', outcome = ?", b"junk")
    [listed] = store.read_sync(overview.search, "default", limit=9)
    assert "damaged" in listed.error
