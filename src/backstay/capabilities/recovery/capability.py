"""The `Recovery` capability: asking again after an unfinished or unusable response."""

from collections.abc import AsyncIterable
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import CallToolsNode, ModelRequestNode, RunContext
from pydantic_ai.capabilities import AgentNode, NodeResult
from pydantic_ai.exceptions import (
    ContentFilterError,
    ModelAPIError,
    OutputTokenLimitExceeded,
    RetryModelRequest,
    UnexpectedModelBehavior,
)
from pydantic_ai.messages import (
    AgentStreamEvent,
    ModelRequest,
    ModelResponse,
    TextPart,
    ThinkingPart,
    ToolReturnPart,
)
from pydantic_ai.models import Model, ModelRequestContext

from backstay.capabilities.recovery.retries import StreamRetries
from backstay.core import limits
from backstay.core.text import one_line
from backstay.runtime import model_errors, notes
from backstay.runtime.history import is_result, last_response, unanswered, without_last_input
from backstay.runtime.model_layer import ModelCall, ModelLayer
from backstay.runtime.run import Feature, Run
from backstay.runtime.upstream import Graph

_THE_REST = (
    "Your answer was cut off at the output limit. Write only the rest of it, from the very "
    "character where it stopped. The parts will be joined."
)
_AGAIN = {
    "length": "Your response reached the output limit, and was lost. Think and write less at once.",
    "content_filter": "The provider stopped your last response. Go on with what you can do.",
    "error": "Your last response failed at the provider, and was lost. Give it again.",
    "blank": "Your last response was blank. Give your answer, or go on with the task.",
}
_NO_RESULT = "This call gave no result. The run was stopped: {}"
_OVERLAP_CHARS = 20
_LEFT_OUT = "results_left_out"


@dataclass
class Recovery(Feature):
    """Asks again after a response that was cut off, refused, broken or unusable.

    A live run asks a few times, and then fails. A resumed run always asks again.
    """

    id: str | None = field(default="backstay_recovery", kw_only=True)
    _ctx: RunContext[Any] | None = field(default=None, init=False, repr=False)
    _beginning: str = field(default="", init=False, repr=False)
    """What has come so far of an answer that was cut off."""
    _unfinished: int = field(default=0, init=False, repr=False)
    _refusals: int = field(default=0, init=False, repr=False)

    backstay_stage = "recovery"
    checkpointed = ()  # its text and its counts are empty after a step that reaches a checkpoint

    async def before_run(self, ctx: RunContext[Any]) -> None:
        self._ctx = ctx

    def get_wrapper_model(self, model: Model) -> Model | None:
        if self._ctx and Run.of(self._ctx).journal.has_input(_LEFT_OUT):
            model = _WithoutLastResults(model)
        return StreamRetries(model, self._ctx) if self._ctx else None

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        """A request that is rejected on resume too may be refused in words that we do not know.

        It is tried once without its tool results. They stay out only if that is answered.
        """
        journal = Run.of(ctx).journal
        if (
            model_errors.is_rejection(error)
            and journal.unclaimed(ctx.run_step, "unanswered")
            and any(map(is_result, unanswered(ctx.messages)))
            and not journal.has_input(_LEFT_OUT)
        ):
            journal.set_input(_LEFT_OUT, True)
            raise RetryModelRequest
        raise error

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]", result: "NodeResult[Any]"
    ) -> "NodeResult[Any]":
        if not (isinstance(node, ModelRequestNode) and isinstance(result, CallToolsNode)):
            return result
        ctx, response = _at_current_step(ctx), result.model_response
        if Run.of(ctx).journal.has_input(_LEFT_OUT):
            ctx.messages[:] = without_last_input(ctx.messages, keep_prompts=True)
        if is_unfinished(response) and await Run.of(ctx).journal.decision(ctx, "unfinished"):
            return await self._ask_again(ctx, response)
        beginning, self._beginning, self._unfinished, self._refusals = self._beginning, "", 0, 0
        if beginning and _is_plain_answer(response):
            whole = TextPart(_joined(beginning, response))
            result.model_response = replace(response, parts=[whole])
        return result

    async def _ask_again(
        self, ctx: RunContext[Any], response: ModelResponse
    ) -> ModelRequestNode[Any, Any]:
        run, reason = Run.of(ctx), str(_fault(response))
        can_continue = reason == "length" and _is_plain_answer(response)
        is_refusal = reason == "content_filter"
        self._unfinished += 1
        self._refusals += is_refusal
        tries = (
            limits.ANSWER_PARTS if can_continue else 1 if is_refusal and not response.parts else 2
        )
        if not run.journal.is_replayed(ctx):
            if self._unfinished >= tries:
                raise unfinished_error(response)
            await run.report("asked_again", reason=_REASONS[reason], step=ctx.run_step)
        elif self._unfinished >= tries:
            self._unfinished = 0
        if can_continue:
            self._beginning = _joined(self._beginning, response)
            return _request(_THE_REST)
        self._beginning = ""
        # Providers refuse half a thought or half a call when it is sent back.
        earlier = ctx.messages[:-1]
        if is_refusal and self._refusals >= limits.REFUSALS:
            earlier = without_last_input(earlier, keep_prompts=True)
        ctx.messages[:] = [*earlier, replace(response, parts=[TextPart("(No answer.)")])]
        return _request(_AGAIN[reason])

    async def on_node_run_error(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]", error: Exception
    ) -> "NodeResult[Any]":
        """On resume, tell the model of the error that its response caused, and go on."""
        if not _is_replayed_failure(_at_current_step(ctx), error):
            raise error
        said = one_line(model_errors.headline(error), 400)
        Graph.of(ctx).renew_retries()
        given = filter(is_result, unanswered(ctx.messages))
        answered = {getattr(part, "tool_call_id", None) for part in given}
        failure = _NO_RESULT.format(said)
        results = [
            ToolReturnPart(call.tool_name, failure, call.tool_call_id, outcome="failed")
            for call in last_response(ctx.messages).tool_calls
            if call.tool_call_id not in answered
        ]
        note = notes.note(f"The run was stopped, and has been resumed. The reason was: {said}")
        return ModelRequestNode(ModelRequest([*results, note]))

    has_wrap_run_event_stream = False  # no reason to stream a run that nobody listens to

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        try:
            async for event in super().wrap_run_event_stream(ctx, stream=stream):
                yield event
        except Exception as error:
            # The node raises it again when it is run, and only then is there a hook for it.
            if not _is_replayed_failure(ctx, error):
                raise


