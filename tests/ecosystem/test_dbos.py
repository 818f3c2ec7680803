"""Runs as jobs of a real DBOS queue: in this process, and in workers that are killed."""

import asyncio
import json
import sqlite3
from collections import Counter
from contextlib import ExitStack, closing, contextmanager

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.exceptions import UserError

from backstay import (
    Approvals,
    ArtifactWorkspace,
    CostTracking,
    Decision,
    InvalidConfig,
    NotReplayable,
    Session,
    Store,
    Waits,
    Worker,
    create_deep_agent,
)
from backstay.core import limits
from backstay.guards import OutputGuard, Redact
from backstay.store import requests
from backstay.testing import Call, ScriptedModel
from tests.support.console import Console, now
from tests.support.helpers import ROOT, python, wait_until
from tests.worker.support import eventually, lines, receiver, until

pytest.importorskip("dbos")
pytestmark = pytest.mark.slow

from dbos import DBOS  # noqa: E402
from pydantic_ai.durable_exec.dbos import DBOSDurability  # noqa: E402

from backstay.dbos import QueueWorker  # noqa: E402
from tests.support.dbos_worker import clerk, launch  # noqa: E402

SECRET = "hunter2-hunter2"


@pytest.fixture(scope="module")
def dbos(tmp_path_factory):
    database = tmp_path_factory.mktemp("dbos") / "dbos.db"
    launch(f"sqlite:///{database}")
    yield database
    DBOS.destroy()


@pytest.fixture
def local(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "WORKER_POLL_SECONDS", 0.02)
    monkeypatch.setattr(limits, "QUEUE_SWEEP_SECONDS", 0.05)
    with closing(Store(tmp_path / "runs.db")) as store:
        yield store


async def jobs(run_id):
    """The status of each job that the run has had."""
    found = await DBOS.list_workflows_async()
    return [job.status for job in found if job.input["args"][1] == run_id]


async def test_a_run_gets_one_job_for_each_wake_up_and_holds_none_while_it_waits(dbos, local):
    def refund(ctx: RunContext) -> str:
        return f"refunded for {ctx.deps.app}"

    model = ScriptedModel(
        [
            Call("refund"),
            Call("wait_for_signal", key="paid", timeout_seconds=3600),
            Call("write", file_path="note.md", content="Refunded."),
            "Done.",
        ]
    )
    guards = [Redact([SECRET]), OutputGuard(lambda output: True)]
    capabilities = [Approvals(["refund"]), Waits(), ArtifactWorkspace(), *guards]
    agent = create_deep_agent(model, name="support", tools=[refund], capabilities=capabilities)
    workspace = local.workspace("shop", actor="agent")

    def deps(run):
        return Session.start(workspace, thread=run.id, app=run.context["user"])

    with receiver() as server:
        options = {"deps": deps, "notify": server.url, "global_concurrency": 1}
        async with QueueWorker(local, [agent], **options) as worker:
            for run_id in ("a", "other"):  # the second gets the only slot
                await worker.submit(agent, f"Use {SECRET}.", run_id=run_id, context={"user": "ann"})
                await until(local, run_id, "waiting")
            [request] = (await local.run("a")).waits
            await local.write(requests.decide, request.id, Decision("approved", "bob"))
            assert (await worker.wait("a")).waits[0].key == "paid"
            await local.signal("paid", True)
            assert (await worker.wait("a")).output == "Done."
            await eventually(lambda: len(server.got) == 4)
    assert len(await jobs("a")) == 3
    assert (await workspace.read("note.md")).text == "Refunded."
    with closing(sqlite3.connect(dbos)) as database:
        assert SECRET not in "".join(database.iterdump()) + json.dumps(server.got)


def test_a_console_runs_the_worker_and_chats_while_the_queue_is_full(dbos, local, tmp_path):
    log, chat = tmp_path / "log", ScriptedModel(["Hello."])
    worker = QueueWorker(local, [clerk(log)], global_concurrency=1)
    now(worker.submit("clerk", "held", run_id="shown"))
    with Console(local, worker=worker, agent=create_deep_agent(chat)) as console:
        api = console.client()
        wait_until(lambda: len(lines(log)) == 2)
        api.post("/api/threads/main/messages?workspace=w", json={"text": "Hi."}).raise_for_status()
        wait_until(lambda: chat.played)
        api.post("/api/runs/shown/stop").raise_for_status()
        wait_until(lambda: now(local.run("shown")).status == "stopped")


