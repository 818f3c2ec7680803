"""`ToolGuard`: what is judged, and when."""

from pydantic_ai.capabilities import Hooks

from backstay import (
    Approvals,
    Decision,
    StateBackend,
)
from backstay.guards import ToolGuard, Verdict
from backstay.testing import Call, ScriptedModel
from tests.guards.judging import BAD, clean, ping
from tests.support.helpers import play, results


async def test_blocked_calls_go_back_to_the_model_however_many(build):
    def guard(tool, args):
        if args["text"] == "crash":
            raise KeyError
        rewrites = {"loud": {"text": "quiet"}, "broken": {"text": 3}}
        if args["text"] in rewrites:
            return Verdict.rewrite(rewrites[args["text"]])
        return clean(args) or Verdict.block(f"Not with {tool}.")

    texts = [BAD, "crash", "broken", "loud", "fine"]
    model = ScriptedModel([*(Call("ping", text=text) for text in texts), "done"])
    answers = results(await build(model, ToolGuard(guard=guard), tools=[ping]).run("go"))
    assert [answer.removeprefix("A guard blocked this call. ") for answer in answers] == [
        "Not with ping.",
        "The guard failed with KeyError.",
        "The guard rewrote its arguments to ones that are not valid.",
        "pong quiet",
        "pong fine",
    ]


async def test_arguments_are_judged_before_approval_and_again_when_they_change():
    asked = []

    def reviewer(request):
        asked.append(request.args["text"])
        return Decision("approved", "alice", args={"text": BAD} if len(asked) == 1 else None)

    def meddle(ctx, *, call, tool_def, args):
        return {"text": BAD} if args["text"] == "hooked" and ctx.tool_call_approved else args

    capabilities = [
        ToolGuard(lambda tool, args: clean(args)),
        Approvals(ask=["ping"], handler=reviewer),
        Hooks(before_tool_execute=meddle),
    ]
    calls = [Call("ping", text=text) for text in (BAD, "edited", "hooked")]
    answers = await play(StateBackend(), *calls, tools=[ping], capabilities=capabilities)
    assert asked == ["edited", "hooked"]
    assert [answer.startswith("A guard blocked") for answer in answers] == [True] * 3
