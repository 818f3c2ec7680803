"""A run's start: what a worker needs to make the call of `agent.run` again."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.messages import ModelMessage, ModelRequest, UserContent, UserPromptPart
from pydantic_ai.usage import UsageLimits

from backstay.core.errors import RunMismatch
from backstay.core.masking import NOTHING, Masker
from backstay.core.requests import as_json
from backstay.runtime import fingerprints, upstream
from backstay.runtime.masking import holds_secret
from backstay.runtime.run import Run, capabilities_of_type
from backstay.runtime.secret_fields import masked_data
from backstay.store import schedule, sealed

_OPTIONAL = {"Instrumentation", "NoEarlyAnswer", "SkipOldEvents"}  # a resume may lack these
_MESSAGES = list[ModelMessage]


@dataclass(frozen=True)
class Start:
    """The arguments with which a run began."""

    prompt: str | Sequence[UserContent] | None
    history: Sequence[ModelMessage] = ()
    metadata: dict[str, Any] = field(default_factory=dict)
    conversation_id: str | None = None
    usage_limits: UsageLimits | None = None
    needs: dict[str, int] = field(default_factory=dict)
    """What the call added to the agent, such as a guard. A worker must not go on without it."""

    @classmethod
    def of(cls, ctx: RunContext[Any], options: Sequence[str]) -> "Start":
        own = Counter(map(_label, _agents_own(ctx)))
        needs = {name: count for name, count in _parts(ctx, options).items() if count > own[name]}
        given = ctx.prompt, list(ctx.messages), ctx.metadata or {}
        return cls(*given, ctx.conversation_id, ctx.usage_limits, needs)

    @property
    def context(self) -> dict[str, Any]:
        context = self.metadata.get("context")
        return context if isinstance(context, dict) else {}

    def stored(self, masker: Masker) -> tuple[object, object]:
        """Encode this start for the store. Returns that, and its masked context.

        It has to come back exact, so one that holds a secret is encrypted rather than masked.
        """
        prompt = [] if self.prompt is None else [ModelRequest([UserPromptPart(self.prompt)])]
        data: Any = {
            "prompt": JSON_CODEC.dump(_MESSAGES, prompt),
            "history": JSON_CODEC.dump(_MESSAGES, list(self.history)),
            "metadata": fingerprints.jsonable(self.metadata),
            "conversation_id": self.conversation_id,
            "usage_limits": JSON_CODEC.dump(UsageLimits | None, self.usage_limits),
            "needs": self.needs,
        }
        metadata = data["metadata"]
        shown = masked_data(metadata, masker)
        if masker is not NOTHING:
            if shown != metadata or holds_secret([self.prompt, self.history], masker):
                data = sealed.enveloped(json.dumps(data), schedule.START, masker)
        return data, Start(None, metadata=shown).context

    @classmethod
    def read(cls, data: Any, masker: Masker) -> "Start":
        if isinstance(data, str):
            data = json.loads(sealed.from_envelope(data, schedule.START, masker))
        for message in data["history"]:  # a fork has its files elsewhere, and its deps say where
            if (message.get("workspace_ref") or {}).get("provider") in ("local", "backstay"):
                message["workspace_ref"] = None
        prompts = JSON_CODEC.load(_MESSAGES, data["prompt"])
        return cls(
            prompts[0].parts[0].content if prompts else None,
            JSON_CODEC.load(_MESSAGES, data["history"]),
            data["metadata"],
            data["conversation_id"],
            JSON_CODEC.load(UsageLimits | None, data["usage_limits"]),
            data["needs"],
        )


def with_context(context: object) -> dict[str, Any]:
    """The metadata of a run that has this context."""
    return {} if context is None else {"context": as_json(context, "context")}


def check_needs(ctx: RunContext[Any], options: Sequence[str], needs: dict[str, int]) -> None:
    """Refuse an attempt that lacks what the run's first call added to its agent."""
    if lacking := sorted(Counter(needs) - _parts(ctx, options)) if needs else ():
        raise RunMismatch(
            f"Run {ctx.run_id!r} began with more than its agent has: {', '.join(lacking)}. Make "
            "the same call again to resume it. For a worker to do that, build the agent with "
            "these, or give the Worker its `deps` and `capabilities`."
        )


def _parts(ctx: RunContext[Any], options: Sequence[str]) -> Counter[str]:
    """Count this attempt's capabilities, options, deps and model, by the names an error uses."""
    run, own = Run.of(ctx), {id(capability) for capability in _agents_own(ctx)}
    parts = Counter(options)
    capabilities: list[object] = run.all(AbstractCapability)
    for capability in capabilities:
        tracking = getattr(capability, "tracking", capability)  # a meter stands for its budget
        if getattr(tracking, "budget_usd", None) is not None and id(tracking) not in own:
            parts["a budget of its own"] += 1
        if not upstream.is_of_engine(capability):
            parts[_label(tracking)] += 1
    if ctx.deps is not None:
        parts[f"deps of the type {_label(ctx.deps)}"] += 1
    model = ctx.agent.model if ctx.agent else None
    if model is None or not upstream.is_same_model(model, ctx.model):
        parts[f"the model {ctx.model.model_name}"] += 1
    return Counter({name: count for name, count in parts.items() if name not in _OPTIONAL})


def _agents_own(ctx: RunContext[Any]) -> list[AbstractCapability[Any]]:
    assert ctx.agent is not None
    return capabilities_of_type(ctx.agent.root_capability, AbstractCapability)


def _label(value: object) -> str:
    return type(value).__name__
