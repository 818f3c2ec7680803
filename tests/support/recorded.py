"""Playing a recorded conversation: its model turns as a script, its results from stand-in tools."""

from dataclasses import dataclass

from pydantic_ai import RunContext, Tool

from backstay.testing import Call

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
