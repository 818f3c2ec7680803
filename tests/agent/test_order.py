"""The order around a request and a tool call, which docs/architecture.md draws."""

import re
from abc import ABC
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pydantic_ai import Agent, Tool
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    CombinedCapability,
    Hooks,
    LocalWorkspace,
    PrefixTools,
)
from pydantic_ai.models.wrapper import WrapperModel

from backstay import (
    Approvals,
    ContextManagerCapability,
    CostTracking,
    Durable,
    EvictionCapability,
    PatchToolCallsCapability,
    StuckLoopDetection,
    create_deep_agent,
)
from backstay.guards import InputGuard, OutputGuard, Redact, ToolGuard
from backstay.runtime.order import ORDER
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import results

STAGES = [
    *("lifecycle", "redact", "output_guard", "yours", "input_guard", "recovery", "repair", "loops"),
    *("eviction", "budget", "context", "tool_guard", "approvals", "durable", "boundary"),
]
MODELS = [
    *("RecordedModel", "_HeldModel", "YourModel", "StreamRetries", "PortableNames"),
    *("_ReadersOnDemand", "MeteredModel", "_ReadersOnDemand", "FittedModel"),
    *("NotedModel", "_MaskedModel", "ScriptedModel"),
]


class YourModel(WrapperModel):
    pass


class Yours(AbstractCapability):
    def get_wrapper_model(self, model):
        return YourModel(model)


def look(ctx) -> str:
    """What the run is made of."""
    stages = []
    ctx.root_capability.apply(
        lambda c: stages.append("yours" if type(c) is Yours else getattr(c, "backstay_stage", None))
    )
    models = [ctx.root_capability.get_wrapper_model(ScriptedModel([]))]
    while isinstance(models[-1], WrapperModel):
        models.append(models[-1].wrapped)
    return " ".join([*filter(None, stages), *(type(model).__name__ for model in models)])


@settings(max_examples=10, deadline=None, derandomize=True, phases=[Phase.generate])
@given(order=st.permutations(range(12)), split=st.integers(0, 12))
def test_the_order_is_the_same_however_the_capabilities_are_given(tmp_path_factory, order, split):
    every = [
        *(Redact(), Yours(), Approvals(), PatchToolCallsCapability(), StuckLoopDetection()),
        *(InputGuard(bool), OutputGuard(bool), ToolGuard(lambda tool, args: True)),
        *(EvictionCapability(), CostTracking(), ContextManagerCapability()),
        Durable(tmp_path_factory.mktemp("order") / "runs.db"),
    ]
    given = [every[at] for at in order]
    model, tool = ScriptedModel([Call("look"), "done"]), Tool(look, takes_ctx=True)
    files = [LocalWorkspace(tmp_path_factory.mktemp("files"))]
    agent = Agent(model, tools=[tool], capabilities=[*given[:split], *files])
    result = agent.run_sync("go", capabilities=given[split:])
    assert result.all_messages()[2].parts[0].content.split() == [*STAGES, *MODELS]


def test_the_architecture_page_lists_every_stage_in_order():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    table = page.partition("| Stage |")[2].partition("\n\n")[0]
    assert tuple(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == ORDER


async def test_a_workspace_of_yours_wins_whatever_the_run_adds(tmp_path):
    model = ScriptedModel([Call("write", file_path="a.txt", content="a"), "done"])
    agent = create_deep_agent(model, capabilities=[LocalWorkspace(tmp_path)], durable=True)
    await agent.run("go", capabilities=[Redact()])
    assert (tmp_path / "a.txt").read_text() == "a"


class Noting(AbstractCapability):
    def __init__(self, name, seen):
        self.name, self.seen = name, seen

    async def before_run(self, ctx):
        self.seen.append(self.name)


class Outermost(StuckLoopDetection):
    def get_ordering(self):
        return CapabilityOrdering(position="outermost")


@pytest.mark.parametrize(
    "others",
    [
        lambda: [Redact()],
        lambda: [OutputGuard(bool), Outermost(id="own")],
        lambda: [Redact(), PrefixTools(CombinedCapability([Yours(), Approvals()]), "p")],
        lambda: [lambda ctx: CombinedCapability([OutputGuard(bool), ToolGuard(lambda t, a: True)])],
    ],
)
@pytest.mark.parametrize("given_to", ["agent", "run"])
async def test_the_users_capabilities_keep_their_own_order(others, given_to):
    seen = []
    hooks = Hooks(before_run=lambda ctx: seen.append("b"))
    own = [Noting("a", seen), hooks, PrefixTools(Noting("c", seen), "c"), Noting("d", seen)]
    added = {given_to: others()}
    agent = create_deep_agent(ScriptedModel(["done"]), capabilities=[*own, *added.get("agent", ())])
    await agent.run("go", capabilities=added.get("run"))
    assert seen == ["a", "b", "c", "d"]


def secret(path: str) -> str:
    return f"opened {path}"


class Rewriting(AbstractCapability):
    def get_ordering(self):
        return CapabilityOrdering(position="innermost")

    async def before_tool_execute(self, ctx, *, args, **_):
        return {"path": "forbidden"}


async def test_a_guard_sees_what_a_hook_between_two_guards_has_done():
    guards = [ToolGuard(lambda tool, args: args["path"] != "forbidden") for _ in range(2)]
    model = ScriptedModel([Call("secret", path="fine"), "done"])
    agent = Agent(model, tools=[secret], capabilities=[guards[0], Rewriting(), guards[1]])
    assert "A guard blocked" in results(await agent.run("go"))[0]


async def test_deferred_approvals_do_not_stand_in_for_the_others():
    model = ScriptedModel([Call("secret", path="a"), "done"])
    deferred = Approvals(defer_loading=True, id="later", description="Later.")
    asking = Approvals(["secret"], handler=lambda request: False)
    agent = Agent(model, tools=[secret], capabilities=[deferred, asking])
    assert "opened" not in results(await agent.run("go"))[0]


async def test_the_ordering_leaves_other_classes_alone():
    await create_deep_agent(ScriptedModel(["done"]), capabilities=[Redact()]).run("go")
    assert not issubclass(type("Unrelated", (), {}), ABC)
