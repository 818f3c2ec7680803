"""The `todo` tool. A plan lives in the history alone, so it outlasts replays and turns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from pydantic_ai import Tool, framing
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelMessage, ToolCallPart, ToolReturnPart, UserPromptPart
from typing_extensions import TypedDict

from backstay.capabilities.builtin_tools import READ_ONLY, ToolProvider
from backstay.core import limits, plans
from backstay.core.text import counted
from backstay.runtime import notes
from backstay.runtime.history import newest_parts

_ID = "backstay_planning"
_TAG = framing.register_tag("your_plan")


class PlanStep(TypedDict):
    text: str
    status: Literal["todo", "doing", "done"]


@dataclass
class Planning(ToolProvider):
    """Offers `todo`, with which the model keeps a plan. Folding the context keeps it whole."""

    id: str | None = field(default=_ID, kw_only=True)

    toolset_id = _ID

    def own_tools(self) -> list[Tool[Any]]:
        return [_tool()]


async def todo(steps: list[PlanStep]) -> str:
    """Set your whole plan, for work of many steps. Update it as you go, beside your other calls."""
    if len(steps) > limits.PLAN_STEPS or any(len(s["text"]) > limits.STEP_CHARS for s in steps):
        raise ToolFailed(
            f"A plan has at most {limits.PLAN_STEPS} steps of {limits.STEP_CHARS} characters."
        )
    done = sum(step["status"] == "done" for step in steps)
    return f"{done} of {counted(len(steps), 'step')} done."


def restated(messages: Sequence[ModelMessage]) -> list[UserPromptPart]:
    """The latest plan in these messages, if there is one, to keep when they are folded."""
    accepted = set()
    for part in newest_parts(messages):
        if isinstance(part, UserPromptPart) and notes.kind_of(part) == "plan":
            return [part]
        if isinstance(part, ToolReturnPart) and part.outcome == "success":
            accepted.add(part.tool_call_id)
        elif isinstance(part, ToolCallPart) and part.tool_name == "todo":
            if part.tool_call_id in accepted:
                lines = plans.lines_of(part.args_as_dict())
                plan = framing.wrap(_TAG, "\n".join(lines or ()))
                return [notes.marked("plan", [plan])] if lines else []
    return []


@cache
def _tool() -> Tool[Any]:
    return Tool(todo, annotations=READ_ONLY)
