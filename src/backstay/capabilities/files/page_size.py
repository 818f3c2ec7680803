"""How much one call of a file tool may return."""

from typing import Any

from pydantic_ai import RunContext

from backstay.core import limits
from backstay.runtime.window import result_tokens, room_of


def page_bytes(ctx: RunContext[Any]) -> int:
    """The most bytes that `read`, `grep`, `ls` or `glob` returns, without its closing note.

    `execute` returns all of its output, because a command cannot be asked for its next page.
    Eviction shortens that output, and keeps the whole of it for `read`.
    """
    # At three bytes a token, a page and its note are below the limit for eviction in any script.
    return min(limits.PAGE_BYTES, 3 * result_tokens(room_of(ctx)) - 200)
