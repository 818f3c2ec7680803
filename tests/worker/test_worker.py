"""What a worker drives, and what it leaves alone."""

import asyncio
from dataclasses import dataclass

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.messages import (
    BinaryContent,
    ModelRequest,
    ModelResponse,
    TextPart,
    UserPromptPart,
)
from pydantic_ai.toolsets import FunctionToolset

from backstay import (
    Approvals,
    CostTracking,
    Durable,
    InvalidConfig,
    RunMismatch,
    RunPaused,
    ToolsetUnavailable,
    UnknownRun,
    Worker,
    create_deep_agent,
)
from backstay.cli.exits import UsageError
from backstay.core import limits
from backstay.guards import Redact
from backstay.store import requests, schedule, workers
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import command, crash_once, results
from tests.support.provider import Fault
from tests.worker.support import clerk, eventually, lines, process, until

PRICED = "anthropic:claude-sonnet-4-6"


def refund(order: int) -> str:
    return f"refunded {order}"


def support(store, *capabilities, script=None, **options):
    model = ScriptedModel(script or [Call("refund", order=7), "Refunded."], model=PRICED)
    return create_deep_agent(
        model,
        name="support",
        tools=[refund],
        capabilities=capabilities,
        durable=Durable(store),
        **options,
    )


async def is_left_alone(store, worker):
    return not await store.read(schedule.due, worker.drivers, 10) and not worker._attempts


async def test_a_submitted_run_gets_its_prompt_history_and_deps(store):
    @dataclass
    class Deps:
        user: int

    def who(ctx: RunContext[Deps]) -> str:
        return f"user {ctx.deps.user}"

    def answer(messages):
        return repr([messages[1].text, messages[2].parts[0].content[1].data, *results(messages)])

    agent = Agent(ScriptedModel(["", Call("who"), answer]), name="plain", tools=[who])
    history = [ModelRequest([UserPromptPart("Hi")]), ModelResponse([TextPart("Hello")])]
    history[1].provider_response_id = "scripted-0"
    prompt = ["Who am I?", BinaryContent(b"\xff", media_type="application/pdf")]
    async with Worker(store, [agent], deps=lambda run: Deps(**run.context)) as worker:
        for _ in range(2):
            given = {"run_id": "r", "context": {"user": 12}, "message_history": history}
            await worker.submit("plain", prompt, **given)
        run = await worker.wait("r")
        with pytest.raises(RunMismatch, match="different prompt"):
            await worker.submit("plain", "Another.", run_id="r")
    assert run.output == repr(["Hello", b"\xff", "user 12"])
    assert (run.status, run.attempts, run.agent, run.task) == ("done", 1, "plain", "Who am I?")
    assert run.context == {"user": 12}


@pytest.mark.parametrize("how", ["approved", "expired"])
async def test_a_plain_run_goes_on_once_it_has_its_answer(store, how):
    agent = support(store, Approvals("refund", expires_after=0.3 if how == "expired" else None))
    with pytest.raises(RunPaused):
        await agent.run("Refund.", run_id="r", metadata={"context": {"user": 1}})
    seen = []
    async with Worker(store, [agent], deps=lambda run: seen.append(run.context)) as worker:
        if how == "approved":
            [request] = (await worker.wait("r")).waits
            await store.approve(request.id, by="ann")
        run = await until(store, "r", "done")
    assert (run.output, run.attempts, seen) == ("Refunded.", 2, [{"user": 1}])
    assert run.usd > 0


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"capabilities": [Redact(["hunter2-hunter2"])]}, "Redact"),
        ({"capabilities": [CostTracking(budget_usd=5)]}, "a budget of its own"),
        ({"toolsets": [FunctionToolset()]}, "toolsets="),
        ({"model": ScriptedModel([Call("refund", order=7), "Other."])}, "the model scripted"),
        ({"deps": {"user": 1}}, "deps of the type dict"),
    ],
)
async def test_a_worker_does_not_go_on_without_what_the_call_added(local, given, named):
    agent = support(local, Approvals("refund"))
    with pytest.raises(RunPaused) as paused:
        await agent.run("Refund.", run_id="r", **given)
    await local.approve(paused.value.requests[0].id, by="ann")
    async with Worker(local, [agent]) as worker:
        run = await until(local, "r", "failed")
        assert named in run.error
        assert run.steps == 1
    if "capabilities" in given:  # each way on that the message names
        async with Worker(local, [agent], capabilities=lambda _: given["capabilities"]) as worker:
            await local.resume("r")
            assert (await worker.wait("r")).status == "done"
    assert (await agent.run("Refund.", run_id="r", **given)).output


