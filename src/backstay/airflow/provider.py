"""What Airflow finds through our entry point."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "backstay",
        "name": "Backstay",
        "description": "Durable, budgeted and guarded pydantic-ai agents as tasks.",
        # Of two providers that claim a name, the first in the alphabet gets it.
        "task-decorators": [
            {"name": name, "class-name": "backstay.airflow.decorators.agent_task"}
            for name in ("agent", "backstay")
        ],
        "connection-types": [
            {"connection-type": kind, "hook-class-name": f"backstay.airflow.hooks.{hook}"}
            for kind, hook in {"backstay_llm": "ModelHook", "backstay_mcp": "MCPHook"}.items()
        ],
        "extra-links": ["backstay.airflow.operator.RunLink"],
    }
