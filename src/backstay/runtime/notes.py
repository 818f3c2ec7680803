"""Notes from Backstay to the model. They are sent as user content, and marked in metadata."""

from collections.abc import Sequence
from typing import Literal

from pydantic_ai import framing
from pydantic_ai.messages import TextContent, UserContent, UserPromptPart

Kind = Literal["note", "outline", "attachment", "plan"]
"""A one-off note; an outline of folded steps; what a tool sent beside its result; the plan."""

UNKNOWN_OUTCOME = (
    "The run was interrupted during this call, so its outcome is unknown: it may have taken full "
    "effect, some, or none. It was not repeated. Check what happened before you try it again."
)

WAITED_KEY = "backstay_waited"
"""In the metadata of a wait's result: whether a signal came, or much time has passed."""
WITHHELD_KEY = "backstay_withheld"
"""Marks a response that `OutputGuard` took something out of, and names the input that has it."""

_TAG = framing.register_tag("harness_note")


def note(text: str) -> UserPromptPart:
    return marked("note", [framing.wrap(_TAG, text)])


def marked(kind: Kind, content: Sequence[UserContent]) -> UserPromptPart:
    first, *rest = content
    if not isinstance(first, str):
        first, rest = "The tool attached this:", list(content)
    return UserPromptPart([TextContent(first, metadata={"backstay": kind}), *rest])


def kind_of(part: object) -> Kind | None:
    if isinstance(part, UserPromptPart) and not isinstance(part.content, str) and part.content:
        metadata = getattr(part.content[0], "metadata", None)
        return metadata.get("backstay") if isinstance(metadata, dict) else None
    return None
