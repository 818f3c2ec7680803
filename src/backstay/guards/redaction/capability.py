"""The `Redact` capability."""

import os
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import SecretStr
from pydantic_ai import AgentRunResult, ModelRequestNode, RunContext, ToolDefinition, UserPromptNode
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    AgentNode,
    CombinedCapability,
    NodeResult,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.messages import AgentStreamEvent, ModelMessage
from pydantic_ai.models import Model

from backstay.capabilities import unknown_tools
from backstay.core.masking import Rules, combined
from backstay.guards.redaction.boundary import RedactBoundary
from backstay.guards.redaction.history import HistoryMasker
from backstay.guards.redaction.logs import install_log_masking
from backstay.guards.redaction.spans import MaskedSpans
from backstay.guards.redaction.unmask import Vault
from backstay.runtime import batch_api
from backstay.runtime.masking import holds_secret, masked, masked_error
from backstay.runtime.run import Feature, Run, activated
from backstay.runtime.secret_fields import masked_data
from backstay.store import sealed

T = TypeVar("T")
Secrets = Iterable[str | SecretStr]


@dataclass(init=False, repr=False, eq=False)  # a spec can name only dataclasses
class Redact(Feature):
    """Keeps secrets from the model, the store, logs and events. Placeholders take their place.

    Args:
        secrets: Values to mask, also when percent-encoded, JSON-escaped or in base64; or a quick
            function that returns those known so far.
        pii: Also mask e-mail addresses, cards, IBANs, US social security numbers, IP addresses
            and phone numbers.
        tokens: Also mask keys and tokens of well-known formats.
        reveal: The tools that are given real values for the placeholders in their arguments.
        key: What keeps short values from being guessed from their placeholders. By default,
            `BACKSTAY_REDACT_KEY`, or a key in the user's data folder.
    """

    backstay_stage = "redact"

    def __init__(
        self,
        secrets: Secrets | Callable[[], Iterable[str]] = (),
        *,
        pii: bool = False,
        tokens: bool = True,
        reveal: Iterable[str] = (),
        key: str | None = None,
    ) -> None:
        added: list[str] = []
        source = secrets if callable(secrets) else tuple
        private_key = key.encode if key else sealed.private_key
        self._added = added
        self._reveal = frozenset([reveal] if isinstance(reveal, str) else reveal)
        self._vault = Vault(private_key)
        self.masker = Rules(
            lambda: (*added, *source()),
            tokens=tokens,
            pii=pii,
            private_key=private_key,
            on_found=self._vault.remember if self._reveal else None,
        )
        if not callable(secrets):
            self.add(*([secrets] if isinstance(secrets, str | SecretStr) else secrets))

    @classmethod
    def from_spec(
        cls,
        env: list[str] | str = "",
        *,
        pii: bool = False,
        tokens: bool = True,
        reveal: Sequence[str] = (),
    ) -> "Redact":
        """Read the secrets from environment variables, since a spec file is no place for them."""
        names = env.split() if isinstance(env, str) else env
        if unset := sum(name not in os.environ for name in names):  # a name may be a pasted secret
            raise ValueError(f"`env` names environment variables, and {unset} of them are not set.")
        return cls([os.environ[name] for name in names], pii=pii, tokens=tokens, reveal=reveal)

    def add(self, *secrets: str | SecretStr) -> None:
        """Mask these too from now on, also in runs that are under way."""
        for secret in secrets:
            value = secret.get_secret_value() if isinstance(secret, SecretStr) else secret
            if not isinstance(value, str):
                raise TypeError(f"A secret is a string, not {type(value).__name__}.")
            if value not in self._added:
                self._added.append(value)

    def mask(self, value: T) -> T:
        """A text, or anything with texts inside it, as the model would be shown it."""
        safe: T = masked_data(value, self.masker)
        return safe

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Redact) and other.masker is self.masker

    def join(self, run: Run) -> None:
        run.masker = combined(run.masker, self.masker)
        self._history = HistoryMasker(self.masker)

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        return CombinedCapability([MaskedSpans(self.masker), copy(self), self._boundary()])

    def get_wrapper_model(self, model: Model) -> Model | None:
        return batch_api.lowered(model)  # beneath the boundary, which masks what is sent

    def _boundary(self) -> RedactBoundary:
        return RedactBoundary(self.masker, self._vault, self._reveal)

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        install_log_masking()
        with activated(Run.of(ctx)):
            try:
                return await handler()
            except Exception as error:
                if (safe := masked_error(error, self.masker)) is error:
                    raise
        raise safe  # out here, so that the first error is not its context

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        if ctx.run_step == 1 and self._reveal and Run.of(ctx).parent is None:
            unknown_tools.warn(self._reveal, ctx, tool_defs)
        return tool_defs

    async def after_run(
        self, ctx: RunContext[Any], *, result: AgentRunResult[Any]
    ) -> AgentRunResult[Any]:
        history = result.all_messages()  # hooks can add to a request after `process_history`
        history[:] = await self._cleaned(ctx, history)
        return result

    async def before_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]"
    ) -> "AgentNode[Any]":
        if isinstance(node, UserPromptNode):
            node.user_prompt = await self._keep(ctx, node.user_prompt)
            node.deferred_tool_results = self.mask(node.deferred_tool_results)
        elif isinstance(node, ModelRequestNode) and holds_secret(node.request.parts, self.masker):
            node.request.parts = await self._keep(ctx, node.request.parts)
        return node

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]", result: "NodeResult[Any]"
    ) -> "NodeResult[Any]":
        if isinstance(node, ModelRequestNode):  # a hook may have left only a copy in the history
            await self._cleaned(ctx, [node.request])
        return result

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        return await self._cleaned(ctx, messages)

    async def _cleaned(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        """Mask messages. This run's are changed in place, as `result.conversation` shares them."""
        if (safe := self._history.masked(messages)) is messages:
            return messages
        changes = [(old, new) for old, new in zip(messages, safe, strict=True) if new is not old]
        await self._keep(ctx, [new for _, new in changes])
        for old, new in changes:
            if old.run_id == ctx.run_id:
                vars(old).update(vars(new))
        return self._history.masked(messages)

    async def _keep(self, ctx: RunContext[Any], value: object) -> Any:
        return await self._boundary().keep(ctx, value)

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, args: Any, handler: WrapToolExecuteHandler, **_: Any
    ) -> Any:
        try:  # for what hooks, and the tools of wrapper toolsets, have to say
            return self.mask(await handler(args))
        except Exception as error:
            masked_error(error, self.masker)
            raise

    async def after_output_process(self, ctx: RunContext[Any], *, output: Any, **_: Any) -> Any:
        return masked(output, self.masker)  # the model wrote its fields, so they are no secrets

    has_wrap_run_event_stream = False  # no reason to stream a run that nobody listens to

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        async for event in super().wrap_run_event_stream(ctx, stream=stream):
            is_masked = event.event_kind in ("part_start", "part_delta", "part_end")
            yield event if is_masked else self.mask(event)