class _WithoutLastResults(ModelLayer):
    """Sends a request without its newest tool results."""

    def outgoing(self, call: ModelCall) -> ModelCall:
        return call._replace(messages=without_last_input(call.messages, keep_prompts=True))


_REASONS = {
    "length": "was cut off at the output limit",
    "content_filter": "was refused by the provider",
    "error": "failed at the provider",
    "blank": "was blank",
}


def is_unfinished(response: ModelResponse) -> bool:
    """Whether to ask again. A cut-off call is left to `PatchToolCallsCapability`."""
    is_cut_call = response.finish_reason == "length" and response.tool_calls
    return _fault(response) is not None and not is_cut_call


def _fault(response: ModelResponse) -> str | None:
    if response.finish_reason in _REASONS:
        return response.finish_reason
    is_text = all(isinstance(part, TextPart | ThinkingPart) for part in response.parts)
    return "blank" if is_text and (response.text or "").isspace() else None


def unfinished_error(response: ModelResponse) -> UnexpectedModelBehavior:
    details = response.provider_details or {}
    if response.finish_reason == "content_filter":
        why = one_line(str(details.get("refusal") or details.get("block_reason") or ""), 300)
        return ContentFilterError(f"The provider refused to answer. {why}".rstrip())
    if response.finish_reason == "error":
        return UnexpectedModelBehavior(f"The provider failed: {details.get('finish_reason')}.")
    if response.finish_reason != "length":
        return UnexpectedModelBehavior("The model's answer was blank.")
    what = "The answer was cut off" if response.text else "The model gave no answer, as it stopped"
    return OutputTokenLimitExceeded(f"{what} at the limit of its output or its window.")


def _at_current_step(ctx: RunContext[Any]) -> RunContext[Any]:
    """The context with the current step. A node's hooks get the one from before it ran."""
    step = Run.of(ctx).journal.current_step
    return replace(ctx, run_step=step) if step > ctx.run_step else ctx


def _is_replayed_failure(ctx: RunContext[Any], error: Exception) -> bool:
    if isinstance(error, ModelAPIError):
        return False
    return isinstance(error, UnexpectedModelBehavior) and Run.of(ctx).journal.is_replayed(ctx)


def _is_plain_answer(response: ModelResponse) -> bool:
    is_withheld = notes.WITHHELD_KEY in (response.metadata or {})
    return bool((response.text or "").strip()) and not response.tool_calls and not is_withheld


def _joined(beginning: str, response: ModelResponse) -> str:
    """The answer so far. A model that is asked for the rest may repeat some of it, or all."""
    rest = "".join(part.content for part in response.parts if isinstance(part, TextPart))
    opening = rest[:_OVERLAP_CHARS]
    for start in (0, beginning.rfind(opening)):
        if start >= 0 and len(beginning) - start >= min(_OVERLAP_CHARS, len(beginning)):
            if rest.startswith(beginning[start:]):
                return beginning[:start] + rest
    return beginning + rest


def _request(note: str) -> ModelRequestNode[Any, Any]:
    return ModelRequestNode(ModelRequest([notes.note(note)]))
