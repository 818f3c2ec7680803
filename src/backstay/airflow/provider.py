"""The provider's metadata, which Airflow finds through an entry point."""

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
            _connection_type(
                "backstay_llm",
                "ModelHook",
                "Backstay model",
                {"password": "API key", "host": "Base URL"},
                '{"model": "anthropic:claude-sonnet-4-6"}',
            ),
            _connection_type(
                "backstay_mcp",
                "MCPHook",
                "Backstay MCP server",
                {"password": "Bearer token", "host": "URL"},
                '{"transport": "stdio", "command": "...", "args": []}',
            ),
        ],
        "extra-links": ["backstay.airflow.operator.RunLink"],
    }


def _connection_type(
    kind: str, hook: str, name: str, labels: dict[str, str], extra: str
) -> dict[str, Any]:
    return {
        "connection-type": kind,
        "hook-class-name": f"backstay.airflow.hooks.{hook}",
        "hook-name": name,
        "ui-field-behaviour": {
            "hidden-fields": ["schema", "port", "login"],
            "relabeling": labels,
            "placeholders": {"extra": extra},
        },
    }