@pytest.mark.parametrize(
    "given",
    [{"toolsets": [FunctionToolset()]}, {"instructions": "Be brief."}, {"output_type": str}],
)
async def test_nor_without_what_the_call_gave_a_plain_agent(local, given):
    model = ScriptedModel([Call("refund", order=7), "Refunded."])
    capabilities = [Approvals("refund"), Durable(local)]
    agent = Agent(model, name="plain", tools=[refund], capabilities=capabilities)
    for run_id, options in {"bare": {}, "r": given}.items():
        with pytest.raises(RunPaused) as paused:
            await agent.run("Refund.", run_id=run_id, **options)
        await local.approve(paused.value.requests[0].id, by="ann")
        async with Worker(local, [agent]) as worker:
            run = await worker.wait(run_id)
        assert run.status == ("failed" if options else "done")
    assert f"{next(iter(given))}=" in run.error


async def test_a_start_that_holds_a_secret_is_encrypted(local):
    secret, contexts = "hunter2-hunter2", []
    agent = support(local, Redact([secret]), script=["ok"])
    context = {"password": "Tr0ub4dor&3xyz", "note": secret}
    async with Worker(local, [agent], deps=lambda run: contexts.append(run.context)) as worker:
        await worker.submit(agent, f"Use {secret}.", run_id="r", context=context)
        run = await worker.wait("r")
    stored = repr([run, await local.read(schedule.start_of, "r")])
    assert (run.status, contexts) == ("done", [context])
    assert secret not in stored
    assert "Tr0ub4dor" not in stored


async def test_a_stopped_run_stays_stopped_until_it_is_resumed(store):
    agent = support(store, Approvals("refund"))
    worker = Worker(store, [agent])
    await worker.submit(agent, "Refund.", run_id="queued")
    assert await store.stop("queued", by="ann")
    async with worker:
        await worker.submit(agent, "Refund.", run_id="r")
        [request] = (await worker.wait("r")).waits
        assert await store.stop("r", by="ann")
        await store.approve(request.id, by="bob")
        await eventually(lambda: not worker._attempts)
        assert await is_left_alone(store, worker)
        assert [run.id for run in await store.runs(status="stopped")] == ["r", "queued"]
        await store.resume("r")
        assert (await worker.wait("r")).status == "done"
    assert (await store.run("queued")).attempts == 0


async def test_a_run_that_pauses_before_it_hears_of_a_stop_is_stopped(store):
    async def stopping(_):
        await store.stop("r", by="ann")
        return Call("refund", order=7)

    async with Worker(store, [support(store, Approvals("refund"), script=[stopping])]) as worker:
        run = await worker.wait(await worker.submit("support", "Refund.", run_id="r"))
    assert run.status == "stopped"
    assert "ann stopped the run." in run.error


async def test_a_run_whose_calls_another_has_made_is_not_due(local):
    agent = support(local, Approvals("refund", expires_after=60))
    with pytest.raises(RunPaused):
        await agent.run("Refund.", run_id="r")
    await local.write(requests.hand_over, "r", to="r2")  # as a front end's next run does
    assert (await local.run("r")).due_at is None


async def test_a_failed_or_cancelled_run_and_other_agents_runs_are_left_alone(local):
    async def hang(_):
        started.set()
        await asyncio.Future()

    started = asyncio.Event()
    task = asyncio.create_task(support(local, script=[hang]).run("Go.", run_id="cancelled"))
    await started.wait()
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    await Worker(local, [Agent(name="other")]).submit("other", "Go.", run_id="other")
    async with Worker(local, [support(local, script=[crash_once("ok")])]) as worker:
        await worker.submit("support", "Go.", run_id="failed")
        await worker.wait("failed")
        await eventually(lambda: not worker._attempts)
        assert await is_left_alone(local, worker)
    statuses = {run.id: run.status for run in await local.runs()}
    assert statuses == {"failed": "failed", "other": "new", "cancelled": "interrupted"}
    assert [run.id for run in await local.runs(agent="support", before="failed")] == ["cancelled"]


async def test_an_error_in_deps_fails_the_run_and_says_why(local):
    async with Worker(local, [support(local)], deps=lambda run: run.context["user"]) as worker:
        run = await worker.wait(await worker.submit("support", "Refund."))
    assert (run.status, run.error) == ("failed", "KeyError: 'user'")


@pytest.mark.parametrize("fault", [Fault(503), Fault(429, {"retry-after": "1"})])
async def test_an_outage_parks_the_run_until_the_provider_is_back(
    local, provider, monkeypatch, fault
):
    monkeypatch.setattr(limits, "PARK_SECONDS", 0)
    monkeypatch.setattr(limits, "FIRST_OUTAGE_SECONDS", 0.2)
    provider.play(["Back."])
    provider.faults.extend([fault] * (1 if fault.headers else 2))
    async with Worker(local, [create_deep_agent(provider.model(), name="a")]) as worker:
        await worker.submit("a", "Go.", run_id="r")
        parked = await until(local, "r", "waiting")
        run = await worker.wait("r")
    assert parked.error.endswith("try later\nA worker will try again.")
    assert parked.due_at - parked.updated_at > (0.95 if fault.headers else 0.1)
    assert (run.output, run.attempts) == ("Back.", len(provider.exchanges))


