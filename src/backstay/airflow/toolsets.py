"""Toolsets that take their address and credentials from an Airflow connection."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from airflow.sdk import BaseHook, Context
from airflow.sdk.exceptions import AirflowException
from anyio import to_thread
from pydantic_ai import RunContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from backstay import toolsets
from backstay.airflow import failures, masking
from backstay.airflow.connections import is_postgres, postgres_url
from backstay.airflow.hooks import MCPHook
from backstay.toolsets.options import require_bool, require_positive, retries


@dataclass
class TaskToolsets:
    """The real toolsets of one task. They are made from the Dag's, which tasks share unchanged."""

    context: Context
    made: dict["ConnectionToolset", AbstractToolset[Any]] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def bind(self, toolset: "ConnectionToolset") -> AbstractToolset[Any]:
        if toolset not in self.made:
            task: Any = self.context["task"]
            self.made[toolset] = toolset.connect(
                lambda value: task.render_template(value, self.context)
            )
        return self.made[toolset]


_current: ContextVar[TaskToolsets | None] = ContextVar("backstay_task_toolsets", default=None)


class ConnectionToolset(AbstractToolset[Any]):
    """A placeholder in the Dag for a toolset, which is connected when a task runs."""

    def __init__(self, id: str | None) -> None:
        self._id = id
        # What is built during a run may be built from data, which is never a template.
        self._is_templated = _current.get() is None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"

    @property
    def id(self) -> str | None:
        return self._id

    @abstractmethod
    def connect(self, render: Any) -> AbstractToolset[Any]:
        """Build the real toolset. `render` fills in a template."""

    def for_task(self) -> AbstractToolset[Any]:
        current = _current.get()
        if current is not None and self._is_templated:
            return current.bind(self)
        return self.connect(lambda value: value)

    def apply(self, visitor: Callable[[AbstractToolset[Any]], None]) -> None:
        """Visit the real toolset too, so that default tools make way for its tools' names."""
        visitor(self)
        if (current := _current.get()) and self in current.made:
            current.made[self].apply(visitor)

    async def for_run(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        with failures.configuring():
            toolset = await to_thread.run_sync(self.for_task)
        return await toolset.for_run(ctx)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        raise RuntimeError(f"{self!r} is inside a toolset that does not pass `for_run` on.")

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        raise NotImplementedError  # it lists no tools


class AirflowSQLToolset(ConnectionToolset):
    """`backstay.toolsets.SQLToolset` on a connection. `options` are those of that class."""

    def __init__(self, db_conn_id: str, **options: Any) -> None:
        super().__init__(options.get("id"))
        for name in ("allowed_tables", "allowed_functions"):
            if isinstance(options.get(name), Iterator):  # it is read here, and again for each task
                options[name] = list(options[name])
        toolsets.SQLToolset("sqlite:///never-opened", **options)  # a wrong option fails the parse
        self.db_conn_id = db_conn_id
        self._options = options

    def connect(self, render: Any) -> AbstractToolset[Any]:
        connection = BaseHook.get_connection(str(render(self.db_conn_id)))
        if is_postgres(connection) and not {"iam", "sqlalchemy_query"} & {*connection.extra_dejson}:
            return toolsets.SQLToolset(postgres_url(connection), **self._options)
        try:
            hook = BaseHook.get_hook(connection.conn_id)
        except AirflowException as error:  # no provider is installed for its type
            raise ValueError(f"Connection {connection.conn_id!r} has no hook: {error}") from error
        if not hasattr(hook, "get_sqlalchemy_engine"):
            raise ValueError(f"Connection {connection.conn_id!r} is not one to an SQL database.")
        return toolsets.SQLToolset(self._engine(hook, connection.conn_id), **self._options)

    def _engine(self, hook: Any, conn_id: str) -> Any:
        """Return an engine from the hook, which knows its database's driver and options."""
        from sqlalchemy import NullPool
        from sqlalchemy.exc import NoSuchModuleError

        from backstay.toolsets.sql.duck import duckdb_engine

        if hasattr(hook, "get_database") and hook.conn_type == "duckdb":
            writes = self._options.get("allow_writes", False)
            if not writes and hook.get_database() != ":memory:":  # a writer locks out all others
                hook = BaseHook.get_hook(conn_id, hook_params={"read_only": True})
            return duckdb_engine(hook.get_conn, writes=writes)
        try:  # with no pool, nothing is left to close
            return hook.get_sqlalchemy_engine({"poolclass": NullPool})
        except NoSuchModuleError as error:
            raise ValueError(
                f"Connection {conn_id!r} needs an SQLAlchemy dialect for {hook.conn_type}, and "
                "none is installed on this worker."
            ) from error


class AirflowMCPToolset(ConnectionToolset):
    """`backstay.toolsets.MCPToolset` on a connection. `options` are those of that class."""

    def __init__(self, mcp_conn_id: str, **options: Any) -> None:
        super().__init__(options.get("id"))
        # The other options are checked in the task, as the MCP client is slow to import.
        retries(options.get("max_retries"))
        require_bool(optional=options.get("optional", False))
        require_positive(**{n: options[n] for n in ("timeout", "init_timeout") if n in options})
        self.mcp_conn_id = mcp_conn_id
        self._options = options

    def connect(self, render: Any) -> AbstractToolset[Any]:
        options = MCPHook(str(render(self.mcp_conn_id))).get_conn() | self._options
        for name in ("token_provider", "env_provider"):
            if provide := options.get(name):
                options[name] = masking.masked_provider(provide)
        return toolsets.MCPToolset(**options)
