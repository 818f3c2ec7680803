"""Handing work to children with `task`."""

import asyncio
from dataclasses import dataclass
from decimal import Decimal

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.capabilities import AbstractCapability, RetryOnModelErrors, durable_operation
from pydantic_ai.exceptions import ModelConnectionError, ToolFailed, UsageLimitExceeded
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import FunctionToolset
from pydantic_ai.usage import UsageLimits

from backstay import (
    Approvals,
    ArtifactWorkspace,
    BudgetExceeded,
    CostTracking,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    Session,
    StateBackend,
    Store,
    SubAgent,
    SubAgents,
    create_deep_agent,
)
from backstay.runtime import tokens
from backstay.store import runs
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import Crash, crash_once, results, returns

pytestmark = pytest.mark.anyio

SONNET = "anthropic:claude-sonnet-4-6"


def task(prompt, **args):
    return Call("task", prompt=prompt, **args)


def echo(messages):
    return " | ".join(map(str, results(messages)))


def delegating(tasks, *then, **options):
    """A model that starts all these tasks at once, and answers with what they returned."""
    return ScriptedModel([list(map(task, tasks)), *then, echo], tasks=tasks, **options)


class Watch(AbstractCapability):
    """Keeps each run's last request, by its prompt."""

    def __init__(self):
        self.requests = {}

    async def before_model_request(self, ctx, request_context):
        self.requests[ctx.prompt] = request_context
        return request_context

    def tools(self, prompt):
        return {t.name: t for t in self.requests[prompt].model_request_parameters.function_tools}


@pytest.mark.parametrize("durable", [False, True])
async def test_a_child_has_a_fresh_context_and_the_parents_files_tools_and_deps(durable):
    @dataclass
    class Deps(DeepAgentDeps):
        user: str = "ada"

    def whoami(ctx: RunContext[Deps]) -> str:
        return ctx.deps.user

    child = [
        [Call("whoami"), Call("answer"), Call("read", file_path="in.txt")],
        Call("write", file_path="out.txt", content="made"),
        echo,
    ]
    watch, backend = Watch(), StateBackend({"in.txt": "given"})
    agent = create_deep_agent(
        delegating({"work": child}, Call("read", file_path="out.txt")),
        tools=[whoami],
        toolsets=[FunctionToolset([named("answer", 42)])],
        capabilities=[watch],
        deps_type=Deps,
        durable=durable,
    )
    result = await agent.run("a private remark", deps=Deps(backend))
    assert result.output == "ada | 42 | given | Wrote 4 bytes to out.txt | made"
    assert "private remark" not in str(watch.requests["work"].messages)
    assert result.usage.requests == 6


def named(name, result):
    def tool():
        return result

    tool.__name__ = name
    return tool


async def test_a_child_shares_files_that_the_run_was_given_no_backend_for():
    child = [Call("write", file_path="a", content="b"), "ok"]
    model = delegating({"work": child}, Call("read", file_path="a"))
    assert (await create_deep_agent(model).run("go")).output == "ok | b"


@pytest.mark.parametrize("durable", [False, True])
async def test_a_named_child_has_its_own_instructions_model_and_tools(durable):
    watch = Watch()
    own = ScriptedModel([Call("search"), echo])
    agent = create_deep_agent(
        ScriptedModel(
            [
                [task("find", agent="finder"), task("check", agent="critic"), task("x", agent="y")],
                echo,
            ],
            tasks={"check": ["fine"]},
        ),
        instructions="You lead.",
        durable=durable,
        tools=[named("deploy", "")],
        capabilities=[watch],
        subagents=[
            SubAgent("finder", "Finds.", "Cite.", model=own, tools=[named("search", "found")]),
            {"name": "critic", "description": "Reviews.", "only": ["read", "grep"]},
        ],
    )
    found, checked, unknown = (await agent.run("go")).output.split(" | ")
    assert (found, checked) == ("found", "fine")
    assert "general, finder, critic" in unknown
    assert "finder: Finds." in str(watch.tools("go")["task"].parameters_json_schema)
    assert {"search", "read"} <= watch.tools("find").keys()
    assert "deploy" not in watch.tools("find")
    assert watch.tools("check").keys() == {"read", "grep"}
    told = watch.requests["find"].messages[0].instructions
    assert "Cite." in told
    assert "You lead." not in told


