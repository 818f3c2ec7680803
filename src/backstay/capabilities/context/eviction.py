"""The `EvictionCapability`."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart

from backstay.capabilities.backends.archive import FOLDER, ContextArchive
from backstay.capabilities.context import previews
from backstay.capabilities.context.archive_tools import READERS, ArchiveTools, mark_pages_unread
from backstay.capabilities.files.paths import archive_of
from backstay.core import limits
from backstay.runtime import tokens
from backstay.runtime.history import path_in, swapped, unanswered_from
from backstay.runtime.run import Run
from backstay.runtime.window import result_tokens, room_of

_READS_MAY_TAKE = 0.8  # of the room


@dataclass
class EvictionCapability(ArchiveTools):
    """Swaps oversized tool output for a preview and a path, before the model is sent it.

    Args:
        token_limit: The most that a result may take, and the results of one response together
            once the window is short of room.
    """

    token_limit: int = limits.RESULT_TOKENS
    id: str | None = field(default="backstay_eviction", kw_only=True)

    backstay_stage = "eviction"

    def __post_init__(self) -> None:
        if self.token_limit < 1:
            raise ValueError("The eviction limit must be positive. None turns eviction off.")

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        start = unanswered_from(messages)
        messages = [*messages[:start], *map(_well_formed, messages[start:])]
        archive = archive_of(ctx)
        # A front end keeps the results that it was shown, and sends them back whole.
        first = 0 if ctx.run_step == 1 else max(0, start - 1)
        starts = [at for at in range(first, start) if isinstance(messages[at], ModelResponse)]
        swaps: dict[int, Any] = {}
        for begin, end in pairwise([*(starts or [0]), len(messages)]):
            swaps |= await self._previews(ctx, messages[begin:end], archive)
        if not swaps:
            return messages
        await archive.save(steps_back=1)
        shortened = [swapped(message, swaps) for message in messages]
        await mark_pages_unread(ctx, messages, shortened)
        return shortened

    async def _previews(
        self, ctx: RunContext[Any], step: list[ModelMessage], archive: ContextArchive
    ) -> dict[int, Any]:
        """The previews that replace one step's results, by the `id` of each result."""
        calls = step[0].tool_calls if step and isinstance(step[0], ModelResponse) else []
        pages = set(map(_id_of, filter(_reads_archive, calls)))
        outputs = (part for message in step for part in message.parts if previews.is_output(part))
        given = [part for part in outputs if _id_of(part) not in pages]
        room = room_of(ctx)
        limit = min(self.token_limit, result_tokens(room))
        sizes = list(map(tokens.of_part, given))
        if sum(sizes) <= limit:
            return {}
        if max(sizes) <= limit and sum(sizes) <= _READS_MAY_TAKE * room:
            if await Run.of(ctx).journal.applies(ctx, "results_fit"):
                return {}

        asked_for = {call.tool_call_id for call in calls if _is_read(ctx, call)}
        reads = [part for part in given if _id_of(part) in asked_for]
        others = [part for part in given if _id_of(part) not in asked_for]
        each = [short for part in reads for short in previews.fit([part], limit, archive)]
        together = previews.fit(each, max(limit, int(_READS_MAY_TAKE * room)), archive)
        parts = [*together, *previews.fit(others, limit, archive)]
        pairs = zip([*reads, *others], parts, strict=True)
        return {id(old): new for old, new in pairs if new is not old}


def _well_formed(message: ModelMessage) -> Any:
    swaps = {
        id(part): new
        for part in message.parts
        if (new := previews.without_surrogates(part)) is not part
    }
    return swapped(message, swaps)


def _id_of(part: object) -> str | None:
    return getattr(part, "tool_call_id", None)


def _is_read(ctx: RunContext[Any], call: ToolCallPart) -> bool:
    """Whether the model asked for just this content: a file, or what it has had a preview of."""
    tool = ctx.tool_manager.get_tool_def(call.tool_name) if ctx.tool_manager else None
    if path_in(call) or (tool and tool.annotations and tool.annotations.read_only):
        return True
    made = (c for m in ctx.messages if isinstance(m, ModelResponse) for c in m.tool_calls)
    return sum((c.tool_name, c.args) == (call.tool_name, call.args) for c in made) > 1


def _reads_archive(call: ToolCallPart) -> bool:
    """Whether the call reads the archive. Evicting such a page again would never end."""
    name = call.tool_name
    return name in READERS and (name.startswith("archive_") or FOLDER in (path_in(call) or ""))
