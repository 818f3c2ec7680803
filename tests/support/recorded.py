"""Playing a recorded conversation: its model turns as a script, its results from stand-in tools."""

import json
from dataclasses import dataclass
from itertools import groupby

from pydantic_ai import Agent, RunContext, Tool, UsageLimits
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from backstay import CostTracking, StuckLoopDetection, StuckLoopError
from backstay.testing import Call, ScriptedModel

CLOSING = "(no answer was recorded)"


@dataclass
class Recording:
    prompts: list
    script: list
    results: dict
    """By the index of the turn and the call's place in it."""

    @classmethod
    def of(cls, turns, *, recorded_ids=False):
        """Unanswered calls are left out, and each user message begins a run that ends with text."""
        recording, is_open = cls([], [], {}), False
        for turn in turns:
            if "user" in turn:
                recording.script += [f"{CLOSING} {len(recording.script)}"] * is_open
                recording.prompts.append(turn["user"])
                is_open = True
                continue
            calls = [call for call in turn["calls"] if call["result"] is not None]
            text = [turn["assistant"]] if (turn["assistant"] or "").strip() else []
            if not is_open:  # the model spoke twice in a row
                recording.prompts.append("Go on.")
            index = len(recording.script)
            for place, call in enumerate(calls, start=len(text)):
                recording.results[index, place] = call["result"]
            said = [*text, *(Call(call["name"], **call["args"]) for call in calls)]
            for scripted, call in (
                zip(said[len(text) :], calls, strict=True) if recorded_ids else ()
            ):
                scripted.id = call["id"]
            recording.script.append(said or f"{CLOSING} {index}")
            is_open = bool(calls)
        recording.script += [CLOSING] * is_open
        return recording

    def tools(self, around=lambda key, answer: answer()):
        in_order = iter(self.results)
        recorded_ids = any(
            hasattr(self.script[index][place], "id") for index, place in self.results
        )

        def call(ctx: RunContext, **_):
            key = (
                next(in_order)
                if recorded_ids
                else tuple(map(int, ctx.tool_call_id.split("_")[1:3]))
            )
            return around(key, lambda: self.results[key])

        names = {self.script[index][place].tool for index, place in self.results}
        schema = {"type": "object", "properties": {}, "additionalProperties": True}
        return [
            Tool.from_schema(call, name, name, schema, takes_ctx=True) for name in sorted(names)
        ]

    async def converse(self, agent, **options):
        history = []
        for number, prompt in enumerate(self.prompts):
            result = await agent.run(
                prompt, message_history=history, run_id=f"turn-{number}", **options
            )
            history = result.all_messages()
        return history


async def warned_and_stopped(run):
    recording = Recording.of(run["turns"])
    agent = Agent(
        ScriptedModel(recording.script),
        tools=recording.tools(),
        capabilities=[StuckLoopDetection()],
    )
    try:
        history = await recording.converse(agent, usage_limits=UsageLimits(request_limit=None))
    except StuckLoopError as error:
        return "repeating yourself" in str(error.messages), True
    return "repeating yourself" in str(history), False


def most_repeats(run):
    """The longest row of identical calls with identical results."""
    calls = [call for turn in run["turns"] for call in turn.get("calls", ())]
    rows = groupby(json.dumps([c["name"], c["args"], c["result"]], sort_keys=True) for c in calls)
    return max((len(list(row)) for _, row in rows), default=0)


def reporting(usages, name="claude-sonnet-4-5"):
    usages = iter(usages)
    return FunctionModel(
        lambda *_: ModelResponse([TextPart("ok")], usage=next(usages)), model_name=name
    )


async def priced(turns):
    """What `CostTracking` makes of these turns' usage, and the USD that were recorded for them."""
    cost, billed = CostTracking(), [turn for turn in turns if turn.get("usd")]
    for turn in billed:
        used = turn["usage"]
        usage = RequestUsage(
            input_tokens=used["uncached_input"] + used["cache_read"] + used["cache_write"],
            cache_read_tokens=used["cache_read"],
            cache_write_tokens=used["cache_write"],
            output_tokens=used["output"],
        )
        await Agent(reporting([usage], turn["model"]), capabilities=[cost]).run("go")
    return float(cost.total_usd), sum(turn["usd"] for turn in billed)
