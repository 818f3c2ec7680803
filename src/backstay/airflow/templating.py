"""Finding a task's toolsets, and rendering those that declare template fields."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from airflow.sdk import Context
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.toolsets import AbstractToolset

from backstay.capabilities.subagents import SubAgent

# The first is that of apache-airflow-providers-common-ai, and the second Airflow's own.
_DECLARATIONS = ("agent_template_fields", "template_fields")


def toolsets_in(*arguments: object) -> list[AbstractToolset[Any]]:
    """Find every toolset in the arguments: inside wrappers, capabilities and sub-agents too."""
    seen: dict[int, object] = {}
    pending = list(arguments)
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Mapping):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, AbstractToolset | AbstractCapability | SubAgent):
            pending += vars(value).values()
    return [value for value in seen.values() if isinstance(value, AbstractToolset)]


@contextmanager
def rendered(toolsets: list[AbstractToolset[Any]], context: Context) -> Iterator[None]:
    """Render the toolsets' declared fields for the block, and then restore all their attributes.

    A copy would not do, as a toolset's tools may be bound to the original. Under `dag.test()` the
    next task has the same objects, and must find the templates and no cached connection.
    """
    task: Any = context["task"]
    done = set(map(id, toolsets))  # Airflow would render one again as a field of another
    with ExitStack() as restore:
        for toolset in toolsets:
            fields = {name: None for it in _DECLARATIONS for name in getattr(toolset, it, ())}
            if fields:
                restore.callback(setattr, toolset, "__dict__", dict(vars(toolset)))
                environment = task.get_template_env()
                task._do_render_template_fields(toolset, fields, context, environment, done)
        yield
