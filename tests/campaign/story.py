"""The run that suffers the faults: its agent, and the provider that scripts its model."""

import json
import re

from pydantic_ai import Tool
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.tools import ToolAnnotations

from backstay import (
    Approvals,
    ArtifactWorkspace,
    ContextManagerCapability,
    CostTracking,
    Durable,
    Session,
    SkipOldEvents,
    SubAgents,
    create_deep_agent,
)
from backstay.core import limits
from backstay.core.codec import digest
from backstay.guards import Redact
from backstay.testing import Call
from tests.support.leaks import SECRET
from tests.support.provider import Provider
from tests.support.wire import Reply

RUN, WORKSPACE, THREAD = "launch", "launch", "t1"
PROMPT = f"Job main. The password is {SECRET}"
PLAN = f"alice:\npassword: {SECRET}\ndraft:\nnorth:\nmain:\n"
WINDOW = 4_000
PLAINLY, STREAMING, IN_FULL = "plainly", "streaming", "streaming every step"
"""The ways to make an attempt. The last neither writes checkpoints nor leaps to them."""
SERIAL = re.compile(r"Reply (\d+)\.")


def _tick(line):
    """An edit that would show if it were made twice."""
    return Call("edit", file_path="plan.md", old_string=f"{line}:", new_string=f"{line}: done")


def _rewrite(body):
    """The whole plan as the model read it, which Alice may have changed since."""
    result = next(b for b in body["messages"][-1]["content"] if b["type"] == "tool_result")
    page = result["content"] if isinstance(result["content"], str) else result["content"][0]["text"]
    return [Call("write", file_path="plan.md", content=page.replace("draft:", "draft: done"))]


SCRIPT = {
    "main": [
        [Call("read", file_path="plan.md")],
        _rewrite,
        [Call("pay", invoice="main"), Call("survey", words=2_000)],
        [Call("task", prompt="Job north."), Call("task", prompt="Job south.")],
        [Call("survey", words=280), Call("survey", words=0)],
        [Call("ship", parcel="main")],
        [_tick("main")],
    ],
    "north": [[Call("pay", invoice="north"), _tick("north")]],
    "south": [[Call("ship", parcel="south")]],
}


class Storyteller(Provider):
    """Numbers its replies, so that each can be traced to the turn that it answered."""

    def __init__(self):
        super().__init__(window=2 * WINDOW)
        self.turns = []
        """Of each reply: whose turn it was, and which."""
        self.finished = set()
        """The turns whose reply is known to have been recorded."""
        self.paid_again = []
        self.last_of_main = ""

    def _reply(self, protocol, body, exchange):
        sent, text = json.dumps(body["messages"]), f"Reply {len(self.turns)}."
        if "Summarise this record" in json.dumps(body.get("system")):
            who, index = "summary", digest(sent)
        elif said := protocol.last_said(body):
            # With enough of Alice's messages in the window, even the last reply is folded.
            serials = SERIAL.findall(said[0]) or re.findall(f"You: {SERIAL.pattern}", sent)
            who, index = self.turns[int(serials[-1])]
            index += 1
        else:
            who, index = re.search(r"Job (\w+)\.", sent)[1], 0
        if (who, index) in self.finished:
            self.paid_again.append((who, index))
        elif who == "main":
            self.last_of_main = sent
        self.turns.append((who, index))
        calls = SCRIPT[who][index] if who in SCRIPT and index < len(SCRIPT[who]) else []
        calls = calls(body) if callable(calls) else calls
        ids = (f"toolu_{len(self.turns)}_{place}" for place in range(len(calls)))
        return Reply(
            text + " I will see to that next." * 8,
            [(call_id, call.tool, call.args) for call_id, call in zip(ids, calls, strict=True)],
        )


async def _drain(ctx, events):
    async for _ in events:
        pass


async def run(store, model, *, cap, way, effect, capabilities=()):
    """One attempt. `effect` stands for the world outside, which no kill rolls back."""

    def pay(invoice: str) -> str:
        """Pay an invoice."""
        effect(f"pay {invoice}")
        return f"Receipt for pay {invoice}, signed with {SECRET}"

    def ship(parcel: str) -> str:
        """Send a parcel."""
        effect(f"ship {parcel}")
        return f"Receipt for ship {parcel}"

    def survey(words: int) -> str:
        """Look around."""
        if not words:
            raise ToolFailed(f"Nothing opens with {SECRET}")
        return f"{SECRET}\n" + "".join(f"item {n}\n" for n in range(words))

    limits.CHECKPOINT_STEPS = 2
    handler = None if way == PLAINLY else _drain
    agent = create_deep_agent(
        model,
        model_settings={"max_tokens": 400},
        tools=[pay, ship, Tool(survey, annotations=ToolAnnotations(read_only=True))],
        capabilities=[
            *capabilities,
            *[SkipOldEvents()] * (way == STREAMING),
            Redact(secrets=[SECRET], key="the-key-of-the-campaign"),
            Approvals(ask=["ship"], questions=False),
            ArtifactWorkspace(),
        ],
        context_manager=ContextManagerCapability(context_window=WINDOW, keep_steps=2),
        eviction_token_limit=1_000,
        cost_tracking=CostTracking(budget_usd=cap),
        subagents=SubAgents(event_stream_handler=handler),
        durable=Durable(store),
    )
    session = await Session.start(store.workspace(WORKSPACE, actor="alice"), thread=THREAD)
    result = await agent.run(PROMPT, deps=session, run_id=RUN, event_stream_handler=handler)
    return result.output
