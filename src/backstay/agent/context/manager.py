"""The `ContextManagerCapability`: when to rewrite the history."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import CompactionRequest, CompactionResult
from pydantic_ai.exceptions import (
    FallbackExceptionGroup,
    ModelContextWindowExceededError,
    RetryModelRequest,
)
from pydantic_ai.messages import (
    CachePoint,
    CompactionPart,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    ThinkingPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, infer_model
from pydantic_ai.profiles.anthropic import anthropic_model_profile
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from backstay.agent import notes, planning, tokens
from backstay.agent.context.archiving import Archiving
from backstay.agent.context.compaction import Compaction
from backstay.agent.context.fitting import Fitting, Fold, Summary
from backstay.agent.context.gauge import Gauge, Reading
from backstay.agent.context.summaries import summarise
from backstay.agent.durable.scope import log
from backstay.agent.files.places import archive_of
from backstay.agent.files.shortened import take_back_pages
from backstay.core import limits

_PREFACE = (
    "Earlier steps are folded to keep this conversation short. The user's messages follow word for "
    "word, and between them are outlines of your own steps. Each outline names a file that has the "
    "steps in full: read it, or grep .backstay/, for any detail that you need."
)


@dataclass
class ContextManagerCapability(Archiving):
    """Keeps the context small, cached and within the model's window.

    Args:
        context_window: In tokens. By default, the model's own.
        keep_steps: How many of the newest steps stay whole while they fit.
        summary_model: Writes a summary near the window. By default, the run's own model.
        cache: Switch the provider's prompt cache on, unless the model's settings say otherwise.
    """

    context_window: int | None = None
    keep_steps: int = 10
    summary_model: Model | str | None = None
    cache: bool = True
    id: str | None = field(default="backstay_context", kw_only=True)

    checkpointed = ()

    def __post_init__(self) -> None:
        if self.keep_steps < 1 or (self.context_window is not None and self.context_window < 1):
            raise ValueError("keep_steps and context_window must be positive.")
        self._gauge = Gauge()
        self._fitting = Fitting(step=0, window=limits.UNKNOWN_WINDOW_TOKENS)

    async def before_run(self, ctx: RunContext[Any]) -> None:
        """In a log that was appended to, the latest fold stands for all that came before it."""
        folds = [at for at, message in enumerate(ctx.messages) if any(map(_is_ours, message.parts))]
        del ctx.messages[: max(folds, default=0)]

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        model, settings = request_context.model, request_context.model_settings or {}
        if self.cache and not any("cach" in name for name in (*settings, *(model.settings or ()))):
            request_context.model_settings = {**settings, "cache": True}
        is_retry = self._fitting.step == ctx.run_step
        if is_retry and (fold := self._fitting.fold_in(ctx.messages)):
            # After a rejected stream, pydantic-ai has folded the history but not the request.
            request_context.messages = list(fold.messages)
        messages = _current(request_context.messages)
        window = self._window(model, messages)
        if not is_retry:
            self._fitting = Fitting(ctx.run_step, window)
        fitting = self._fitting
        fitting.turn_to(ctx, model.model_name, window, request_context.attempt)
        fitting.sent = self._read(messages, request_context.model_request_parameters)
        is_over = fitting.sent.history > fitting.room(settings)
        if is_over or self._gauge.is_worth_folding(messages, self.keep_steps):
            ctx.request_compaction(reason="threshold", capability=self)
        return request_context

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        # pydantic-ai compacts once after an overflow. A window far below what we took needs more,
        # and so does an overflow at the end of a chain of fallbacks, which it does not see as one.
        last = error.exceptions[-1] if isinstance(error, FallbackExceptionGroup) else error
        if isinstance(last, ModelContextWindowExceededError) and self._fitting.can_narrow:
            self._fitting.narrow()
            raise RetryModelRequest
        raise error

    async def compact_history(
        self, ctx: RunContext[Any], request: CompactionRequest
    ) -> CompactionResult | None:
        sent, fitting = request.conversation_request, self._fitting
        messages = _current(request.messages)
        reading = self._read(messages, sent.parameters)
        if request.reason == "context_overflow":
            fitting.narrow()
        room, usage = fitting.room(sent.settings), RequestUsage()

        async def summary_of(record: str, size: int) -> str:
            model = infer_model(self.summary_model) if self.summary_model else sent.model
            while fitting.lacks_summary(record, size, model.model_name):
                text, used = await summarise(ctx, model, record, window=fitting.window, room=size)
                fitting.add_summary(Summary(record, size, model.model_name, text))
                usage.incr(used)
            return fitting.summaries[-1].text

        archive = archive_of(ctx)
        compaction = Compaction(_without_our_marks(messages), archive)
        before = compaction.size
        compaction.keep_steps(self.keep_steps)
        plan = planning.restated(messages)
        if reading.history > room:
            spare = room / reading.scale - tokens.of_text(_PREFACE) - 100
            spare -= sum(map(tokens.of_part, plan))
            await compaction.squeeze(max(50, int(spare)), summary_of)
        compaction.bound_outlines()
        fitting.is_folded = compaction.size < before or len(compaction.kept) < len(messages) - 2
        if not fitting.is_folded:
            return None
        if not planning.restated(compaction.kept):
            compaction.head += plan
        await archive.save(steps_back=sum(isinstance(m, ModelResponse) for m in messages))
        await take_back_pages(ctx, messages, compaction.kept)
        fitting.sent = replace(reading, history=int(compaction.size * reading.scale))
        if all(fold.size.total != fitting.sent.total for fold in fitting.folds):
            await log(ctx, "folded", before=reading.total, after=fitting.sent.total)

        learned = _learned(messages) | fitting.learned
        preface = CompactionPart(_PREFACE, metadata={"backstay": {"windows": learned}})
        system: Iterable[Any] = takewhile(
            lambda part: isinstance(part, SystemPromptPart), request.messages[0].parts
        )
        head = _with_cache_point(compaction.head, sent.model, sent.settings)
        # Without the run's id, `new_messages()` would leave this out, and the prompt with it.
        first = ModelRequest(
            [*system, preface, *head], run_id=ctx.run_id, conversation_id=ctx.conversation_id
        )
        folded = [first, *map(_without_bound_thinking, compaction.kept)]
        fitting.folds.append(Fold(preface, folded, fitting.sent))
        self._gauge = Gauge()
        return CompactionResult(messages=folded, part=preface, handler="backstay", usage=usage)

    def _read(self, messages: list[ModelMessage], parameters: ModelRequestParameters) -> Reading:
        fold = self._fitting.fold_in(messages)  # the provider has not counted it yet
        return fold.size if fold else self._gauge.read(messages, parameters)

    def _window(self, model: Model, messages: Sequence[ModelMessage]) -> int:
        declared = self.context_window or model.context_window or limits.UNKNOWN_WINDOW_TOKENS
        return min(declared, _learned(messages).get(model.model_name, declared))


def _current(messages: Sequence[ModelMessage]) -> list[ModelMessage]:
    """The messages that are sent: those from a provider's latest compaction on."""
    for index in reversed(range(len(messages))):
        parts = messages[index].parts if isinstance(messages[index], ModelResponse) else ()
        if any(isinstance(part, CompactionPart) for part in parts):
            return list(messages[index:])
    return list(messages)


