"""The `EvictionCapability`."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse

from backstay.agent import tokens
from backstay.agent.backends.archive import FOLDER, Archive
from backstay.agent.context import previews
from backstay.agent.context.archiving import READERS, Archiving
from backstay.agent.files.places import archive_of
from backstay.agent.files.shortened import take_back_pages
from backstay.agent.history import swapped, unanswered_from
from backstay.core import limits


@dataclass
class EvictionCapability(Archiving):
    """Swaps oversized tool output for a preview and a path, before the model is sent it.

    Args:
        token_limit: The most that the results of one response may take, alone or together.
    """

    token_limit: int = limits.RESULT_TOKENS
    id: str | None = field(default="backstay_eviction", kw_only=True)

    checkpointed = ()

    def __post_init__(self) -> None:
        if self.token_limit < 1:
            raise ValueError("The eviction limit must be positive. None turns eviction off.")

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        start = unanswered_from(messages)
        messages = [*messages[:start], *map(_mended, messages[start:])]
        archive = archive_of(ctx)
        # A front end keeps the results that it was shown, and sends them back whole.
        first = 0 if ctx.run_step == 1 else max(0, start - 1)
        starts = [at for at in range(first, start) if isinstance(messages[at], ModelResponse)]
        swaps: dict[int, Any] = {}
        for begin, end in pairwise([*(starts or [0]), len(messages)]):
            swaps |= self._previews(messages[begin:end], archive)
        if not swaps:
            return messages
        await archive.save(steps_back=1)
        shortened = [swapped(message, swaps) for message in messages]
        await take_back_pages(ctx, messages, shortened)
        return shortened

    def _previews(self, step: list[ModelMessage], archive: Archive) -> dict[int, Any]:
        """By `id`, what takes the place of the results in one step."""
        pages = _archive_reads(step[0]) if step else set()
        given = [
            part
            for message in step
            for part in message.parts
            if previews.is_output(part) and getattr(part, "tool_call_id", None) not in pages
        ]
        parts = previews.fit(given, list(map(tokens.of_part, given)), self.token_limit, archive)
        return {id(old): new for old, new in zip(given, parts, strict=True) if new is not old}


def _mended(message: ModelMessage) -> Any:
    swaps = {id(part): new for part in message.parts if (new := previews.mended(part)) is not part}
    return swapped(message, swaps)


def _archive_reads(response: ModelMessage) -> set[str]:
    """Pages of evicted output are bounded already, and evicting them would never end."""
    calls = response.tool_calls if isinstance(response, ModelResponse) else []
    return {
        call.tool_call_id
        for call in calls
        if call.tool_name in READERS
        and (call.tool_name.startswith("archive_") or FOLDER in _path_of(call.args_as_dict()))
    }


def _path_of(args: dict[str, Any]) -> str:
    return str(args.get("file_path") or args.get("path"))
