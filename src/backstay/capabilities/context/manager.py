"""The `ContextManagerCapability`: when to rewrite the history.

A fold goes through pydantic-ai's compaction hook, which keeps loaded tools and instructions, and
keeps a stored history right when it is appended to.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import CompactionRequest, CompactionResult
from pydantic_ai.exceptions import ModelRetry, RetryModelRequest
from pydantic_ai.messages import (
    CompactionPart,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
)
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, infer_model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from backstay.capabilities import planning
from backstay.capabilities.context.archive_tools import (
    ArchiveTools,
    mark_pages_unread,
    without_bound_thinking,
)
from backstay.capabilities.context.caching import (
    USUAL_REWRITE_PRICE,
    rewrite_price,
    with_cache_on,
    with_cache_points,
)
from backstay.capabilities.context.compaction import Compaction
from backstay.capabilities.context.fitted_model import FittedModel, MediaLimits
from backstay.capabilities.context.overflow import Fold, Summary, WindowFit
from backstay.capabilities.context.summaries import summarise, summarising
from backstay.capabilities.context.token_counter import (
    TokenCount,
    TokenCounter,
    has_opaque_summary,
    is_worth_folding,
    may_be_worth_folding,
)
from backstay.capabilities.context.working_set import Memory, WorkingSet
from backstay.capabilities.files import surroundings
from backstay.capabilities.files.paths import archive_of
from backstay.capabilities.recovery.retries import is_final
from backstay.core import limits
from backstay.core.errors import ContextOverflow
from backstay.runtime import notes, tokens
from backstay.runtime.history import appended, last_response
from backstay.runtime.run import Run
from backstay.runtime.window import CONTEXT_ID, usable

_PREFACE = (
    "Earlier steps are folded to keep this conversation short. The user's messages follow word for "
    "word, and between them are outlines of your own steps. Each outline names a file that has the "
    "steps in full: read it, or grep .backstay/, for any detail that you need. Steps that you are "
    "still using are shown again after the outlines."
)
_CROWDED = (
    "What you keep fetching again does not all fit in your context, so some of it was folded away "
    "again. Work through it in parts: note what you need from each part, and do not go back to it."
)


@dataclass
class ContextManagerCapability(ArchiveTools):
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
    id: str | None = field(default=CONTEXT_ID, kw_only=True)

    backstay_stage = "context"
    checkpointed = ("_learned",)

    def __post_init__(self) -> None:
        if self.keep_steps < 1 or (self.context_window is not None and self.context_window < 1):
            raise ValueError("keep_steps and context_window must be positive.")
        self._counter, self._media = TokenCounter(), MediaLimits()
        self._fit = WindowFit(step=0, window=limits.UNKNOWN_WINDOW_TOKENS)
        self._setup = 0
        self._learned: dict[str, int] = {}

    def get_wrapper_model(self, model: Model) -> Model | None:
        if summarising.get():
            return None
        fitted = FittedModel(model, self._fit.answer_room(), self._media)
        return super().get_wrapper_model(fitted) or fitted

    def room(self, ctx: RunContext[Any]) -> int:
        """The tokens that the history may take. Pages and eviction scale to it."""
        return usable(self._window(ctx.model, ctx.messages)) - self._setup

    async def before_run(self, ctx: RunContext[Any]) -> None:
        """Drop what precedes the latest fold, which a stored history may still hold."""
        folds = [at for at, message in enumerate(ctx.messages) if any(map(_is_ours, message.parts))]
        del ctx.messages[: max(folds, default=0)]

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        model, settings = request_context.model, request_context.model_settings or {}
        if self.cache:
            is_folded = any(map(_is_ours, request_context.messages[0].parts))
            request_context.model_settings = with_cache_on(model, settings, is_folded=is_folded)
        is_retry = self._fit.step == ctx.run_step
        if is_retry and (fold := self._fit.fold_in(ctx.messages)):
            # After a rejected stream, pydantic-ai has folded the history but not the request.
            request_context.messages = list(fold.messages)
        messages = _current(request_context.messages)
        window = self._window(model, messages)
        if not is_retry:
            self._fit = WindowFit(ctx.run_step, window, learned=self._windows(messages))
        fit, parameters = self._fit, request_context.model_request_parameters
        fit.begin_attempt(ctx, self._key(model), window, request_context.attempt)
        fit.sent = self._read(messages, parameters)
        self._setup = self._setup or tokens.of_setup(parameters)
        is_full = not is_retry and _filled_window(messages, settings)
        if is_full and await Run.of(ctx).journal.applies(ctx, "full"):
            fit.shorten()
        is_over = fit.sent.history > fit.room(settings)
        if is_over or await self._pays_to_fold(ctx, request_context, messages):
            ctx.request_compaction(reason="threshold", capability=self)
        return request_context

    async def _pays_to_fold(
        self, ctx: RunContext[Any], request: ModelRequestContext, messages: list[ModelMessage]
    ) -> bool:
        steps = self._counter.steps(messages)
        if not may_be_worth_folding(steps, self.keep_steps) or has_opaque_summary(messages[0]):
            return False

        async def price() -> float:  # it depends on the clock and the model, so it is recorded
            return rewrite_price(ctx, request.model, request.model_settings, messages)

        recorded = await Run.of(ctx).journal.input(ctx, "rewrite_price", price)
        working_set = WorkingSet(steps, _memory(messages))
        return is_worth_folding(working_set, self.keep_steps, recorded or USUAL_REWRITE_PRICE)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        """Ask again if the server silently truncated the request, and learn its window."""
        fit, parameters = self._fit, request_context.model_request_parameters
        self._learned |= fit.learned
        sent = fit.folds[-1].messages if fit.folds else _current(ctx.messages)
        if response.usage.input_tokens >= fit.sent.total:
            return response
        if any("context_management" in name for name in request_context.model_settings or ()):
            return response  # the provider was asked to leave things out
        size = self._counter.truncation(sent, parameters, response, has_grown=not fit.folds)
        run = Run.of(ctx)
        if size is None or not await run.journal.decision(ctx, "truncated"):
            return response
        window = response.usage.input_tokens
        said = f"The server read only {window:,} of the {size:,} tokens that were sent."
        if usable(window) > self._setup + window // 10:
            self._learned[fit.model] = window
        elif not run.journal.is_replayed(ctx):
            raise ContextOverflow(f"{said} That is too few. Give the server a larger window.")
        await run.report_change(ctx, "truncated", read=window, sent=size)
        raise ModelRetry(f"{said} So that response does not count. Give it again.")

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        accepted = last_response(ctx.messages).usage.input_tokens
        is_last_try = is_final(ctx, error, request_context.attempt)
        if self._fit.narrow(error, accepted, is_final=is_last_try):
            raise RetryModelRequest
        raise error

    async def compact_history(
        self, ctx: RunContext[Any], request: CompactionRequest
    ) -> CompactionResult | None:
        if request.reason == "context_overflow":
            return None  # `on_model_request_error` comes next, and knows what the provider said
        sent, fit = request.conversation_request, self._fit
        messages = _current(request.messages)
        reading = self._read(messages, sent.parameters)
        room, usage = fit.room(sent.settings), RequestUsage()

        async def summary_of(record: str, size: int) -> str:
            model = infer_model(self.summary_model) if self.summary_model else sent.model
            while fit.lacks_summary(record, size, model.model_name):
                text, used = await summarise(ctx, model, record, window=fit.window, room=size)
                fit.add_summary(Summary(record, size, model.model_name, text))
                usage.incr(used)
            return fit.summaries[-1].text

        archive = archive_of(ctx)
        working_set = WorkingSet(self._counter.steps(messages), _memory(messages))
        compaction = Compaction(_without_our_marks(messages), working_set, archive)
        before = compaction.size
        compaction.keep(working_set.survivors(self.keep_steps))
        plan, where = planning.restated(messages), surroundings.last_note(messages)
        if reading.history > room:
            spare = room / reading.scale - tokens.of_text(_PREFACE) - 100
            spare -= sum(map(tokens.of_part, [*plan, *where]))
            await compaction.squeeze(max(50, int(spare)), summary_of)
        compaction.bound_outlines()
        if compaction.size >= before and len(compaction.whole) >= len(messages) - 2:
            return None
        fit.is_changed = True
        if compaction.is_crowded:
            compaction.kept = appended(compaction.kept, notes.note(_CROWDED))
        if not surroundings.last_note(compaction.whole):
            compaction.head += where
        if not planning.restated(compaction.kept):
            compaction.head += plan
        await archive.save(steps_back=sum(isinstance(m, ModelResponse) for m in messages))
        await mark_pages_unread(ctx, messages, compaction.kept)
        fit.sent = replace(reading, history=int(compaction.size * reading.scale))
        if all(fold.size.total != fit.sent.total for fold in fit.folds):
            await Run.of(ctx).report_change(
                ctx, "folded", before=reading.total, after=fit.sent.total
            )

        gists = await Run.of(ctx).journal.applies(ctx, "gists")
        memory = working_set.after_fold(
            compaction.steps, len(compaction.pinned), fit.learned, gists=gists
        )
        preface = CompactionPart(_PREFACE, metadata={"backstay": asdict(memory)})
        system: Iterable[Any] = takewhile(
            lambda part: isinstance(part, SystemPromptPart), request.messages[0].parts
        )
        head = with_cache_points(compaction.head, messages[0], sent.model, sent.settings)
        # Without the run's id, `new_messages()` would leave this out, and the prompt with it.
        first = ModelRequest(
            [*system, preface, *head], run_id=ctx.run_id, conversation_id=ctx.conversation_id
        )
        folded = [first, *map(without_bound_thinking, compaction.whole)]
        fit.folds.append(Fold(preface, folded, fit.sent))
        self._counter = TokenCounter()
        return CompactionResult(messages=folded, part=preface, handler="backstay", usage=usage)

    def _read(self, messages: list[ModelMessage], parameters: ModelRequestParameters) -> TokenCount:
        fold = self._fit.fold_in(messages)  # the provider has not counted it yet
        return fold.size if fold else self._counter.read(messages, parameters)

    def _window(self, model: Any, messages: Sequence[ModelMessage]) -> int:
        declared = self.context_window or model.context_window or limits.UNKNOWN_WINDOW_TOKENS
        return min(declared, self._windows(messages).get(self._key(model), declared))

    def _windows(self, messages: Sequence[ModelMessage]) -> dict[str, int]:
        return _memory(messages).windows | self._learned

    def _key(self, model: Model) -> str:
        """The key of a learned window. It changes when the user declares another window."""
        return model.model_name + (f" in {self.context_window}" if self.context_window else "")


def _current(messages: Sequence[ModelMessage]) -> list[ModelMessage]:
    """The messages that are sent: those from a provider's latest compaction on."""
    for index in reversed(range(len(messages))):
        parts = messages[index].parts if isinstance(messages[index], ModelResponse) else ()
        if any(isinstance(part, CompactionPart) for part in parts):
            return list(messages[index:])
    return list(messages)


def _filled_window(messages: Sequence[ModelMessage], settings: ModelSettings) -> bool:
    """Whether the last response stopped for its length when it had hardly begun."""
    last, least = last_response(messages), limits.LEAST_ANSWER_TOKENS
    if last.finish_reason != "length":
        return False
    written = last.usage.output_tokens or tokens.of_message(last)
    return written < min(settings.get("max_tokens") or least, least) // 2


def _is_ours(part: object) -> bool:
    return isinstance(part, CompactionPart) and "backstay" in (part.metadata or {})


def _memory(messages: Sequence[ModelMessage]) -> Memory:
    for part in messages[0].parts if messages else ():
        if isinstance(part, CompactionPart) and part.metadata and _is_ours(part):
            return Memory(**part.metadata["backstay"])
    return Memory()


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
