"""How many tokens a request and its answer may have, before the provider has counted them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from backstay.core import limits
from backstay.runtime import tokens, upstream
from backstay.runtime.history import last_response, unanswered_from
from backstay.runtime.side_requests import members_of, thinks

_TOOL_PROMPT_TOKENS = 800  # what providers add to explain tools
_ENOUGH_ANSWER, _LEAST_THINKING = 1_024, 1_024
_RECENT_MESSAGES = 20
_SMALL_WINDOW = 100_000
# pydantic-ai knows the output limits of Anthropic's models only. The first match counts.
_OUTPUT_LIMITS = {
    re.compile(r"claude-3[-.](?!7)|gpt-3|gpt-4(?:$|-)|gpt-4o-2024-05"): 4_096,
    re.compile(r"gpt-4o|gpt-.*-chat"): 16_384,
    re.compile(r"gpt-4\.1"): 32_768,
    re.compile(r"gpt-[5-9]"): 128_000,
    re.compile(r"\bo[134](?:$|-(?!mini-2024|preview))"): 100_000,
    re.compile(r"gemini-(?:1|2\.0)"): 8_192,
    re.compile(r"gemini-"): 65_535,
}


@dataclass(frozen=True)
class AnswerRoom:
    """The `max_tokens` that a request may be sent with."""

    least: int
    """With less, it is not worth sending."""
    enough: int
    """Enough for most answers, so it is granted even where it is a large share of the budget."""
    most: int
    """The user's setting, or else the model's own limit."""

    @classmethod
    def of(
        cls,
        model: Model,
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        messages: Sequence[ModelMessage],
    ) -> "AnswerRoom":
        explicit = dict(settings).get("anthropic_thinking")
        thinking = explicit.get("budget_tokens", 0) if isinstance(explicit, dict) else 0
        most = settings.get("max_tokens")
        if not most:
            used = last_response(messages).usage.total_tokens
            most = min(_longest_answer(member, settings, used) for member in members_of(model))
            most = max(most, thinking + _ENOUGH_ANSWER * bool(thinking))
        least = limits.LEAST_ANSWER_TOKENS + (
            thinking or _LEAST_THINKING * bool(parameters.thinking)
        )
        responses = (m for m in messages[-_RECENT_MESSAGES:] if isinstance(m, ModelResponse))
        longest = max((response.usage.output_tokens for response in responses), default=0)
        usual = _ENOUGH_ANSWER + (thinking or _LEAST_THINKING * thinks(model, settings))
        return cls(min(most, least), min(most, max(least, usual, 2 * longest)), most)


def most_input(messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> int:
    """The provider's last count, and a token for each byte that it has not counted yet."""
    setup = sum(map(tokens.size, tokens.setup_texts(parameters)))
    usage, new = _counted(messages)
    if usage:
        return usage.total_tokens + setup + _bytes(new)
    return setup + _bytes(new) + _TOOL_PROMPT_TOKENS * bool(parameters.function_tools)


def likely_input(
    messages: Sequence[ModelMessage], parameters: ModelRequestParameters
) -> RequestUsage:
    """An estimate of a request's input. What was cached for the last one is cached still."""
    usage, new = _counted(messages)
    added = sum(map(tokens.of_message, new))
    if not usage:
        return RequestUsage(input_tokens=tokens.of_setup(parameters) + added)
    cached = usage.cache_read_tokens + usage.cache_write_tokens
    return RequestUsage(input_tokens=usage.total_tokens + added, cache_read_tokens=cached)


def _counted(
    messages: Sequence[ModelMessage],
) -> tuple[RequestUsage | None, Sequence[ModelMessage]]:
    """The provider's count of the history up to its last response, and the messages after that."""
    usage, new = last_response(messages).usage, unanswered_from(messages)
    # A count far below the size is of some other history, such as one built by hand.
    size = sum(map(tokens.of_message, messages[: new - 1])) if usage.input_tokens else 0
    is_counted = usage.input_tokens and usage.input_tokens >= size // 2
    return (usage, messages[new:]) if is_counted else (None, messages)


def _longest_answer(model: Model, settings: ModelSettings, used: int) -> int:
    """The model's output limit, or a share of what was left of its window."""
    name, window = model.model_name, model.context_window
    limit = next((n for pattern, n in _OUTPUT_LIMITS.items() if pattern.search(name)), None)
    if limit is None:
        known = upstream.claude_profile(name).get("anthropic_max_output_tokens")
        limit = known if isinstance(known, int) else None
    limit = limit or limits.USUAL_OUTPUT_TOKENS * (4 if thinks(model, settings) else 1)
    if window is None:
        return limit
    left = (window - used) // (4 if window < _SMALL_WINDOW else 2)
    return min(limit, max(left, limits.LEAST_ANSWER_TOKENS))


def _bytes(messages: Sequence[ModelMessage]) -> int:
    parts = [part for message in messages for part in message.parts]
    pieces = (piece for part in parts for piece in tokens.pieces(part))
    sizes = (tokens.size(p) if isinstance(p, str) else 3 * tokens.of_media(p) for p in pieces)
    return tokens.PART_TOKENS * len(parts) + sum(sizes)
