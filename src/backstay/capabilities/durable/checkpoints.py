"""Checkpoints: a resumed run replays its first step, and then restores the latest of them.

That must give the state that replay would. So each capability has to name, in `checkpointed`,
the attributes that it keeps from step to step, and no skipped call may need to run again.

If a later pydantic-ai keeps state that we do not know, runs are replayed in full. So is a stream,
unless its run says otherwise, since a listener may build its whole view from the old events.
"""

import logging
from collections.abc import Iterator
from typing import Any

import pydantic_ai
from pydantic_ai import ModelRequestNode, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import ToolsetTool
from pydantic_ai.usage import RunUsage

from backstay.capabilities.durable.inbox import RunInbox
from backstay.capabilities.durable.tool_calls import StepCalls, ToolCalls
from backstay.core import limits
from backstay.runtime import fingerprints, upstream
from backstay.runtime.masking import holds_secret, masked
from backstay.runtime.run import Feature, Run, RunPart
from backstay.runtime.upstream import Graph, GraphSnapshot
from backstay.store import checkpoints

RequestNode = ModelRequestNode[Any, Any]

_LAYOUT = 2  # of the state that is stored; a checkpoint with another one is passed over

logger = logging.getLogger("backstay")


class SkipOldEvents(Feature):
    """Lets a streaming run use checkpoints. Its listener gets no events of skipped steps."""

    is_inherited = False

    def join(self, run: Run) -> None:
        run.skips_old_events = True


class Checkpoints(RunPart):
    """Writes a run's checkpoints, and restores the latest when the run is resumed."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._journal, self._inbox = run.stored_journal, run.state(RunInbox)
        self._obstacle = ""
        """Why this run cannot use checkpoints."""
        self._has_told = False
        self._setup: dict[str, str] = {}
        self._tools: set[str] = set()
        self._key = ""
        self._step = 0
        self._graph: Graph | None = None

    def before_request(self, ctx: RunContext[Any], request: ModelRequestContext) -> None:
        tools = upstream.tools_of(ctx)
        if ctx.run_step == 1:
            self._setup, self._tools = fingerprints.setup(request), set(tools)
            self._obstacle = self._lasting_obstacle(ctx)
        if self._obstacle:
            if ctx.run_step >= limits.CHECKPOINT_STEPS and not self._has_told:
                self._has_told = True
                said = "Run %r writes no checkpoints, so a resume replays its steps: %s."
                level = logging.INFO if self._journal.parent else logging.WARNING
                logger.log(level, said, self._run.id, self._obstacle)
        elif request.streaming and not self._run.skips_old_events:
            self._obstacle = "it streams, and lacks SkipOldEvents"
        elif tools.keys() != self._tools:
            self._obstacle = "its list of tools has changed"
        elif name := next((name for name, tool in tools.items() if not _can_skip(tool)), None):
            self._obstacle = f"a replay has to run code of the tool {name!r}"

    def _lasting_obstacle(self, ctx: RunContext[Any]) -> str:
        if self._journal.parent:
            return "it is part of another run"
        self._graph = Graph.of(ctx)
        if not self._graph.can_be_copied:
            return "this release of pydantic-ai keeps state that Backstay does not know"
        unknown = (type(c).__name__ for c in ctx.capabilities.values() if _checkpointed(c) is None)
        return next((f"the capability {name} has no `checkpointed`" for name in unknown), "")

    async def between_steps(self, ctx: RunContext[Any], node: RequestNode) -> RequestNode:
        """Save or restore a checkpoint if one is due, and return the node to go on with."""
        journal, step, graph = self._journal, ctx.run_step, self._graph
        if self._obstacle or not (graph and graph.is_at_rest):
            return node
        if not self._key:
            self._key = self._key_of(ctx)
            if journal.answered_steps > step:
                return await self._restore(ctx, graph) or node
        elif not journal.is_past(step):
            # A run that has paused is likely to pause again, so it saves the step that it woke in.
            has_woken = step == journal.answered_steps
            gap = limits.RESUMED_CHECKPOINT_STEPS if has_woken else limits.CHECKPOINT_STEPS
            if step >= self._step + gap:
                await self._save(ctx, graph, node)
        return node

    def _key_of(self, ctx: RunContext[Any]) -> str:
        """A digest of how this attempt began. Only a checkpoint with the same key is restored."""
        others = (c for c in ctx.capabilities.values() if not isinstance(c, SkipOldEvents))
        kinds = [type(capability).__qualname__ for capability in others]
        attributes = [name for _, name in _attributes(ctx)]
        so_far = fingerprints.origin(None, ctx.messages), JSON_CODEC.dump(RunUsage, ctx.usage)
        versions = _LAYOUT, pydantic_ai.__version__
        setup = [versions, {**self._setup, "model": None}, kinds, attributes, so_far]
        return checkpoints.key_for(setup, self._setup.get("model", ""))

    async def _save(self, ctx: RunContext[Any], graph: Graph, node: RequestNode) -> None:
        journal, step = self._journal, ctx.run_step
        values = [getattr(capability, name) for capability, name in _attributes(ctx)]
        calls = self._run.state(ToolCalls).step
        has_unrecorded = calls.raised or self._run.waiting
        if has_unrecorded or holds_secret([node.request, values], journal.masker):
            return  # try again after the next step
        try:
            kept = [JSON_CODEC.dump(type(value), value) for value in values]
            copied, segment, length = graph.copy(node.request, lambda m: masked(m, journal.masker))
        except ValueError as error:  # the run can do without, and is replayed from further back
            self._obstacle = str(error).rstrip(".")
            return
        reached, mail = sorted(calls.reached), self._inbox.scanned
        state = {"graph": copied, "kept": kept, "reached": reached, "mail": mail}
        steps, self._step = range(step - length, step + 1), step
        await journal.write(
            lambda tx: checkpoints.save(tx, journal.run_id, self._key, state, segment, steps)
        )

    async def _restore(self, ctx: RunContext[Any], graph: Graph) -> RequestNode | None:
        journal = self._journal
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
        snapshot.relabel(ctx)
        for attribute in kept:
            setattr(*attribute)
        self._step, self._inbox.scanned = snapshot.state["step"], state["mail"]
        journal.skip_to(self._step)
        self._run.state(ToolCalls).step = StepCalls(reached=set(state["reached"]))
        return graph.restore(snapshot)


def _can_skip(tool: ToolsetTool[Any]) -> bool:
    """Whether replaying a call runs none of the user's code."""
    definition = tool.tool_def
    return not (definition.durable is False or definition.tool_kind or tool.args_validator_func)


def _checkpointed(capability: AbstractCapability[Any]) -> tuple[str, ...] | None:
    kind = type(capability)
    if upstream.is_stateless(kind):
        return ()
    if isinstance(capability, Feature) and kind.__module__.startswith("backstay."):
        return capability.checkpointed
    names: tuple[str, ...] | None = vars(kind).get("checkpointed")  # a subclass may keep more
    return names


def _attributes(ctx: RunContext[Any]) -> Iterator[tuple[AbstractCapability[Any], str]]:
    for capability in ctx.capabilities.values():
        for name in _checkpointed(capability) or ():
            yield capability, name