def _is_ours(part: object) -> bool:
    return isinstance(part, CompactionPart) and "backstay" in (part.metadata or {})


def _learned(messages: Sequence[ModelMessage]) -> dict[str, int]:
    """The windows that overflows have shown models to have. They travel with the history."""
    for part in messages[0].parts:
        if isinstance(part, CompactionPart) and part.metadata and _is_ours(part):
            return dict(part.metadata["backstay"]["windows"])
    return {}


def _without_our_marks(messages: list[ModelMessage]) -> list[ModelMessage]:
    first, *rest = messages
    if not isinstance(first, ModelRequest):
        return messages
    parts: list[Any] = list(first.parts)
    while parts and (isinstance(parts[0], SystemPromptPart) or _is_ours(parts[0])):
        del parts[0]
    parts = [
        replace(part, content=part.content[:1]) if notes.kind_of(part) == "outline" else part
        for part in parts
    ]
    return [replace(first, parts=parts), *rest]


def _without_bound_thinking(message: ModelMessage) -> ModelMessage:
    """The newest Claude models refuse their own thinking once anything before it has changed."""
    if not isinstance(message, ModelResponse) or "claude" not in (name := message.model_name or ""):
        return message
    profile = anthropic_model_profile(name[name.index("claude") :].replace(".", "-")) or {}
    if not profile.get("anthropic_binds_thinking_blocks"):
        return message
    return replace(message, parts=[p for p in message.parts if not isinstance(p, ThinkingPart)])


def _with_cache_point(head: list[Any], model: Model, settings: ModelSettings | None) -> list[Any]:
    """Mark the end of the outlines, so that the next fold finds them still cached."""
    retention = model.resolve_cache_retention(settings)
    places = [at for at, part in enumerate(head) if notes.kind_of(part) == "outline"]
    if not places or retention is None or model.system != "anthropic":
        return head
    last = head[places[-1]]
    point = CachePoint(ttl="1h" if retention.total_seconds() >= 3600 else "5m")
    return [UserPromptPart([*last.content, point]) if part is last else part for part in head]
