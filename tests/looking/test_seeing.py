"""`show --step`, `--request` and `--grep`."""

import json
from dataclasses import dataclass

import pytest
from pydantic_ai import BinaryContent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ToolReturnPart
from pydantic_ai.models.fallback import FallbackModel

from backstay import (
    ContextManagerCapability,
    CostTracking,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    create_deep_agent,
)
from backstay.cli.exits import UsageError
from backstay.core.errors import UnknownStep
from backstay.guards import OutputGuard, Redact, Verdict
from backstay.store import journal, timeline
from backstay.testing import Call, ScriptedModel
from tests.looking.support import build, page, parts_of, said, shown, write
from tests.support import leaks
from tests.support.helpers import Crash, crash_once, drain
from tests.support.provider import Fault


def huge() -> str:
    return "".join(f"row {n}\n" for n in range(30_000))


def secret() -> str:
    return f"the key is {leaks.SECRET}"


def texts_in(content):
    """The texts of a message on the wire, in either protocol."""
    if isinstance(content, str):
        yield content
    for block in content if isinstance(content, list) else ():
        if "input" in block:
            yield block["input"]
        else:
            yield from texts_in(block.get("text") or block.get("content"))


def on_the_wire(body):
    for message in body["messages"]:
        if message["role"] not in ("system", "developer"):
            yield from texts_in(message.get("content"))
            yield from (
                json.loads(c["function"]["arguments"]) for c in message.get("tool_calls", ())
            )


def as_recorded(request):
    for part in parts_of(request):
        content = None if part["part_kind"] == "system-prompt" else part.get("content")
        if part["part_kind"] == "tool-call":
            yield timeline.parsed(part["args"])
        for item in content if isinstance(content, list) else [content]:
            if item and not (isinstance(item, dict) and item["kind"] == "cache-point"):
                yield timeline.text_of(item)


@pytest.mark.parametrize(("protocol", "streams"), [("anthropic", True), ("openai", False)])
async def test_each_request_is_what_the_server_received(local, provider, protocol, streams):
    pages = [Call("page", n=n) for n in range(9)]
    provider.script = [Call("secret"), ["Looking.", Call("huge")], *pages, "Done."]
    provider.faults.extend([None, Fault(429, {"retry-after": "0"})])
    agent = create_deep_agent(
        provider.model(protocol),
        tools=[page, huge, secret],
        instructions=f"Never say {leaks.SECRET}.",
        capabilities=[Redact([leaks.SECRET]), CostTracking(50)],
        context_manager=ContextManagerCapability(context_window=5_000, keep_steps=2),
        durable=Durable(local),
    )
    await agent.run("Read all.", run_id="r", event_stream_handler=drain if streams else None)
    assert "Folded" in said(local, "show", "r")
    served = [exchange for exchange in provider.exchanges if exchange.turn is not None]
    assert len(served) == 12
    for step, exchange in enumerate(served, 1):
        request, body = shown(local, "r", "--step", step, "--request"), exchange.body
        assert list(as_recorded(request)) == list(on_the_wire(body)), step
        tools = [tool.get("function", tool) for tool in body["tools"]]
        assert [(t["name"], t.get("description", "")) for t in request["tools"]] == [
            (t["name"], t.get("description", "")) for t in tools
        ]
        prompts = [part for part in parts_of(request) if part["part_kind"] == "system-prompt"]
        system = "\n".join(texts_in(body.get("system", ""))) + "".join(
            m["content"] for m in body["messages"] if m["role"] in ("system", "developer")
        )
        assert all(part["content"] in system for part in (*request["instructions"], *prompts))
        limit = body.get("max_tokens") or body["max_completion_tokens"]
        assert request["settings"]["max_tokens"] == limit
        shares = [*request["instructions"], *request["tools"], *parts_of(request)]
        usage = exchange.usage
        assert sum(p["tokens"] for p in shares) == usage.uncached + usage.read + usage.written
    assert not leaks.holds(leaks.raw(local))
    assert shown(local, "r", "--step", 2)["calls"][0]["result"] == huge()
    assert shown(local, "r")["timeline"][1]["calls"][0]["result"] == huge()
    assert "row 29999" in said(local, "show", "r", "--step", 2)
    printed = said(local, "show", "r", "--step", 3, "--request")
    assert "tool-return huge (" in printed
    assert "row 15000" not in printed


@dataclass
class Blanks(AbstractCapability):
    """Changes an old result in place, deep inside it."""

    async def before_model_request(self, ctx, request_context):
        if ctx.run_step == 3:
            parts = (p for m in request_context.messages for p in m.parts)
            next(p for p in parts if isinstance(p, ToolReturnPart)).content["rows"][0] = "gone"
        return request_context


