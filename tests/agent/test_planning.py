"""The `todo` tool."""

import pytest
from pydantic_ai import Agent

from backstay import Planning, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import results, returns

pytestmark = pytest.mark.anyio


def plan(**statuses):
    return Call("todo", steps=[{"text": text, "status": s} for text, s in statuses.items()])


def work(start, count):
    return [Call("look", page=page) for page in range(start, start + count)]


def look(page: int) -> str:
    return f"page {page}: " + "words and more words. " * 150


async def test_a_plan_is_kept_on_a_plain_agent_and_a_huge_one_is_refused():
    huge = plan(**{f"step {n}": "todo" for n in range(51)})
    model = ScriptedModel([plan(a="done", b="doing"), huge, "ok"])
    accepted, refused = results(await Agent(model, capabilities=[Planning()]).run("go"))
    assert accepted == "1 of 2 steps done."
    assert "at most 50 steps" in refused


async def test_the_latest_plan_survives_every_fold_and_later_turns():
    seen = []

    def watching(turn):
        return lambda messages: seen.append(str(messages)) or turn

    script = [
        plan(survey="doing", abandoned="todo"),
        plan(survey="done", migrate="doing", announce="todo"),
        plan(**{"x" * 300: "todo"}),
        *map(watching, [*work(0, 20), "pause", *work(20, 20)]),
        "ok",
    ]
    agent = create_deep_agent(ScriptedModel(script, context_window=9_000), tools=[look])
    first = await agent.run("go")
    last = await agent.run("more", message_history=first.all_messages())
    assert "todo" not in {part.tool_name for part in returns(first)}
    for request in seen:
        as_call = "{'text': 'announce', 'status': 'todo'}]}, tool_call_id"
        assert request.count("[x] survey\\n[>] migrate\\n[ ] announce") == (as_call not in request)
    assert "[ ] abandoned" not in str(last.all_messages())