@pytest.mark.parametrize("first", [Call("query"), Call("task", prompt="Look.")])
async def test_a_toolset_that_is_down_parks_the_run(local, monkeypatch, first):
    answers = ["3 rows", None]

    def query() -> str:
        if answer := answers.pop():
            return answer
        raise ToolsetUnavailable("The database cannot be reached.")

    monkeypatch.setattr(limits, "FIRST_OUTAGE_SECONDS", 0)
    model = ScriptedModel([first, lambda m: results(m)], tasks={"Look.": [Call("query"), "3 rows"]})
    async with Worker(local, [create_deep_agent(model, name="a", tools=[query])]) as worker:
        run = await worker.wait(await worker.submit("a", "Go."))
    assert (run.output, run.attempts, model.played) == ("3 rows", 2, [0, 1])


async def test_a_plain_run_that_an_outage_ended_is_tried_and_then_given_up(local, monkeypatch):
    def overloaded(_):
        raise ModelConnectionError("m", "It is down.")

    for name, value in {"MODEL_ATTEMPTS": 1, "OUTAGE_TRIES": 2, "FIRST_OUTAGE_SECONDS": 0}.items():
        monkeypatch.setattr(limits, name, value)
    agent = support(local, script=[overloaded])
    with pytest.raises(ModelConnectionError):
        await agent.run("Go.", run_id="r")
    async with Worker(local, [agent]) as worker:
        run = await worker.wait("r")
    assert (run.status, run.attempts) == ("failed", 3)
    assert run.error.endswith("given up after 3 tries.")


async def test_several_workers_drive_each_run_once(store, tmp_path):
    log = tmp_path / "log"
    first, second = (Worker(store, [clerk(store, log)], concurrency=3) for _ in range(2))
    ids = [await first.submit("clerk", "quick") for _ in range(8)]
    async with first, second:
        assert await store.read(workers.is_alive, "agent:clerk")
        runs = [await first.wait(id_) for id_ in ids]
    assert {(run.status, run.attempts) for run in runs} == {("done", 1)}
    assert sorted(lines(log)) == sorted(f"{id_}:a" for id_ in ids)
    assert not await store.read(workers.is_alive, "agent:clerk")


async def test_a_worker_takes_over_a_plain_run_whose_process_was_killed(store, tmp_path):
    log = tmp_path / "log"
    async with Worker(store, [clerk(store, log)]):
        with process(store, log, "slow", "r"):
            await eventually(lambda: lines(log))
        run = await until(store, "r", "done")
    assert (lines(log), run.attempts) == (["r:a", "r:b"], 2)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_sigterm_lets_the_step_finish_and_hands_the_rest_over(store, tmp_path, monkeypatch):
    log = tmp_path / "log"
    worker = Worker(store, [agent := clerk(store, log)])
    await worker.submit("clerk", "slow", run_id="r")
    with process(store, log) as old:
        await eventually(lambda: lines(log))
        old.terminate()
        assert old.wait() == 0
    assert ((await store.run("r")).status, lines(log)) == ("interrupted", ["r:a"])
    async with worker:
        await worker.wait("r")
    assert results(await agent.run("slow", run_id="r")) == ["noted", "noted"]
    assert lines(log) == ["r:a", "r:b"]


@pytest.mark.parametrize("deaths", [2, pytest.param(5, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_run_that_keeps_killing_its_process_is_given_up(
    store, tmp_path, monkeypatch, deaths
):
    monkeypatch.setattr(limits, "DEATHS", deaths)
    log = tmp_path / "log"
    worker = Worker(store, [clerk(store, log)])
    await worker.submit("clerk", "deadly", run_id="deadly")
    if deaths == 5:
        await worker.submit("clerk", "slow", run_id="innocent")
    for _ in range(deaths):
        with process(store, log) as doomed:
            assert doomed.wait() == -9
    async with worker:
        run = await until(store, "deadly", "failed")
        if deaths == 5:
            assert (await worker.wait("innocent")).status == "done"
    assert f"given up: its process died {deaths} times" in run.error


async def test_mistakes_are_named(local):
    with pytest.raises(InvalidConfig, match="name="):
        Worker(local, [Agent()])
    with pytest.raises(InvalidConfig, match="same name"):
        Worker(local, [Agent(name="a"), Agent(name="a")])
    worker = Worker(local, [Agent(name="a")])
    with pytest.raises(InvalidConfig, match=r"no agent 'b'. It has: 'a'"):
        await worker.submit("b", "Go.")
    with pytest.raises(ValueError, match="context must be JSON"):
        await worker.submit("a", "Go.", context={"at": object()})
    with pytest.raises(ValueError, match="A status is one of"):
        await local.runs(status="paused")
    with pytest.raises(UnknownRun):
        await local.run("none")
    assert await local.runs() == []


def test_an_option_that_a_given_worker_would_ignore_is_refused(tmp_path):
    (app := tmp_path / "app.py").write_text("from backstay import *\nworker = Worker(Store())")
    with pytest.raises(UsageError, match="concurrency"):
        command("worker", "--agent", f"{app}:worker", "--concurrency", "2")
