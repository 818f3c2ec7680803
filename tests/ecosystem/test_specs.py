"""Spec files that name our capabilities."""

import json
from dataclasses import dataclass
from decimal import Decimal

import pytest
from pydantic_ai import Agent, AgentSpec, Tool
from pydantic_ai.capabilities import AbstractCapability

from backstay import (
    BudgetExceeded,
    CostTracking,
    InvalidConfig,
    RunPaused,
    StuckLoopDetection,
    StuckLoopError,
    capability_types,
    create_deep_agent,
)
from backstay.capabilities import specs
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import Crash, backstay, crash_once, results

SPEC = """\
instructions: Sois brève.
capabilities:
  - CostTracking: {budget_usd: 2.5, prices: {scripted: {input: 1, output: 5}}}
  - StuckLoopDetection: {warn_after: 9, stop_after: 10}
  - EvictionCapability: 300
  - ContextManagerCapability: {keep_steps: 20}
  - PatchToolCallsCapability
  - Planning
  - SubAgents: {agents: [{name: critic, description: Finds faults.}]}
  - Redact: {env: [SHOP_KEY]}
  - Approvals: {ask: [pay]}
  - Durable
"""


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "hunter2-hunter2")
    (path := tmp_path / "agent.yaml").write_text(SPEC, encoding="utf-8")
    return path


def deep(spec, model, **options):
    return create_deep_agent(model, spec=spec, **options)


def plain(spec, model, **options):
    return Agent.from_file(spec, model=model, custom_capability_types=capability_types(), **options)


@pytest.mark.parametrize("build", [deep, plain])
async def test_each_named_capability_works_as_configured_across_a_resume(spec, build):
    fetched = []

    def fetch(lines: int) -> str:
        fetched.append(lines)
        return "the key is hunter2-hunter2\n" * lines

    def pay() -> None:
        raise AssertionError("nobody approved")

    shown = []
    script = [
        *[Call("fetch", lines=1)] * 8,  # the default would stop this loop
        Call("fetch", lines=200),
        Call("task", prompt="judge", agent="critic"),
        crash_once(Call("todo", steps=[])),
        lambda messages: shown.extend(results(messages)) or Call("pay"),
    ]
    model = ScriptedModel(script, tasks={"judge": ["fine"]})
    with pytest.raises(Crash):
        await build(spec, model, tools=[fetch, pay]).run("go", run_id="r")
    with pytest.raises(RunPaused):
        await build(spec, model, tools=[fetch, pay]).run("go", run_id="r")

    assert fetched == [1] * 8 + [200]
    assert "hunter2" not in str(shown)
    assert ".backstay/" in shown[8]
    assert shown[9] == "fine"


async def test_a_budget_in_a_spec_is_kept():
    tracking = {"budget_usd": "0.0001", "prices": {"scripted": {"input": 1, "output": 5}}}
    agent = deep({"capabilities": [{"CostTracking": tracking}]}, ScriptedModel(["hi"]))
    with pytest.raises(BudgetExceeded) as raised:
        await agent.run("go")
    assert raised.value.budget_usd == Decimal("0.0001")
    with pytest.raises(ValueError, match="one CostTracking"):
        deep({"capabilities": ["CostTracking"]}, "test", cost_tracking=CostTracking(1))


async def test_a_users_subclass_replaces_the_default_too():
    @dataclass
    class Patient(StuckLoopDetection):
        stop_after: int = 9

    model = ScriptedModel([Call("ls")] * 20)
    agent = deep({"capabilities": ["Patient"]}, model, custom_capability_types=[Patient])
    with pytest.raises(StuckLoopError, match="9 times"):
        await agent.run("go")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_spec_file_as_windows_saves_it(spec, encoding):
    spec.write_bytes(SPEC.replace("\n", "\r\n").encode(encoding))
    model = ScriptedModel([lambda sent: sent[-1].instructions])
    result = await deep(spec, model, tools=[Tool(lambda: "paid", name="pay")]).run("go")
    assert result.output.startswith("Sois brève.")


