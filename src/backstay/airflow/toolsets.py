"""Toolsets that take their address and credentials from an Airflow connection."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

from airflow.sdk import BaseHook, Context
from anyio import to_thread
from pydantic_ai import RunContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from backstay import toolsets
from backstay.airflow import masking
from backstay.airflow.connections import is_postgres, postgres_url
from backstay.airflow.hooks import MCPHook


@dataclass
class Binding:
    """One task's toolsets, made from the Dag's, which other tasks share and so stay as they are."""

    context: Context
    made: dict["ConnectionToolset", AbstractToolset[Any]] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _binding.set(self)
        try:
            yield
        finally:
            _binding.reset(token)

    def bind(self, toolset: "ConnectionToolset") -> AbstractToolset[Any]:
        if toolset not in self.made:
            task: Any = self.context["task"]
            self.made[toolset] = toolset.connect(
                lambda value: task.render_template(value, self.context)
            )
        return self.made[toolset]


_binding: ContextVar[Binding | None] = ContextVar("backstay_binding", default=None)


class ConnectionToolset(AbstractToolset[Any]):
    """Stands for a toolset, which takes its place in a run, however deeply it is wrapped."""

    def __init__(self, id: str | None) -> None:
        self._id = id
        # What is built during a run may be built from data, which is never a template.
        self._is_templated = _binding.get() is None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"

    @property
    def id(self) -> str | None:
        return self._id

    @abstractmethod
    def connect(self, render: Any) -> AbstractToolset[Any]:
        """The real toolset. `render` fills in a template."""

    def for_task(self) -> AbstractToolset[Any]:
        binding = _binding.get()
        if binding is not None and self._is_templated:
            return binding.bind(self)
        return self.connect(lambda value: value)

    def apply(self, visitor: Callable[[AbstractToolset[Any]], None]) -> None:
        """Also show the real toolset, so that default tools make way for its own of their name."""
        visitor(self)
        if (binding := _binding.get()) and self in binding.made:
            binding.made[self].apply(visitor)

    async def for_run(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        return await (await to_thread.run_sync(self.for_task)).for_run(ctx)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        raise RuntimeError(f"{self!r} is inside a toolset that does not pass `for_run` on.")

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        raise NotImplementedError  # it lists no tools


class SQLToolset(ConnectionToolset):
    """`backstay.toolsets.SQLToolset` on a connection. `options` are those of that class."""

    def __init__(self, db_conn_id: str, **options: Any) -> None:
        super().__init__(options.get("id"))
        signature(toolsets.SQLToolset).bind(db_conn_id, **options)
        if options.get("allowed_tables") in ([], (), set()):
            raise ValueError("allowed_tables is empty. List some, or leave it out to allow all.")
        self.db_conn_id = db_conn_id
        self._options = options

    def connect(self, render: Any) -> AbstractToolset[Any]:
        connection = BaseHook.get_connection(str(render(self.db_conn_id)))
        if is_postgres(connection) and not {"iam", "sqlalchemy_query"} & {*connection.extra_dejson}:
            return toolsets.SQLToolset(postgres_url(connection), **self._options)
        hook = BaseHook.get_hook(connection.conn_id)
        if not hasattr(hook, "get_sqlalchemy_engine"):
            raise ValueError(f"Connection {connection.conn_id!r} is not one to an SQL database.")
        from sqlalchemy import NullPool

        # The hook knows its database's driver and options. With no pool, nothing is left to close.
        engine = hook.get_sqlalchemy_engine({"poolclass": NullPool})
        return toolsets.SQLToolset(engine, **self._options)


class MCPToolset(ConnectionToolset):
    """`backstay.toolsets.MCPToolset` on a connection. `options` are those of that class."""

    def __init__(self, mcp_conn_id: str, **options: Any) -> None:
        super().__init__(options.get("id"))
        self.mcp_conn_id = mcp_conn_id
        self._options = options

    def connect(self, render: Any) -> AbstractToolset[Any]:
        options = MCPHook(str(render(self.mcp_conn_id))).get_conn() | self._options
        for name in ("token_provider", "env_provider"):
            if provide := options.get(name):
                options[name] = masking.masked_provider(provide)
        return toolsets.MCPToolset(**options)
