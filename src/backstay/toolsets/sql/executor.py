"""Running a tool call's work on a connection of its own, in a thread, within the time limit."""

import asyncio
import logging
import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import anyio
from sqlalchemy import URL, Connection, Engine, NullPool, StaticPool, create_engine, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from backstay.core import limits
from backstay.core.errors import ToolsetUnavailable
from backstay.toolsets.sql.duck import DuckDBSession
from backstay.toolsets.sql.postgres import PostgresSession
from backstay.toolsets.sql.session import SQLPolicy, SQLSession
from backstay.toolsets.sql.sqlite import SQLiteSession
from backstay.toolsets.sql.statements import Refused

logger = logging.getLogger("backstay")

_SESSIONS: dict[str, type[SQLSession]] = {
    "postgresql": PostgresSession,
    "sqlite": SQLiteSession,
    "duckdb": DuckDBSession,
}
_UNKNOWN = "The database did not answer, so whether the statement took effect is unknown."
_shared_connection = threading.Lock()


class QueryExecutor:
    """Owns the engine, and runs each call in a thread that can be stopped."""

    def __init__(self, source: str | URL | Engine, policy: SQLPolicy) -> None:
        self.policy = policy
        self.engine = source if isinstance(source, Engine) else _engine(source, policy.timeout)
        self.session_type = _SESSIONS.get(self.engine.name, SQLSession)
        if self.session_type is SQLSession:
            logger.warning(
                "On %s, SQLToolset enforces its rules by parsing alone. "
                "Connect as a user who has no other rights.",
                self.engine.name,
            )

    async def call(self, work: Callable[[SQLSession], str], *, writes: bool = False) -> str:
        job = _Job(self, work, writes)
        try:
            # A driver may be past interrupting. Its thread is then left behind, and cannot commit.
            with anyio.move_on_after(self.policy.timeout + limits.SQL_CONNECT_SECONDS + 1):
                return await anyio.to_thread.run_sync(job.run, abandon_on_cancel=True)
        except asyncio.CancelledError:
            job.stopped.set()
            threading.Thread(target=job.stop, daemon=True).start()  # it talks to the server
            raise
        job.stopped.set()
        raise Refused(_UNKNOWN if job.committing else job.too_slow)

    def connect(self) -> Connection:
        url = self.engine.url
        is_file = self.engine.name == "sqlite" and url.database not in (None, "", ":memory:")
        if is_file and "uri" not in url.query and not self.policy.writes:
            if not Path(str(url.database)).is_file():  # SQLite would make an empty one
                raise ToolsetUnavailable(f"There is no SQLite database at {url.database}.")
        try:
            return self.engine.connect()
        except SQLAlchemyError as error:
            raise ToolsetUnavailable(f"The database cannot be reached: {_reason(error)}") from None


class _Job:
    """One call's work in its thread."""

    def __init__(
        self, executor: QueryExecutor, work: Callable[[SQLSession], str], writes: bool
    ) -> None:
        self.stopped = threading.Event()
        self.committing = False
        self.too_slow = f"Stopped at the time limit of {executor.policy.timeout:g} s. Ask for less."
        self._executor, self._work, self._writes = executor, work, writes
        self._session: SQLSession | None = None
        self._interrupting = threading.Lock()

    def run(self) -> str:
        executor = self._executor
        turn: AbstractContextManager[Any] = nullcontext()
        if isinstance(executor.engine.pool, StaticPool):
            turn = _shared_connection
        with turn, executor.connect() as connection:
            session = executor.session_type(connection, executor.policy, self.stopped)
            self._session = session
            timer = threading.Timer(executor.policy.timeout, self.stop)
            timer.daemon = True
            timer.start()
            try:
                return self._transact(session)
            except (SQLAlchemyError, TimeoutError, ValueError) as error:
                if self.committing and connection.invalidated:
                    raise Refused(_UNKNOWN) from None
                raise Refused(self.too_slow if self.stopped.is_set() else _reason(error)) from None
            finally:
                timer.cancel()
                with self._interrupting:  # the connection's next user must not be interrupted
                    self._session = None

    def stop(self) -> None:
        self.stopped.set()
        with self._interrupting, suppress(Exception):
            if self._session and not self.committing:
                self._session.interrupt()

    def _transact(self, session: SQLSession) -> str:
        with session.transaction(writes=self._writes):
            answer = self._work(session)
            if self._writes:
                session.check_time()
                self.committing = True
                session.connection.commit()
        return answer


def _engine(source: str | URL, timeout: float) -> Engine:
    try:
        url = make_url(source)
    except (ArgumentError, ValueError):  # the message would quote the password
        raise ValueError("Give a URL such as postgresql://host/db or sqlite:///file.db.") from None
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    options: dict[str, Any] = {}
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise ValueError("For a database in memory, give an Engine with a StaticPool.")
        options["timeout"] = timeout
    elif url.drivername.startswith("postgresql+psycopg") and "connect_timeout" not in url.query:
        options["connect_timeout"] = math.ceil(limits.SQL_CONNECT_SECONDS)
    try:
        # With no pool, nothing goes stale, outlives a call or needs closing.
        return create_engine(url, poolclass=NullPool, connect_args=options)
    except ModuleNotFoundError as error:
        if error.name != "psycopg":
            raise
        raise ImportError("PostgreSQL needs its extra: pip install 'backstay[postgres]'") from None


def _reason(error: Exception) -> str:
    """Return the database's own message, without the SQL that we wrapped around the model's."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    report = getattr(cause, "diag", None)
    if report and report.message_primary:
        parts = [report.message_primary, report.message_detail, report.message_hint]
        return "\n".join(filter(None, parts))[: limits.TOOL_ERROR_CHARS]
    return str(cause).strip()[: limits.TOOL_ERROR_CHARS]
