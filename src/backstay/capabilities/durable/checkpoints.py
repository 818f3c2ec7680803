"""Checkpoints: a resumed run replays its first step, and then leaps to the latest of them.

The leap must give the state that replay would. So each capability has to name, in `checkpointed`,
the attributes that it keeps from step to step, and no skipped call may need to run again.
"""

from collections.abc import Iterator
from typing import Any

import pydantic_ai
from pydantic_ai import ModelRequestNode, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import ToolsetTool
from pydantic_ai.usage import RunUsage

from backstay.capabilities.durable.inbox import Inbox
from backstay.core import limits
from backstay.core.codec import digest
from backstay.runtime import fingerprints
from backstay.runtime.journal import Journal
from backstay.runtime.masking import holds_secret
from backstay.runtime.upstream import Graph, GraphSnapshot
from backstay.store import checkpoints

Node = ModelRequestNode[Any, Any]

_LAYOUT = 2  # of the state that is stored; a checkpoint with another one is passed over

# pydantic-ai's own capabilities that know only what is in the history or in the graph's state.
_BUILT_IN = {
    *("ToolSearch", "PendingMessageDrainCapability", "WorkspaceEnsurer"),
    *("Instrumentation", "LocalWorkspace", "RetryOnModelErrors", "Thinking", "Toolset"),
}


class SkipOldEvents(AbstractCapability[Any]):
    """Lets a run that streams use checkpoints: its listener does without the steps leapt over."""

    checkpointed = ()

    def for_subagent(self, ctx: RunContext[Any]) -> None:
        return None


class Checkpoints:
    def __init__(self, journal: Journal, inbox: Inbox, graph: Graph) -> None:
        self._recorder = journal
        self._mailbox = inbox
        self._graph = graph
        self._allowed = journal.root is journal and graph.can_be_copied
        self._setup: dict[str, str] = {}
        self._tools: set[str] = set()
        self._key = ""
        self._step = 0

    def before_request(self, ctx: RunContext[Any], request: ModelRequestContext) -> None:
        if not self._allowed:
            return
        tools = (ctx.tool_manager and ctx.tool_manager.tools) or {}
        capabilities = ctx.capabilities.values()
        if ctx.run_step == 1:
            self._setup, self._tools = fingerprints.setup(request), set(tools)
        self._allowed = (
            (not request.streaming or any(isinstance(c, SkipOldEvents) for c in capabilities))
            and tools.keys() == self._tools
            and all(map(_can_skip, tools.values()))
            and all(_names_in(c) is not None for c in capabilities)
        )

    async def between_steps(self, ctx: RunContext[Any], node: Node) -> Node:
        """The node to go on with."""
        journal, step = self._recorder, ctx.run_step
        if not (self._allowed and self._graph.is_at_rest):
            return node
        if not self._key:
            self._key = self._key_of(ctx)
            if journal.answered_steps >= limits.CHECKPOINT_STEPS:
                return await self._restore(ctx) or node
        elif step > journal.answered_steps and step >= self._step + limits.CHECKPOINT_STEPS:
            await self._save(ctx, node)
        return node

    def _key_of(self, ctx: RunContext[Any]) -> str:
        """A checkpoint serves only an attempt that has begun as the one that made it did."""
        others = (c for c in ctx.capabilities.values() if not isinstance(c, SkipOldEvents))
        kinds = [type(capability).__qualname__ for capability in others]
        attributes = [name for _, name in _attributes(ctx)]
        so_far = fingerprints.origin(None, ctx.messages), JSON_CODEC.dump(RunUsage, ctx.usage)
        versions = _LAYOUT, pydantic_ai.__version__
        return digest([versions, self._setup, kinds, attributes, so_far, ctx.conversation_id])

    async def _save(self, ctx: RunContext[Any], node: Node) -> None:
        journal, step = self._recorder, ctx.run_step
        values = [getattr(capability, name) for capability, name in _attributes(ctx)]
        has_unrecorded = journal.calls.raised or journal.waiting
        if has_unrecorded or holds_secret([node.request, values], journal.masker):
            return  # the next step may do
        try:
            kept = [JSON_CODEC.dump(type(value), value) for value in values]
            graph, segment, length = self._graph.copy(node.request, journal.masker)
        except ValueError:  # the run can do without, and will be replayed from further back
            self._allowed = False
            return
        reached, mail = sorted(journal.calls.reached), self._mailbox.scanned
        state = {"graph": graph, "kept": kept, "reached": reached, "mail": mail}
        steps, self._step = range(step - length, step + 1), step
        await journal.write(
            lambda tx: checkpoints.save(tx, journal.run_id, self._key, state, segment, steps)
        )

    async def _restore(self, ctx: RunContext[Any]) -> Node | None:
        journal = self._recorder
        found = await journal.store.read(checkpoints.load, journal.run_id, self._key)
        if found is None:
            return None
        state, segments = found
        snapshot = GraphSnapshot.read(state["graph"], segments)
        kept = [
            (capability, name, JSON_CODEC.load(type(getattr(capability, name)), value))
            for (capability, name), value in zip(_attributes(ctx), state["kept"], strict=True)
        ]
        # Replay would mask a secret that has been added since, before anything was made of it.
        if holds_secret([snapshot.messages, [value for *_, value in kept]], journal.masker):
            return None
        for attribute in kept:
            setattr(*attribute)
        self._step, self._mailbox.scanned = snapshot.state["step"], state["mail"]
        journal.skip_to(self._step, reached=set(state["reached"]))
        return self._graph.restore(snapshot)


def _can_skip(tool: ToolsetTool[Any]) -> bool:
    """Whether replaying a call runs none of the user's code."""
    definition = tool.tool_def
    return not (definition.durable is False or definition.tool_kind or tool.args_validator_func)


def _names_in(capability: AbstractCapability[Any]) -> tuple[str, ...] | None:
    kind = type(capability)
    if kind.__module__.startswith("pydantic_ai.") and kind.__name__ in _BUILT_IN:
        return ()
    names: tuple[str, ...] | None = vars(kind).get("checkpointed")  # a subclass may keep more
    return names


def _attributes(ctx: RunContext[Any]) -> Iterator[tuple[AbstractCapability[Any], str]]:
    for capability in ctx.capabilities.values():
        for name in _names_in(capability) or ():
            yield capability, name
