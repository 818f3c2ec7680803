"""pydantic-ai's AG-UI adapter in front of a deep agent, spoken to as a browser would."""

import json
from contextlib import ExitStack

import pytest
from pydantic_ai import DeferredToolRequests
from pydantic_ai.ui.ag_ui import AGUIAdapter
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.testclient import TestClient

from backstay import (
    Approvals,
    CostTracking,
    DeepAgentDeps,
    LocalBackend,
    create_deep_agent,
)
from backstay.guards import Redact
from backstay.testing import Call
from tests.support.helpers import command
from tests.support.provider import Fault
from tests.support.wire import Thought

either = pytest.mark.parametrize("durable", [False, True])


class Browser:
    """Keeps the thread from the events that it is sent, and sends it back whole."""

    def __init__(self, agent, folder, stack):
        async def endpoint(request):
            adapter = await AGUIAdapter.from_request(request, agent=agent)
            deps = DeepAgentDeps(LocalBackend(folder))
            events = adapter.run_stream(deps=deps, run_id=adapter.run_input.run_id)
            return adapter.streaming_response(events)

        app = Starlette(routes=[Route("/", endpoint, methods=["POST"])])
        self._client = stack.enter_context(TestClient(app))  # one event loop, as a server has
        self.messages, self.events = [], []

    def say(self, text, run, **extra):
        if text:
            self.messages.append({"id": f"u{run}", "role": "user", "content": text})
        return self.send(run, **extra)

    def send(self, run, **extra):
        body = {"threadId": "t", "runId": run, "messages": self.messages, "state": None}
        body |= {"tools": [], "context": [], "forwardedProps": {}, **extra}
        lines = self._client.post("/", json=body).text.splitlines()
        self.events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
        if self.events[-1]["type"] == "RUN_FINISHED":
            self._keep()
        return self.events[-1]

    def of(self, kind, field):
        return [event[field] for event in self.events if event["type"] == kind]

    def _keep(self):
        said, calls = {}, {}

        def message(name):
            if name not in said:
                said[name] = {"id": name, "role": "assistant", "content": "", "toolCalls": []}
                self.messages.append(said[name])
            return said[name]

        for event in self.events:
            call = event.get("toolCallId")
            match event["type"]:
                case "TEXT_MESSAGE_CONTENT":
                    message(event["messageId"])["content"] += event["delta"]
                case "TOOL_CALL_START":
                    calls[call] = {"name": event["toolCallName"], "arguments": ""}
                    made = {"id": call, "type": "function", "function": calls[call]}
                    message(event["parentMessageId"])["toolCalls"].append(made)
                case "TOOL_CALL_ARGS":
                    calls[call]["arguments"] += event["delta"]
                case "TOOL_CALL_RESULT":
                    result = {"role": "tool", "toolCallId": call, "content": event["content"]}
                    self.messages.append({"id": event["messageId"], **result})


@pytest.fixture
def browse(tmp_path):
    with ExitStack() as stack:
        yield lambda agent: Browser(agent, tmp_path, stack)


def fetch(lines: int) -> str:
    return "the key is hunter2-hunter2\n" * lines


@either
def test_turns_stream_masked_and_a_returned_history_stays_small(
    provider, browse, tmp_path, durable
):
    provider.play(
        [
            [Thought("Look."), "Looking.", Call("fetch", lines=9_000)],
            Call("write", file_path="a", content="one"),
            "First answer.",
            Call("write", file_path="a", content="two"),
            "Second answer.",
        ]
    )
    agent = create_deep_agent(
        provider.model(), tools=[fetch], capabilities=[Redact("hunter2-hunter2")], durable=durable
    )
    browser = browse(agent)
    assert browser.say("go", "r1")["type"] == "RUN_FINISHED"
    assert "".join(browser.of("TEXT_MESSAGE_CONTENT", "delta")) == "Looking.First answer."
    assert "hunter2" not in json.dumps(browser.events)
    assert browser.say("more", "r2")["type"] == "RUN_FINISHED"

    assert (provider.refusals, provider.served) == ([], [0, 1, 2, 3, 4])
    assert (tmp_path / "a").read_text() == "two"
    assert max(exchange.usage.input for exchange in provider.exchanges) < 10_000


def test_sending_a_run_again_resumes_it(provider, browse, tmp_path):
    def edit(_):
        provider.faults.append(Fault(401))
        return ["Adding.", Call("edit", file_path="a", old_string="x", new_string="xx")]

    (tmp_path / "a").write_text("x")
    provider.play([edit, "Added."])
    browser = browse(create_deep_agent(provider.model(), durable=True))
    assert browser.say("Add an x.", "r")["type"] == "RUN_ERROR"
    assert "Add an x." in command("runs").output
    assert browser.send("r")["type"] == "RUN_FINISHED"
    assert "".join(browser.of("TEXT_MESSAGE_CONTENT", "delta")) == "Adding.Added."
    assert browser.of("TOOL_CALL_START", "toolCallName") == ["edit"]
    assert (provider.served, (tmp_path / "a").read_text()) == ([0, 1], "xx")


@either
def test_an_approval_is_an_interrupt(provider, browse, tmp_path, durable):
    provider.play([Call("write", file_path="a", content="hi"), "Written."])
    agent = create_deep_agent(
        provider.model(),
        capabilities=[Approvals("write")],
        output_type=[str, DeferredToolRequests],
        durable=durable,
    )
    browser = browse(agent)
    [interrupt] = browser.say("go", "r1")["outcome"]["interrupts"]
    assert not (tmp_path / "a").exists()
    answer = {"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}
    assert browser.send("r2", resume=[answer])["type"] == "RUN_FINISHED"
    assert ((tmp_path / "a").read_text(), provider.served) == ("hi", [0, 1])
    assert "Nothing waits" in command("pending").output
    if durable:
        assert "Continued as run r2" in command("show", "r1", "--json").output
        (tmp_path / "a").unlink()
        browser.messages[1:] = []
        browser.send("r1")
        assert not (tmp_path / "a").exists()


@either
def test_a_tool_of_the_front_end(provider, browse, durable):
    provider.play([Call("pick"), "Blue it is."])
    browser = browse(create_deep_agent(provider.model(), durable=durable))
    tools = [{"name": "pick", "description": "Pick.", "parameters": {"type": "object"}}]
    assert browser.say("go", "r1", tools=tools)["type"] == "RUN_FINISHED"
    [call] = browser.of("TOOL_CALL_START", "toolCallId")
    browser.messages.append({"id": "x", "role": "tool", "toolCallId": call, "content": "blue"})
    browser.send("r2", tools=tools)
    assert "".join(browser.of("TEXT_MESSAGE_CONTENT", "delta")) == "Blue it is."
    assert provider.refusals == []


def test_a_spent_budget_is_a_run_error(provider, browse):
    agent = create_deep_agent(provider.model(), cost_tracking=CostTracking("0.001"))
    ending = browse(agent).say("go", "r")
    assert ending["type"] == "RUN_ERROR"
    assert "budget" in ending["message"]