async def test_a_run_that_is_stopped_in_the_queue_stays_stopped(dbos, local, tmp_path):
    log = tmp_path / "log"
    async with QueueWorker(local, [clerk(log)], global_concurrency=1) as worker:
        await worker.submit("clerk", "held", run_id="ahead")
        await eventually(lambda: len(lines(log)) == 2)
        await worker.submit("clerk", "quick", run_id="stopped")
        while not await jobs("stopped"):
            await asyncio.sleep(0.02)
        await local.stop("stopped", by="bob")
        await local.stop("ahead", by="bob")
        await worker.wait(await worker.submit("clerk", "quick", run_id="behind"))
        assert [(await local.run(it)).status for it in ("ahead", "stopped")] == ["stopped"] * 2
        assert [line.split(":")[0] for line in lines(log)] == ["ahead", "ahead", "behind"]
        await local.resume("stopped")
        assert (await worker.wait("stopped")).status == "done"


async def test_the_rate_holds_and_a_job_that_is_cancelled_comes_again(dbos, local, tmp_path):
    limiter = {"limit": 1, "period": 3600}
    async with QueueWorker(local, [clerk(tmp_path / "log")], limiter=limiter) as worker:
        await worker.wait(await worker.submit("clerk", "quick"))
        await worker.submit("clerk", "quick", run_id="late")
        while not (queued := await DBOS.list_workflows_async(status="ENQUEUED")):
            await asyncio.sleep(0.02)
        await DBOS.cancel_workflow_async(queued[0].workflow_id)
        while await jobs("late") != ["CANCELLED", "ENQUEUED"]:
            await asyncio.sleep(0.02)
        assert (await local.run("late")).status == "new"


async def test_mistakes_are_refused(dbos, local, monkeypatch):
    agents = [clerk("log")]
    for wrong in ({"global_concurrency": 0}, {"limiter": {"limit": 5}}, {"queue": ""}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            QueueWorker(local, agents, **wrong)
    with pytest.raises(InvalidConfig, match="needs the agents"):
        QueueWorker(local)
    monkeypatch.setattr("dbos._utils.GlobalParams.executor_id", "local")
    with pytest.raises(InvalidConfig, match="executor_id"):
        await QueueWorker(local, agents).run()


def test_an_engine_that_records_single_steps_is_refused(dbos):
    model = ScriptedModel(["done"])
    with pytest.raises(NotReplayable, match="QueueWorker"):
        create_deep_agent(model, name="a", capabilities=[DBOSDurability()])
    with pytest.raises(UserError, match="QueueWorker"):
        Agent(model, name="a", capabilities=[CostTracking(), DBOSDurability()])


@pytest.fixture
def cluster(postgres_server, tmp_path):
    """Starts worker processes, each of which takes two of the queue's three slots at most."""
    location, log = postgres_server.new_database(), tmp_path / "log"

    @contextmanager
    def process(version):
        script = ROOT / "tests/support/dbos_worker.py"
        with python(script, location, location, log, version) as started:
            try:
                yield started
            finally:
                started.kill()

    with closing(Store(location)) as store, ExitStack() as stack:
        yield Worker(store, [clerk(log)]), log, lambda v="1": stack.enter_context(process(v))


def calls(log, text):
    """By run, the process that made this call."""
    found = [line.split(":") for line in lines(log)]
    return {run_id: int(pid) for run_id, said, pid in found if said == text}


async def test_two_workers_keep_the_global_limit_and_one_goes_on_for_the_other(cluster):
    client, log, start = cluster
    run_ids = [await client.submit("clerk", "held", run_id=f"r{n}") for n in range(6)]
    workers = {process.pid: process for process in (start(), start())}
    await eventually(lambda: len(calls(log, "hold")) == 3)
    await asyncio.sleep(0.5)  # five polls, in which one worker has room
    [(busy, two), (survivor, one)] = Counter(calls(log, "first").values()).most_common()
    assert (two, one) == (2, 1)

    workers[busy].kill()
    await eventually(lambda: len(calls(log, "hold")) == 4)  # in a slot that the dead one had
    log.with_suffix(".go").touch()
    for run_id in run_ids:
        assert (await until(client.store, run_id, "done")).output == "done"
    assert len(lines(log)) == 3 * len(run_ids)
    assert calls(log, "last") == dict.fromkeys(run_ids, survivor)
    workers[survivor].terminate()
    assert workers[survivor].wait() == 0


@pytest.mark.exhaustive
async def test_a_deadly_run_is_given_up_and_the_others_outlast_each_deploy(cluster):
    client, _, start = cluster
    run_ids = ["deadly", "quick", "quick-too", "quick-as-well"]
    for run_id in run_ids:
        await client.submit("clerk", run_id.partition("-")[0], run_id=run_id)
    for version in range(limits.DEATHS):
        assert start(str(version)).wait() == -9
    start("last")
    assert "given up" in (await until(client.store, "deadly", "failed")).error
    for run_id in run_ids[1:]:
        await until(client.store, run_id, "done")
