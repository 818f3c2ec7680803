"""Calling a toolset's tools as a model would."""

from pydantic_ai import Agent

from backstay.testing import ScriptedModel
from tests.support.helpers import returns


async def answers(toolsets, *turns, **options):
    """The tool results of these turns, on a plain agent. A failure begins with `failed: `."""
    toolsets = toolsets if isinstance(toolsets, list) else [toolsets]
    run_id = options.pop("run_id", None)
    agent = Agent(ScriptedModel([*turns, "done"]), name="test", toolsets=toolsets, **options)
    result = await agent.run("go", run_id=run_id)
    return [f"failed: {p.content}" if p.outcome == "failed" else p.content for p in returns(result)]


async def definitions(toolset):
    """The tools that a model is offered, by name."""
    seen = {}

    def note(ctx, tool):
        seen[tool.name] = tool
        return True

    await answers(toolset.filtered(note))
    return seen
