"""The `InputGuard` capability."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from typing import Any

from pydantic_ai import CallToolsNode, ModelRequestNode, RunContext, UserPromptNode
from pydantic_ai.capabilities import AgentNode, NodeResult
from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    TextContent,
    UserContent,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestContext

from backstay.core.codec import digest
from backstay.core.errors import GuardBlocked
from backstay.core.text import text_in
from backstay.guards.verdicts import Guard, Verdict, ask, note_block
from backstay.runtime import notes
from backstay.runtime.history import unanswered_from
from backstay.runtime.masking import is_text, masked
from backstay.runtime.run import Run

Content = str | Sequence[UserContent]

_LEFT_OUT = "A message to you was blocked by a guard, and is left out."


@dataclass
class InputGuard(Guard):
    """Judges the prompt, and each message that reaches the run later, before the model sees it.

    Args:
        guard: A plain or async function of `(text)` or `(ctx, text)`.
        inherit: Also judge the tasks that sub-agents are given.
    """

    inherit: bool = field(default=True, kw_only=True)
    _passed: set[str] = field(default_factory=set, init=False, repr=False)
    """The digests of texts that need no verdict."""

    backstay_stage = "input_guard"
    parameters = ("text",)
    checkpointed = ("_passed",)

    def for_subagent(self, ctx: RunContext[Any]) -> "InputGuard | None":
        return self if self.inherit else None

    async def before_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]"
    ) -> "AgentNode[Any]":
        def stop(verdict: Verdict) -> None:  # before it is recorded: a resume asks the guard again
            raise _blocked(ctx, "the prompt", verdict, ctx.messages)

        # This early, since a run that is given approvals calls tools before its first request.
        if isinstance(node, UserPromptNode) and node.user_prompt is not None:
            node.user_prompt = await self._judge(ctx, node.user_prompt, stop)
        return node

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]", result: "NodeResult[Any]"
    ) -> "NodeResult[Any]":
        if isinstance(node, UserPromptNode) and isinstance(result, ModelRequestNode):
            # A request that the given history ends with belongs to the caller, and must not change.
            result.request.parts = list(map(copy, result.request.parts))
        elif isinstance(node, CallToolsNode) and isinstance(result, ModelRequestNode):
            if node.model_response.tool_calls:  # what tools attached is not the user's input
                self._pass(ctx, *(part.content for part in _new_prompts([result.request])))
        return result

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        await self._screen(ctx, messages)
        return messages

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        await self._screen(ctx, request_context.messages)  # what other hooks have added since
        return request_context

    async def _screen(self, ctx: RunContext[Any], messages: Sequence[ModelMessage]) -> None:
        refusals: list[Verdict] = []
        for part in _new_prompts(messages):
            # In place, since the event that announces a queued message holds this same part.
            part.content = await self._judge(ctx, part.content, refusals.append)
        for refusal in refusals:
            await note_block(ctx, "a message", refusal.reason)
        if refusals:
            raise _blocked(ctx, "a message", refusals[0], messages)

    async def _judge(
        self, ctx: RunContext[Any], content: Content, on_refusal: Callable[[Verdict], None]
    ) -> Content:
        """Judge `content`, and return what replaces it. A replayed refusal skips `on_refusal`."""
        run = Run.of(ctx)
        text = run.masker.mask(_text_of(content))
        if digest(text) in self._passed:
            return content

        async def decide() -> dict[str, Any]:
            verdict = await ask(self.guard, ctx, text=text)
            if verdict.action == "rewrite" and not isinstance(verdict.value, str):
                verdict = Verdict.block("The guard rewrote the input to something other than text.")
            if not verdict.passes:
                on_refusal(verdict)
            return asdict(verdict)

        verdict = Verdict(**await run.journal.once(ctx, f"input_guard:{digest(text)}", decide))
        if not verdict.passes:
            return notes.note(_LEFT_OUT).content
        if verdict.action == "rewrite":
            content = _with_text(content, run.masker.mask(verdict.value))
            for earlier in takewhile(lambda it: it is not self, run.all(InputGuard)):
                earlier._pass(ctx, content)  # it has had its turn
        self._pass(ctx, content)
        return content

    def _pass(self, ctx: RunContext[Any], *contents: Content) -> None:
        self._passed.update(digest(Run.of(ctx).masker.mask(_text_of(it))) for it in contents)


def _blocked(
    ctx: RunContext[Any], what: str, verdict: Verdict, history: Sequence[ModelMessage]
) -> GuardBlocked:
    message = f"An input guard blocked {what}. {verdict.reason}"
    history = masked(history, Run.of(ctx).masker)
    return GuardBlocked(message, history, stage="input", reason=verdict.reason)


def _new_prompts(messages: Sequence[ModelMessage]) -> Iterator[UserPromptPart]:
    """The user's messages that the model has not seen yet, without Backstay's notes."""
    for message in messages[unanswered_from(messages) :]:
        for part in message.parts:
            if isinstance(part, UserPromptPart) and not notes.kind_of(part):
                yield part


def _as_text(item: UserContent) -> str | None:
    if isinstance(item, BinaryContent) and is_text(item):
        return text_in(item.data) or item.data.decode(errors="replace")
    content = item.content if isinstance(item, TextContent) else item
    return content if isinstance(content, str) else None


def _text_of(content: Content) -> str:
    texts = [content] if isinstance(content, str) else map(_as_text, content)
    return "\n".join(text for text in texts if text is not None)


def _with_text(content: Content, text: str) -> Content:
    media = [] if isinstance(content, str) else [i for i in content if _as_text(i) is None]
    return [text, *media] if media else text
