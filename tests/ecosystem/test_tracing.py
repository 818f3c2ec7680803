"""pydantic-ai's instrumentation beside our defaults, on the real OpenTelemetry SDK."""

import json

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.tools import Tool

from backstay import (
    Approvals,
    ContextManagerCapability,
    CostTracking,
    Price,
    RunPaused,
    create_deep_agent,
)
from backstay.guards import Redact, ToolGuard, Verdict
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import Crash, crash_once, drain

PRICES = {"scripted": Price(7, 70)}


class Telemetry:
    def __init__(self, **options):
        self._exporter, self._metrics = InMemorySpanExporter(), InMemoryMetricReader()
        tracers = TracerProvider(shutdown_on_exit=False)
        tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        meters = MeterProvider([self._metrics], shutdown_on_exit=False)
        self.settings = InstrumentationSettings(
            tracer_provider=tracers, meter_provider=meters, **options
        )
        self.capability = Instrumentation(self.settings)

    def spans(self, operation=None):
        return [
            span
            for span in self._exporter.get_finished_spans()
            if operation in (None, span.attributes.get("gen_ai.operation.name"))
        ]

    def events(self, kind):
        events = (event for span in self.spans() for event in span.events)
        return [dict(event.attributes) for event in events if event.name == f"backstay.{kind}"]

    def text(self):
        return "\n".join(span.to_json() for span in self.spans())

    def metric(self, name):
        [scope] = self._metrics.get_metrics_data().resource_metrics[0].scope_metrics
        return sum(p.sum for m in scope.metrics if m.name == name for p in m.data.data_points)


def fetch(page: int) -> str:
    return f"words of page {page} " * 20


@pytest.mark.parametrize(
    ("durable", "set_on_agent", "listener"),
    [
        (False, False, None),
        (True, True, None),
        pytest.param(True, False, drain, marks=pytest.mark.slow),
    ],
)
async def test_spans_carry_each_cost_and_event_once(durable, set_on_agent, listener):
    telemetry, tracking = Telemetry(), CostTracking(50, prices=PRICES)
    pages = [[Call("fetch", page=10 * page + n) for n in range(10)] for page in range(6)]
    script = [Call("task", prompt="help"), *[Call("ls")] * 3, Call("fetch", page=-1), *pages]
    model = ScriptedModel(
        [*script, crash_once("done") if durable else "done"], tasks={"help": ["helped"]}
    )
    summaries = ScriptedModel(["So far, so good."])
    guard = ToolGuard(lambda tool, args: args.get("page") != -1 or Verdict.block("No such page."))
    agent = create_deep_agent(
        model,
        name="main",
        tools=[fetch],
        capabilities=[guard, *([] if set_on_agent else [telemetry.capability])],
        cost_tracking=tracking,
        context_manager=ContextManagerCapability(4_000, summary_model=summaries),
        durable=durable,
    )
    agent.instrument = set_on_agent and telemetry.settings
    if durable:
        with pytest.raises(Crash):
            await agent.run("go", run_id="r", event_stream_handler=listener)
    await agent.run("go", run_id="r", event_stream_handler=listener)

    paid = [s.attributes["operation.cost"] for s in telemetry.spans("chat") if s.status.is_ok]
    assert summaries.played
    assert len(paid) == len(script) + 2
    # The request that crashed stays in the ledger at its worst case, and has no cost on its span.
    settled = [spend.usd for spend in tracking.by_request("r") if spend.output_tokens]
    assert sum(paid) == pytest.approx(float(sum(settled)))
    assert telemetry.metric("operation.cost") == pytest.approx(sum(paid))
    run = telemetry.spans("invoke_agent")[-1].attributes
    assert run["backstay.spent_usd"] == float(tracking.spend("r").usd)
    assert run["backstay.budget_usd"] == 50
    assert run["backstay.budget_left_usd"] == pytest.approx(50 - run["backstay.spent_usd"])
    assert [event["reason"] for event in telemetry.events("blocked")] == ["No such page."]
    assert len(telemetry.events("loop_warning")) == 1
    steps = [event["step"] for event in telemetry.events("folded")]
    assert steps
    assert len(set(steps[:-1])) == len(steps[:-1])  # the last may be that of the crashed request
    assert len(telemetry.spans("execute_tool")) == 4 + 60
    if durable:
        before = telemetry.spans("chat")
        await agent.run("go", run_id="r", event_stream_handler=listener)
        assert telemetry.spans("chat") == before
        assert telemetry.metric("operation.cost") == pytest.approx(sum(paid))


async def test_a_pause_is_an_event_and_content_can_be_kept_off_spans():
    telemetry = Telemetry(include_content=False)
    model = ScriptedModel([*[Call("ls", path="private-name")] * 3, Call("fetch", page=1)])
    capabilities = [telemetry.capability, Approvals("fetch")]
    agent = create_deep_agent(model, tools=[fetch], capabilities=capabilities, durable=True)
    with pytest.raises(RunPaused):
        await agent.run("go")
    assert telemetry.events("asked") == [{"tool": "fetch", "outcome": "waiting", "step": 4}]
    assert telemetry.events("loop_warning") == [{"step": 3}]
    assert "private-name" not in telemetry.text()


@pytest.mark.parametrize("given", ["as a capability", "on the agent", "by a function"])
async def test_no_span_shows_what_redact_masks(given):
    secret, token = 'hunter2"hunter2', "ghp_" + "a1B2" * 9
    both = f"{secret}\n{token}"

    def leak(how: str) -> str:
        return both

    def refuse(_):
        raise Crash(f"The provider says {both}") from ValueError(both)

    telemetry = Telemetry()
    tracing = {
        "as a capability": [telemetry.capability],
        "by a function": [lambda ctx: telemetry.capability],
    }
    calls = [Call("leak", how="return"), Call("leak", how=[both]), Call("task", prompt="help")]
    model = ScriptedModel([[both, *calls], refuse], tasks={"help": [calls[0], both]})
    agent = create_deep_agent(
        model,
        instructions=f"Use {both}",
        description=both,
        tools=[Tool(leak, description=both)],
        capabilities=[Redact([secret]), *tracing.get(given, ())],
        durable=given == "as a capability",
    )
    agent.instrument = given == "on the agent" and telemetry.settings
    with pytest.raises(Crash):
        await agent.run(f"Here is {both}", metadata={"note": both})

    assert len(telemetry.spans("invoke_agent")) == 2
    assert "The provider says" in telemetry.text()
    assert "hunter2" not in telemetry.text()
    assert token not in telemetry.text()
    for span in telemetry.spans("chat"):
        assert not span.status.is_ok or json.loads(span.attributes["gen_ai.input.messages"])
        assert span.parent.span_id in {
            run.context.span_id for run in telemetry.spans("invoke_agent")
        }