async def test_what_a_hook_changes_in_place_is_seen(local):
    def rows():
        return {"rows": ["x" * 300]}

    script = [Call("rows"), Call("page", n=1), "done"]
    await build(local, script, tools=[rows, page], capabilities=[Blanks()]).run("go", run_id="r")
    seen = [parts_of(shown(local, "r", "--step", n, "--request"))[2]["content"] for n in (2, 3)]
    assert seen == [rows(), {"rows": ["gone"]}]


async def test_a_step_adds_little_to_the_store_also_after_a_resume(local):
    script = [*(Call("page", n=n) for n in range(6)), crash_once(Call("page", n=6)), "done"]
    agent = build(local, script, tools=[page])
    with pytest.raises(Crash):
        await agent.run("go", run_id="r")
    await agent.run("go", run_id="r")
    entries = [e for e in await local.read(journal.load, "r") if e.kind == "model"]
    assert max(len(json.dumps(e.content()["sent"])) for e in entries[1:]) < 500
    results = [p["content"] for p in parts_of(shown(local, "r", "--step", 8, "--request"))[2::2]]
    assert results == [page(n) for n in range(7)]


async def test_the_request_that_a_run_failed_on_is_kept(local, provider):
    provider.script = [Call("page", n=1)]
    provider.faults.extend([None, Fault(400)])
    agent = create_deep_agent(provider.model(), tools=[page], durable=Durable(local))
    with pytest.raises(ModelHTTPError):
        await agent.run("go", run_id="r")
    request = shown(local, "r", "--step", 2, "--request")
    assert not request["is_answered"]
    assert list(as_recorded(request)) == list(on_the_wire(provider.exchanges[-1].body))


async def test_the_model_that_answered_is_named_and_no_header_is_kept(local):
    def down(_):
        raise ModelHTTPError(500, "first")

    model = FallbackModel(
        ScriptedModel([down], model="a:first"), ScriptedModel(["ok"], model="b:second")
    )
    settings = {"temperature": 0.5, "extra_headers": {"X-Org": leaks.SECRET}}
    await create_deep_agent(model, model_settings=settings, durable=Durable(local)).run(
        "go", run_id="r"
    )
    request = shown(local, "r", "--step", 1, "--request")
    assert (request["model"], request["settings"]["temperature"]) == ("b:second", 0.5)
    assert not leaks.holds(leaks.raw(local))


async def test_what_a_guard_withheld_is_in_no_request_or_export(local):
    guard = OutputGuard(
        lambda text: Verdict.retry("No.") if "forbidden" in text else Verdict.allow()
    )
    script = [["forbidden aside", Call("page", n=1)], "forbidden answer", "fine"]
    await build(local, script, tools=[page], capabilities=[guard]).run("go", run_id="r")
    printed = said(local, "show", "r", "--step", 3, "--request")
    assert "[withheld]" in printed
    assert "forbidden" not in printed + said(local, "export", "r")


async def test_grep_finds_text_and_changed_files_also_in_subagents(local, tmp_path):
    def picture():
        return BinaryContent(b"\x89PNG" * 50, media_type="application/pdf")

    script = [
        Call("huge"),
        write("notes/a.md", "x"),
        Call("task", prompt="dig"),
        Call("picture"),
        "ok",
    ]
    agent = build(
        local, script, tools=[huge, picture], tasks={"dig": [write("b.md", "Row 29999!"), "dug"]}
    )
    await agent.run("go", run_id="r", deps=DeepAgentDeps(LocalBackend(tmp_path)))
    found = shown(local, "r", "--grep", "ROW 29999")
    assert [(m["run"] == "r", m["step"], m["lines"]) for m in found] == [
        (True, 1, ["row 29999"]),
        (False, 1, ["Row 29999!"]),
    ]
    changed = [
        (m["step"], m["changed"]) for m in shown(local, "r", "--grep", ".md") if m["run"] == "r"
    ]
    assert changed == [(2, ["notes/a.md"]), (3, ["b.md"])]
    assert shown(local, "r", "--grep", "(no such .*") == []
    assert "[application/pdf, 200 bytes" in said(local, "show", "r", "--step", 4)
    [child] = shown(local, "r", "--step", 3)["calls"][0]["subagents"]
    assert parts_of(shown(local, child, "--step", 1, "--request"))[0]["content"] == "dig"


async def test_a_step_that_does_not_exist_is_named(local):
    await build(local, ["done"]).run("go", run_id="r")
    for step in (0, -1, 2, 10**30):
        for more in ([], ["--request"]):
            with pytest.raises(UnknownStep, match=f"no step {step}. Its steps are 1 to 1"):
                said(local, "show", "r", "--step", step, *more)
    with pytest.raises(UsageError, match="needs --step"):
        said(local, "show", "r", "--request")