@pytest.mark.parametrize(
    "make",
    [
        lambda: SubAgent("two words", ""),
        lambda: SubAgent("a", "", tools=["read"]),
        lambda: SubAgent("a", "", only="read"),
        lambda: SubAgents([SubAgent("a", ""), SubAgent("a", "")]),
        lambda: SubAgents(max_parallel=0),
        lambda: create_deep_agent(subagents="general"),
    ],
)
def test_a_wrong_description_is_refused(make):
    with pytest.raises((ValueError, TypeError), match=r"(?i)sub-?agent|tools|positive"):
        make()


async def test_it_works_on_a_plain_agent_and_a_model_that_cannot_stream():
    def answer(messages, info):
        if results(messages) or messages[0].parts[0].content == "sub":
            return ModelResponse([TextPart(echo(messages) or f"{info.model_settings}")])
        return ModelResponse([ToolCallPart("task", {"prompt": "sub"})])

    agent = Agent(capabilities=[SubAgents()])
    result = await agent.run("go", model=FunctionModel(answer), model_settings={"seed": 7})
    assert result.output == "{'seed': 7}"


@pytest.mark.parametrize("where", ["agent", "run"])
async def test_capabilities_bind_children_with_state_of_their_own(where):
    class OneCall(AbstractCapability):
        calls = 0

        async def for_run(self, ctx):
            return OneCall() if self.calls == 0 else self

        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            self.calls += 1
            if self.calls > 1:
                raise ToolFailed("one is enough")
            return args

    class ParentOnly(Watch):
        def for_subagent(self, ctx):
            return None

    given = {"capabilities": [OneCall(), parent_only := ParentOnly()]}
    model = delegating({"sub": [Call("pay"), Call("pay"), echo]})
    agent = create_deep_agent(
        model, tools=[named("pay", "paid")], **given if where == "agent" else {}
    )
    result = await agent.run("go", **given if where == "run" else {})
    assert result.output == "paid | one is enough"
    assert list(parent_only.requests) == ["go"]


async def test_children_run_in_parallel_up_to_the_limit():
    working, most, pairs = set(), [], asyncio.Barrier(2)

    async def work(messages):
        working.add(id(messages))
        most.append(len(working))
        await pairs.wait()
        working.remove(id(messages))
        return "ok"

    model = delegating({f"job {n}": [work] for n in range(6)})
    result = await create_deep_agent(model, subagents=SubAgents(max_parallel=2)).run("go")
    assert (result.output, max(most)) == (" | ".join(["ok"] * 6), 2)


async def test_the_deepest_child_is_not_offered_task():
    watch = Watch()
    model = ScriptedModel([task("1"), echo], tasks={"1": [task("2"), echo], "2": ["leaf"]})
    agent = create_deep_agent(model, capabilities=[watch], subagents=SubAgents(max_parallel=1))
    assert (await agent.run("0")).output == "leaf"
    assert ["task" in watch.tools(level) for level in "012"] == [True, True, False]


async def test_a_failing_or_looping_child_leaves_the_others_alone():
    failed = asyncio.Event()

    def fail(_):
        failed.set()
        raise Crash("out of ideas")

    async def outlast(_):
        await failed.wait()
        return "fine"

    model = delegating({"a": [fail], "b": [outlast], "c": [Call("ls")] * 20, " ": []})
    a, b, c, empty = returns(await create_deep_agent(model).run("go"))
    assert (a.outcome, b.content, c.outcome, empty.outcome) == (
        "failed",
        "fine",
        "failed",
        "failed",
    )
    assert "Crash: out of ideas" in a.content
    assert "stuck in a loop" in c.content


