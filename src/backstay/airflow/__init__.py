"""The Airflow provider: agents as tasks.

A Dag file is imported again and again, so `operator`, `decorators` and `hooks` do without
pydantic-ai. `attempt` brings it in when a task runs.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from backstay.airflow.decorators import agent_task
    from backstay.airflow.hook_tools import HookToolset
    from backstay.airflow.hooks import MCPHook, ModelHook, StoreHook
    from backstay.airflow.operator import AgentOperator
    from backstay.airflow.toolsets import MCPToolset, SQLToolset

__all__ = [
    "AgentOperator",
    "HookToolset",
    "MCPHook",
    "MCPToolset",
    "ModelHook",
    "SQLToolset",
    "StoreHook",
    "agent_task",
]

_MODULES = {
    "AgentOperator": "operator",
    "HookToolset": "hook_tools",
    "MCPHook": "hooks",
    "MCPToolset": "toolsets",
    "ModelHook": "hooks",
    "SQLToolset": "toolsets",
    "StoreHook": "hooks",
    "agent_task": "decorators",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if find_spec("airflow") is None:
            raise ImportError(f"{name} needs the extra: pip install 'backstay[airflow]'")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
