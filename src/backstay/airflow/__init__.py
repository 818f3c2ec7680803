"""The Airflow provider: agents as tasks.

A Dag file is imported again and again, so `operator`, `decorators` and `hooks` do without
pydantic-ai. `attempt` brings it in when a task runs.
"""

from importlib.util import find_spec
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from backstay.airflow.decorators import agent_task, task
    from backstay.airflow.durability import TaskDurability
    from backstay.airflow.hook_toolset import HookToolset
    from backstay.airflow.hooks import MCPHook, ModelHook, StoreHook
    from backstay.airflow.object_storage import ObjectStorageToolset
    from backstay.airflow.operator import AgentOperator
    from backstay.airflow.toolsets import AirflowMCPToolset as MCPToolset
    from backstay.airflow.toolsets import AirflowSQLToolset as SQLToolset

__all__ = [
    "AgentOperator",
    "HookToolset",
    "MCPHook",
    "MCPToolset",
    "ModelHook",
    "ObjectStorageToolset",
    "SQLToolset",
    "StoreHook",
    "TaskDurability",
    "agent_task",
    "task",
]

_TARGETS = {
    "AgentOperator": "operator:AgentOperator",
    "HookToolset": "hook_toolset:HookToolset",
    "MCPHook": "hooks:MCPHook",
    "MCPToolset": "toolsets:AirflowMCPToolset",
    "ModelHook": "hooks:ModelHook",
    "ObjectStorageToolset": "object_storage:ObjectStorageToolset",
    "SQLToolset": "toolsets:AirflowSQLToolset",
    "StoreHook": "hooks:StoreHook",
    "TaskDurability": "durability:TaskDurability",
    "agent_task": "decorators:agent_task",
    "task": "decorators:task",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _TARGETS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if find_spec("airflow") is None:
            raise ImportError(f"{name} needs the extra: pip install 'backstay[airflow]'")
        return resolve_name(f"{__name__}.{_TARGETS[name]}")