@pytest.mark.parametrize(
    ("text", "error", "cause"),
    [
        ("capabilites: [CostTracking]", InvalidConfig, "capabilites"),
        ("capabilities: [", InvalidConfig, "line 1"),
        ("# nothing yet", InvalidConfig, "It is empty"),
        ("capabilities: [CostTracking]\ncapabilities: []", InvalidConfig, "given twice"),
        ('{"metadata": {"a": 1, "a": 2}}', InvalidConfig, "'a' is given twice"),
        ("```yaml\nname: a\n```", InvalidConfig, "``` lines"),
        ('// mine\n{"name": "a"}', InvalidConfig, "// comment"),
        ("name:\xa0a\nretries: 2", InvalidConfig, "no-break space"),
        ("model_settings: {temperature: n/a}", InvalidConfig, "temperature: .* valid number"),
        pytest.param('{"metadata": ' + "[" * 100_000, InvalidConfig, "too deeply", id="deep"),
        ("capabilities: [CostTraking]", ValueError, "Valid choices.*CostTracking"),
        ("capabilities: [CostTracking: {budget: 1}]", ValueError, "budget"),
        ("capabilities: [Redact: {env: [NOT_SET]}]", ValueError, "not set"),
    ],
)
def test_a_faulty_spec_is_refused_with_its_cause(spec, text, error, cause):
    spec.write_text(text)
    with pytest.raises(error, match=cause):
        deep(spec, "test")


def test_editors_get_a_schema():
    schema = json.dumps(AgentSpec.model_json_schema_with_capabilities(capability_types()))
    assert all(kind.__name__ in schema for kind in capability_types())
    assert "budget_usd" in schema


@pytest.mark.slow
def test_the_command_runs_and_resumes_a_spec(spec, provider, tmp_path):
    spec.write_text(SPEC.replace("2.5", "0.001").replace("[pay]", "[write]"), encoding="utf-8")
    (tmp_path / "key.txt").write_text("hunter2-hunter2")
    provider.play([Call("read", file_path="key.txt"), Call("write", file_path="a", content="b")])
    options = {"env": provider.env(), "cwd": tmp_path}

    stopped = backstay("run", "go", "--id", "r", "--spec", spec, **options)
    assert "budget of $0.001" in stopped.stderr
    assert provider.served == []

    paused = backstay("resume", "r", "--budget", "1", **options)
    assert provider.served == [0, 1]
    assert "approve" in paused.stdout + paused.stderr
    assert not (tmp_path / "a").exists()
    assert "hunter2" not in json.dumps(provider.exchanges[-1].body)


def test_an_oversized_spec_is_refused(tmp_path):
    with (tmp_path / "agent.yaml").open("wb") as file:
        file.truncate(10**9)
    with pytest.raises(ValueError, match="over the limit"):
        create_deep_agent(spec=tmp_path / "agent.yaml")


def test_numbers_in_model_settings_are_numbers():
    spec = specs.parse("model_settings: {temperature: 1e-1, max_tokens: '900', other: '1'}")
    assert spec.model_settings == {"temperature": 0.1, "max_tokens": 900, "other": "1"}


@dataclass
class Paced(AbstractCapability):
    pauses: list[float]
    label: str | int = ""


def test_a_quoted_number_is_a_number_wherever_text_is_not_wanted():
    def spec_with(n):
        settings = {
            "max_tokens": n(10_000, "1e4"),
            "timeout": n(2.5),
            "parallel_tool_calls": n(False, "false"),
            "logit_bias": {"50": n(-1)},
            "stop_sequences": ["1"],
            "anthropic_thinking": {"type": "enabled", "budget_tokens": n(2048)},
            "openai_top_logprobs": n(2),
            "extra_headers": {"X-Try": "1"},
        }
        child = {"name": "7", "description": "1", "model_settings": settings}
        return {
            "model_settings": settings,
            "retries": {"tools": n(4)},
            "tool_timeout": n(1.5),
            "metadata": {"n": "1"},
            "capabilities": [
                {"EvictionCapability": n(300)},
                {"StuckLoopDetection": {"warn_after": n(9), "stop_after": n(10, " 10.0")}},
                {"ContextManagerCapability": {"keep_steps": n(20)}},
                {"Approvals": {"ask": ["1"], "expires_after": n(60.0), "questions": n(False)}},
                {"CostTracking": {"budget_usd": "0.10", "account": "7"}},
                {"SubAgents": {"agents": [child], "max_depth": n(2)}},
                {"WebSearch": {"max_uses": n(3)}},
                {"Paced": {"pauses": [n(0.5)], "label": "5"}},
            ],
        }

    quoted = spec_with(lambda number, text=None: text or str(number))
    assert specs.load(quoted, [Paced]) == AgentSpec(**spec_with(lambda number, text=None: number))
    deep(quoted | {"capabilities": quoted["capabilities"][:-1]}, "test")
    nested = {"PrefixTools": {"prefix": "a", "capability": {"SubAgents": {"max_depth": "2"}}}}
    deep({"capabilities": [nested]}, "test", subagents=False)
    with pytest.raises(ValueError, match="EvictionCapability"):
        deep({"capabilities": [{"EvictionCapability": "1.5"}]}, "test")
