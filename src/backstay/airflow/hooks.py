"""Hooks that turn Airflow connections into models, MCP servers and stores.

Connections are read by field, so those made for other providers work whether or not these are
installed.
"""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook

from backstay.airflow.connections import http_url, is_postgres, postgres_url

if TYPE_CHECKING:
    from pydantic_ai import Agent
    from pydantic_ai.models import Model

    from backstay.workspace import Store


class ModelHook(BaseHook):
    """Gives a model. The password is the key, the host the base URL, and extra `model` the name."""

    conn_name_attr = "llm_conn_id"
    default_conn_name = "backstay_llm_default"
    conn_type = "backstay_llm"
    hook_name = "Backstay model"

    def __init__(
        self,
        llm_conn_id: str = default_conn_name,
        model_id: str | None = None,
        fallback_conn_ids: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.llm_conn_id = llm_conn_id
        self.model_id = model_id
        self.fallback_conn_ids = fallback_conn_ids

    @classmethod
    def get_hook(cls, conn_id: str, hook_params: dict[str, Any] | None = None) -> "ModelHook":
        """Return this hook, also for a connection whose type is another provider's."""
        return cls(conn_id, **(hook_params or {}))

    def create_agent(
        self, output_type: Any = str, *, durable: bool = False, **options: Any
    ) -> "Agent[Any, Any]":
        """Build an agent on this model, for a plain task. It masks the task's secrets.

        Args:
            durable: Replay finished steps when the task is retried, with `TaskDurability`.
            **options: As for the operator's `agent_params`.
        """
        from backstay.airflow import builder, files, masking
        from backstay.airflow.durability import TaskDurability
        from backstay.airflow.tool_log import ToolLog

        if not isinstance(durable, bool):
            raise TypeError(f"durable is True or False, not {durable!r}.")
        options["capabilities"] = [
            *(ToolLog(), masking.redact(), *(options.get("capabilities") or ())),
            files.DiscardedFiles("To keep files, give the run deps with a LocalBackend."),
            *([TaskDurability()] if durable else []),
        ]
        return builder.new_agent(self.get_conn(), output_type=output_type, **options)

    def get_conn(self) -> "Model":
        from backstay.airflow import models

        connection = self.get_connection(self.llm_conn_id)
        extra = connection.extra_dejson
        given = self.fallback_conn_ids
        others = extra.get("fallback_conn_ids") or [] if given is None else given
        if isinstance(others, str) or not all(isinstance(other, str) for other in others):
            raise ValueError(f"fallback_conn_ids is a list of connection ids, not {others!r}.")
        fallbacks = [self.get_connection(other.strip()) for other in others if other.strip()]
        return models.with_fallbacks(connection, self.model_id or extra.get("model"), fallbacks)


class MCPHook(BaseHook):
    """Gives an MCP server: a host with a bearer token as its password, or extra `command`."""

    conn_name_attr = "mcp_conn_id"
    default_conn_name = "backstay_mcp_default"
    conn_type = "backstay_mcp"
    hook_name = "Backstay MCP server"

    def __init__(self, mcp_conn_id: str = default_conn_name) -> None:
        super().__init__()
        self.mcp_conn_id = mcp_conn_id

    def get_conn(self) -> dict[str, Any]:
        """Return the arguments of `backstay.toolsets.MCPToolset` that reach this server."""
        connection = self.get_connection(self.mcp_conn_id)
        extra = connection.extra_dejson
        transport = extra.get("transport") or ("stdio" if "command" in extra else "http")
        options = {"init_timeout": float(extra["timeout"])} if extra.get("timeout") else {}
        if transport == "stdio" and extra.get("command"):
            args = extra.get("args") or []
            args = [args] if isinstance(args, str) else args
            env = {
                name: value if isinstance(value, str) else json.dumps(value)
                for name, value in (extra.get("env") or {}).items()
                if value is not None
            }
            return {**options, "command": extra["command"], "args": args, "env": env}
        if transport in ("http", "sse") and connection.host:
            token = connection.password
            headers = {"Authorization": f"Bearer {token}"} if token else None
            url = http_url(connection)
            return {**options, "server": url, "transport": transport, "headers": headers}
        raise ValueError(
            f"Connection {self.mcp_conn_id!r} needs a URL as its host, with transport 'http' or "
            "'sse', or a command in its extra, with transport 'stdio'."
        )


class StoreHook(BaseHook):
    """Gives a Backstay store, from a PostgreSQL connection."""

    conn_name_attr = "store_conn_id"

    def __init__(self, store_conn_id: str) -> None:
        super().__init__()
        self.store_conn_id = store_conn_id

    def get_conn(self) -> "Store":
        from backstay.workspace import Store

        return Store(self.get_uri())

    def get_uri(self) -> str:
        connection = self.get_connection(self.store_conn_id)
        if not is_postgres(connection):
            raise ValueError(
                f"A store that workers share is in PostgreSQL, but connection "
                f"{self.store_conn_id!r} is of type {connection.conn_type!r}."
            )
        return postgres_url(connection)
