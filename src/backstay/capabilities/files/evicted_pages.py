"""A page that is shortened on its way to the model does not count as read."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelMessage, ToolReturnPart

from backstay.capabilities.builtin_tools import user_tool_names
from backstay.capabilities.files import read_tracking, versioned
from backstay.capabilities.files.capability import Files
from backstay.capabilities.files.paths import explaining_errors, locate
from backstay.core.codec import digest
from backstay.runtime.history import last_response, unanswered
from backstay.runtime.run import Run


async def take_back_pages(
    ctx: RunContext[Any], before: Sequence[ModelMessage], after: Sequence[ModelMessage]
) -> None:
    """Of the pages that were about to be sent, note those that the rewritten history lacks."""
    run = Run.of(ctx)
    if run.journal.is_replayed(ctx) or not run.all(Files) or "read" in user_tool_names(ctx):
        return
    lost = {call for call, _ in _pages(before).items() - _pages(after).items()}
    reads = [c.args_as_dict() for c in last_response(before).tool_calls if c.tool_call_id in lost]

    async def take_back() -> None:
        for args in reads:
            with suppress(ToolFailed, KeyError, ValueError), explaining_errors(""):
                place = await locate(ctx, args["file_path"])
                start = int(args.get("offset", 1)), int(args.get("column", 1))
                if artifacts := versioned.artifacts_of(ctx):
                    await artifacts.not_shown(place, start)
                else:
                    await read_tracking.mark_unread(ctx, place, start)

    if reads:
        await run.journal.once(ctx, f"unread:{digest(sorted(lost))}", take_back)


def _pages(messages: Sequence[ModelMessage]) -> dict[str, int]:
    results = (part for part in unanswered(messages) if isinstance(part, ToolReturnPart))
    return {
        part.tool_call_id: id(part.content)
        for part in results
        if part.tool_name == "read" and part.outcome == "success"
    }
