"""The tools for changes that a person reviews."""

from typing import Any

from pydantic_ai import RunContext

from backstay.capabilities.files.paths import explaining_errors, locate
from backstay.capabilities.files.versioned import Artifacts
from backstay.capabilities.threads.session import Session


async def propose(
    ctx: RunContext[Session[Any]],
    file_path: str,
    rationale: str,
    content: str,
    old_string: str | None = None,
) -> str:
    """Propose a change for a person to review, and go on. A note will bring the decision.

    Args:
        content: The whole new file, or what replaces old_string.
    """
    with explaining_errors(file_path):
        place = await locate(ctx, file_path)
    number = await Artifacts(ctx, ctx.deps.backend).propose(place, rationale, old_string, content)
    return f"Proposal {number} is open. {file_path} stays as it is until a person accepts it."


async def withdraw(ctx: RunContext[Session[Any]], proposal: int) -> str:
    """Take back an open proposal of yours."""
    await ctx.deps.workspace.withdraw(proposal)
    return f"Proposal {proposal} is withdrawn."