def reading(count):
    return [*(Call("ls", path=f"{n}") for n in range(count)), "read"]


async def test_children_share_the_budget_and_go_on_when_it_is_raised(store):
    def agent(budget):
        cost = CostTracking(budget_usd=budget)
        options = {"durable": Durable(store), "model_settings": {"max_tokens": 50}}
        return create_deep_agent(model, cost_tracking=cost, **options), cost

    model = delegating({name: reading(4) for name in "abc"}, model=SONNET)
    poor, cost = agent("0.04")
    with pytest.raises(BudgetExceeded):
        await poor.run("go", run_id="r")
    assert 0 < cost.total_usd <= Decimal("0.04")
    assert any(child.played for child in model.tasks.values())

    rich, cost = agent(5)
    result = await rich.run("go", run_id="r")
    assert result.output == "read | read | read"
    assert [child.played for child in model.tasks.values()] == [[0, 1, 2, 3, 4]] * 3
    assert (cost.spend("r").requests, cost.total_usd) == (17, result.usage.cost)


async def test_a_child_that_spends_its_own_budget_only_fails():
    thrifty = SubAgent("thrifty", "", capabilities=[CostTracking(budget_usd="0.000001")])
    model = ScriptedModel([task("x", agent="thrifty"), echo], tasks={"x": ["no"]}, model=SONNET)
    agent = create_deep_agent(model, subagents=[thrifty], cost_tracking=CostTracking(5))
    assert "BudgetExceeded" in (await agent.run("go")).output


async def test_usage_limits_bind_children():
    model = delegating({"a": reading(9)})
    with pytest.raises(UsageLimitExceeded):
        await create_deep_agent(model).run("go", usage_limits=UsageLimits(request_limit=4))
    assert model.tasks["a"].played == [0, 1, 2]


async def test_a_run_resumes_inside_a_child_after_an_outage(store):
    outage, decided = [ModelConnectionError("m", "no route")], []

    def flaky(messages):
        if outage:
            raise outage.pop()
        return echo(messages)

    class Decides(AbstractCapability):
        id = "decides"

        async def before_run(self, ctx):
            await self.decide(ctx)

        @durable_operation("decide")
        async def decide(self, ctx: RunContext) -> None:
            decided.append(ctx.prompt)

    child = [Call("write", file_path="a", content="kept"), Call("read", file_path="a"), flaky]
    model = delegating({"slow": child, "quick": ["ok"]}, Call("read", file_path="a"))
    capabilities = [Decides(), RetryOnModelErrors(max_attempts=1)]
    agent = create_deep_agent(model, capabilities=capabilities, durable=Durable(store))
    with pytest.raises(ModelConnectionError):
        await agent.run("go", run_id="r")
    result = await agent.run("go", run_id="r")
    assert result.output == "Wrote 4 bytes to a | kept | ok | kept"
    assert [model.tasks[name].played for name in ("slow", "quick")] == [[0, 1, 2, 2], [0]]
    assert sorted(decided) == ["go", "quick", "slow"]
    assert [run.id for run in store.read_sync(runs.recent, 9)] == ["r"]
    found = {
        (r.title, r.parent_step, r.parent_call) for r in store.read_sync(runs.descendants, "r")
    }
    assert found == {("slow", 1, "call_0_0"), ("quick", 1, "call_0_1")}


async def test_replay_keeps_a_childs_failure_and_its_usage():
    model = delegating({"a": [crash_once("late")], "b": reading(1)}, crash_once(Call("ls")))
    agent = create_deep_agent(model, durable=True)
    with pytest.raises(Crash):
        await agent.run("go", run_id="r")
    result = await agent.run("go", run_id="r")
    assert [part.outcome for part in returns(result)][:2] == ["failed", "success"]
    assert (model.tasks["a"].played, result.usage.requests) == ([0], 5)


