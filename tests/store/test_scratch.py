"""The scratch store, which runs without `Durable` use, stays within its size."""

import gc
import os
import random

import pytest
from pydantic_ai.usage import RunUsage

from backstay import create_deep_agent
from backstay.core import limits
from backstay.runtime import run
from backstay.store import archive, ledger
from backstay.store.store import ScratchStore
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import python, results


class Owner:
    pass


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(limits, "SCRATCH_BYTES", 2_500_000)
    monkeypatch.setattr(limits, "SCRATCH_RECENT", 2)
    return ScratchStore()


def converse(store, name, size=100_000):
    store.pin(name, owner := Owner())
    files = {"result.txt": random.Random(name).randbytes(size)}
    store.write_sync(archive.add, name, files, None, range(0))
    charge = ledger.Charge(name, name, name, "team", "today", "m", [f"run:{name}", "account"])
    store.write_sync(ledger.reserve, charge, {}, ledger.Ask(1, 1, 1, 1))
    return owner


def is_kept(store, name):
    has_files = bool(store.read_sync(archive.sizes, name))
    assert has_files == (store.read_sync(ledger.run_usd, name) is not None)
    return has_files


def test_the_oldest_go_unless_they_are_in_use(small):
    _in_use = converse(small, "in use")
    for number in range(50):
        converse(small, str(number))
    assert os.path.getsize(small.name) < 3_000_000
    assert [is_kept(small, name) for name in ("in use", "1", "45")] == [True, False, True]
    [account] = small.read_sync(ledger.standings, {"account": 100})
    assert account.spent == 51


@pytest.mark.slow
async def test_a_run_keeps_its_folder_while_others_come_and_go(small, monkeypatch):
    monkeypatch.setattr(run, "scratch_store", lambda: small)
    usage, chance = RunUsage(), random.Random(0)

    def dump() -> str:
        return f"{chance.randbytes(75_000).hex()}\nneedle\n{chance.randbytes(75_000).hex()}"

    async def crowd() -> None:
        other = create_deep_agent(ScriptedModel([Call("dump"), "done"]), tools=[dump])
        for _ in range(20):
            await other.run("go", usage=usage)
            gc.collect()

    script = [Call("dump"), Call("crowd"), Call("grep", pattern="needle", path=".backstay"), "done"]
    result = await create_deep_agent(ScriptedModel(script), tools=[dump, crowd]).run("go")
    assert "needle" in results(result)[-1].partition(".backstay/")[2]
    assert os.path.getsize(small.name) < 3_200_000


def test_the_latest_stay_whatever_their_size(small):
    for name in ("large", "next"):
        converse(small, name, 3_000_000)
    assert is_kept(small, "large")


def test_the_folder_of_a_killed_process_is_removed_by_the_next(tmp_path):
    use = "from backstay.store.store import scratch_store as s; s().read_sync(id); "
    python("-c", use + "import os; os._exit(0)", env={"TMPDIR": str(tmp_path)}).communicate()
    assert len(os.listdir(tmp_path)) == 1
    python("-c", use, env={"TMPDIR": str(tmp_path)}).communicate()
    assert os.listdir(tmp_path) == []
