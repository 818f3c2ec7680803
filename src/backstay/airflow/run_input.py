"""A run's prompt, history and usage limits, converted from what templates and XCom deliver."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    UserContent,
    UserPromptPart,
)
from pydantic_ai.usage import UsageLimits

from backstay.airflow import masking
from backstay.core.codec import compress, decompress
from backstay.core.masking import PLACEHOLDER
from backstay.core.text import one_line
from backstay.runtime import fingerprints
from backstay.runtime.masking import changed

Prompt = str | Sequence[UserContent]

_PROMPT: TypeAdapter[Prompt] = TypeAdapter(Prompt)


@dataclass(frozen=True)
class RunInput:
    """The prompt and history that a run begins with, masked."""

    prompt: Prompt
    history: list[ModelMessage]

    @classmethod
    def of(cls, prompt: object, history: object) -> "RunInput":
        return cls(masking.mask(_prompt(prompt)), masking.mask(_history(history)))

    @property
    def digest(self) -> str:
        """A digest that is the same on every worker, even if their placeholders differ."""
        plain = changed([self.prompt, self.history], lambda text: PLACEHOLDER.sub("", text))
        return fingerprints.origin(*plain)

    def dump(self) -> str:
        parts = [UserPromptPart(self.prompt)]
        data = ModelMessagesTypeAdapter.dump_json([*self.history, ModelRequest(parts)])
        return b64encode(compress(data)).decode()

    @classmethod
    def load(cls, stored: str) -> "RunInput":
        *history, last = ModelMessagesTypeAdapter.validate_json(decompress(b64decode(stored)))
        assert isinstance(last.parts[0], UserPromptPart)
        return cls(last.parts[0].content, history)


def usage_limits(given: UsageLimits | Mapping[str, Any] | None) -> UsageLimits | None:
    """Convert the `usage_limits` argument. Requests are unlimited unless it limits them."""
    if given is None or isinstance(given, UsageLimits):
        return given
    names = [field.name for field in fields(UsageLimits)]
    if not isinstance(given, Mapping) or not given.keys() <= set(names):
        raise ValueError(f"usage_limits is a UsageLimits, or a dict with any of {names}: {given!r}")
    return TypeAdapter(UsageLimits).validate_python({"request_limit": None, **given})


def _prompt(given: object) -> Prompt:
    if isinstance(given, int | float):  # from a template that was rendered as a native object
        return str(given)
    try:
        prompt = _PROMPT.validate_python(given)
    except ValidationError:
        raise TypeError(
            "The prompt is text, or a list of text and pydantic-ai's media types, not "
            f"{one_line(repr(masking.mask(given)), 80)}."
        ) from None
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ValueError("The prompt is empty.")
    return prompt


def _history(given: object) -> list[ModelMessage]:
    if not given or given == "None":  # how a template renders an XCom that is not there yet
        return []
    try:
        if isinstance(given, str | bytes):
            return ModelMessagesTypeAdapter.validate_json(given)
        return ModelMessagesTypeAdapter.validate_python(given)
    except ValidationError as error:
        raise ValueError(
            "message_history is a list of pydantic-ai messages, or their JSON: "
            f"{error.errors()[0]['msg']}."
        ) from None