async def test_a_resumed_child_does_not_restore_files_that_a_sibling_changed_since():
    written, changed = asyncio.Event(), asyncio.Event()

    async def hang(_):
        written.set()
        if not changed.is_set():
            await asyncio.Future()
        return "first"

    async def change(_):
        await written.wait()
        return Call("edit", file_path="f", old_string="old", new_string="new")

    def finish(_):
        changed.set()
        return "second"

    tasks = {"a": [Call("write", file_path="f", content="old"), hang], "b": [change, finish]}
    agent = create_deep_agent(delegating(tasks), durable=True)
    attempt = asyncio.create_task(agent.run("go", run_id="r", deps=DeepAgentDeps()))
    await changed.wait()
    attempt.cancel()
    await asyncio.wait([attempt])
    assert {run.status for run in Store().read_sync(runs.descendants, "r")} <= {
        "interrupted",
        "done",
    }
    deps = DeepAgentDeps()
    await agent.run("go", run_id="r", deps=deps)
    assert deps.backend.files == {"f": b"new"}


async def test_a_child_can_read_what_was_taken_out_of_its_parents_context():
    big = "\n".join(f"line {n}" for n in range(10_000))
    model = ScriptedModel(
        [Call("dump"), task("look"), "ok"],
        tasks={"look": [Call("grep", pattern="line 5000$", path=".backstay"), echo]},
    )
    agent = create_deep_agent(model, tools=[named("dump", big)], eviction_token_limit=500)
    assert "line 5000" in results(await agent.run("go"))[1].splitlines()[0]


async def test_a_child_works_in_a_shared_workspace_without_taking_the_thread():
    workspace = Store().workspace("w", actor="ada")
    child = [Call("write", file_path="plan.md", content="by a child"), "ok"]
    agent = create_deep_agent(
        delegating({"work": child}), capabilities=[ArtifactWorkspace()], durable=True
    )
    session = await Session.start(workspace, thread="t")
    assert (await agent.run("go", deps=session)).output == "ok"
    assert (await workspace.read("plan.md")).text == "by a child"
    assert results(await session.messages()) == ["ok"]


async def test_the_parents_stream_holds_only_its_own_text():
    agent = create_deep_agent(delegating({"a": [["aside", Call("ls")], "found"]}), durable=True)
    async with agent.run_stream("go") as stream:
        assert "".join([text async for text in stream.stream_text(delta=True)]) == "found"


async def test_a_users_tool_takes_the_place_of_ours():
    model = ScriptedModel([[Call("task"), Call("todo")], echo])
    agent = create_deep_agent(model, tools=[named("task", "a"), named("todo", "b")])
    assert (await agent.run("go")).output == "a | b"


async def test_all_defaults_together_take_under_2000_tokens(tmp_path):
    watch = Watch()
    agent = create_deep_agent(
        ScriptedModel(["ok"]), capabilities=[watch, Approvals()], durable=True
    )
    await agent.run("local", deps=DeepAgentDeps(LocalBackend(tmp_path, commands=True)))
    session = await Session.start(Store().workspace("w", actor="ada"), thread="t")
    await agent.run("shared", deps=session, capabilities=[ArtifactWorkspace()])
    assert {"task", "todo", "ask_user", "execute"} <= watch.tools("local").keys()
    assert "propose" in watch.tools("shared")
    for request in watch.requests.values():
        assert tokens.of_setup(request.model_request_parameters) < 2_000


async def test_a_child_keeps_its_script_after_a_fold():
    def fetch(n: int) -> str:
        return f"<{n}> " + "word " * 400

    def is_folded(messages):
        return str("<folded_steps" in str(messages[0]))

    steps = [*(Call("fetch", n=n) for n in range(40)), is_folded]
    model = ScriptedModel([task("dig"), "done"], tasks={"dig": steps})
    result = await create_deep_agent(model, tools=[fetch]).run("go")
    assert (model.played, result.all_messages()[2].parts[0].content) == ([0, 1], "True")
