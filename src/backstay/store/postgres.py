"""PostgreSQL, through psycopg. Nothing is set on a session, so a pooler may stand in between."""

import os
import re
import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from secrets import token_hex
from typing import Any
from urllib.parse import quote, urlencode

import psycopg
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict, timeout_from_conninfo

from backstay.core import limits
from backstay.store import fork_gate, liveness, locations
from backstay.store.database import Database, Mode, T, Transaction, Unavailable, Wait

_NAMING = ("dbname", "host", "options", "port", "user")
# Without keepalives of our own, a server that vanished would be waited for for hours.
_DEFAULTS = {
    "connect_timeout": limits.RECONNECT_SECONDS,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
}
_SCHEMA_LOCK = int.from_bytes(b"backstay")
_NOW = "date_part('epoch', clock_timestamp())"
# The timeouts keep a frozen process from holding its locks for ever. With synchronous_commit off,
# a crash of the server would lose commits that a tool has already acted on.
_SETTINGS = """
    SET LOCAL idle_in_transaction_session_timeout = '{idle}s';
    SET LOCAL lock_timeout = '{lock}s';
    SELECT set_config('synchronous_commit', 'on', true)
        WHERE current_setting('synchronous_commit') = 'off'
"""
# If `_resume` has given this number up, the NULL is refused, and the write with it.
_COUNT_WRITE = f"""INSERT INTO backstay_commits AS c VALUES (%s, %s, {_NOW})
    ON CONFLICT (connection) DO UPDATE
    SET number = CASE WHEN c.number < excluded.number THEN excluded.number END, at = excluded.at"""
# SQL has no statement that raises an error. Reading a setting that does not exist does.
_UNMET = "backstay.unmet_condition_"
_LITERAL_BYTES = 100_000
# Changes with a restart, a failover, or the recovery from a crash, which resets the statistics.
_UP_SINCE = """floor(date_part('epoch',
    greatest(pg_postmaster_start_time(), pg_stat_get_bgwriter_stat_reset_time())) * 1000)::bigint"""
_IDENTITY = f"""SELECT pg_backend_pid(), {_UP_SINCE}, oid::text
    FROM pg_database WHERE datname = current_database()"""
# A lost connection; a deadlock; a shutdown; our two timeouts; too many connections.
_TRANSIENT = ("08", "40", "57P", "25P03", "55P03", "53300")
_READ_ONLY = "25006"
_connections: "weakref.WeakValueDictionary[int, PostgresConnection]" = weakref.WeakValueDictionary()


class PostgresConnection:
    """Queues statements, and sends them as one message when a result or the commit is due.

    It is not a pipeline: the server would not time out a client that froze in the midst of one.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self.id, self.writes = token_hex(8), 0
        self.errors: list[Exception] = []
        """What to raise for each condition that the transaction requires."""
        self._queued: list[bytes] = []
        self._has_begun = False
        # Nothing is prepared, as behind a pooler the next transaction may get another session.
        self._raw = raw = psycopg.connect(autocommit=True, prepare_threshold=None, **options)
        self._literal = Transformer(raw).as_literal
        _connections[id(self)] = self
        # A pooler lets its clients in, and then keeps them waiting while its server is down.
        timeout = threading.Timer(timeout_from_conninfo(options), self.hang_up)
        timeout.start()
        try:
            [(backend, up_since, self.database_id)] = raw.execute(_IDENTITY)
        except BaseException:
            self.close()
            raise
        finally:
            timeout.cancel()
        # A pooler makes up the process id that it gives its client.
        self.is_direct = backend == raw.info.backend_pid
        self.session = f"{backend} {up_since}"

    def begin(self, mode: Mode) -> None:
        self._queued, self.errors = [], []
        self._has_begun = mode not in ("lookup", "autocommit")
        idle, lock = limits.SILENT_TRANSACTION_SECONDS, limits.LOCK_WAIT_SECONDS
        if self._has_begun:
            level = "REPEATABLE READ READ ONLY" if mode == "read" else "READ COMMITTED"
            self.queue(f"BEGIN ISOLATION LEVEL {level};" + _SETTINGS.format(idle=idle, lock=lock))
        if mode == "lookup":  # the statements of one message are a transaction
            self.queue(f"SET LOCAL lock_timeout = '{lock}s'")
        if mode == "write":
            self.writes += 1
            self.queue(_COUNT_WRITE, (self.id, self.writes))

    def queue(self, sql: str, parameters: Sequence[object] = ()) -> Any:
        """Queue a statement. One with a large value is sent at once, and returns a cursor."""
        if any(isinstance(value, bytes) and len(value) > _LITERAL_BYTES for value in parameters):
            self.send()  # as a literal, the value would be twice as long
            return self._raw.execute(sql.encode(), parameters)
        literals = (b"NULL" if value is None else self._literal(value) for value in parameters)
        self._queued.append(sql.encode() % tuple(literals))
        return None

    def send(self) -> Any:
        """Run what is queued, and return the cursor of the last statement."""
        queued, self._queued = self._queued, []
        if not queued:
            return None
        try:
            cursor = self._raw.execute(b";".join(queued))
        except psycopg.errors.UndefinedObject as error:
            if unmet := re.search(rf"{_UNMET}(\d+)", error.diag.message_primary or ""):
                raise self.errors[int(unmet[1])] from None
            raise
        while cursor.nextset():
            pass
        return cursor

    def execute(self, sql: str, parameters: Sequence[object] = (), /) -> Any:
        return self.queue(sql, parameters) or self.send()

    def commit(self) -> None:
        if self._has_begun:
            self.queue("COMMIT")
        self.send()

    def rollback(self) -> None:
        self._raw.rollback()

    def hang_up(self) -> None:
        with (
            suppress(OSError, psycopg.Error),
            socket.socket(fileno=os.dup(self._raw.fileno())) as line,
        ):
            line.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """Drop a parent's socket without closing its session, which ends with the parent."""
        fork_gate.keep(self)
        with suppress(OSError, psycopg.Error), open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), self._raw.fileno(), inheritable=False)

    def close(self) -> None:
        _connections.pop(id(self), None)
        self._raw.close()


class _BatchedTransaction(Transaction):
    """Queues statements that have no result, to save round trips."""

    connection: PostgresConnection

    def execute(self, sql: str, *parameters: object) -> None:
        self.connection.queue(self.database.translate(sql), parameters)

    def require(self, error: Exception, condition: str, *parameters: object) -> None:
        setting = f"{_UNMET}{len(self.connection.errors)}"
        self.connection.errors.append(error)
        self.execute(f"SELECT current_setting(?) WHERE NOT ({condition})", setting, *parameters)

    def flush(self) -> None:
        self.connection.send()


class PostgreSQL(Database):
    """A PostgreSQL database. It finds out whether a write whose answer was lost was made."""

    error = psycopg.Error
    transaction = _BatchedTransaction

    def __init__(self, url: str) -> None:
        super().__init__()
        self._options = {**_DEFAULTS, **_parse(url), "client_encoding": "UTF8"}
        public = {key: str(value) for key, value in self._options.items() if key in _NAMING}
        database = public.pop("dbname", "")
        user, host, port = (public.get(key, "") for key in ("user", "host", "port"))
        if re.fullmatch(r"[\w.-]*", user + host + port) and "options" not in public:
            server = f"{user}{'@' * bool(user)}{host}{':' * bool(port)}{port}"
            self.name = f"postgresql://{server}/{quote(database)}"
        else:
            self.name = f"postgresql:///{quote(database)}?{urlencode(public, quote_via=quote)}"
        self._lock = threading.Lock()
        self._anchor: PostgresConnection | None = None
        """The connection whose session stands for this process. Only the heartbeat uses it."""
        self._is_anchor_idle = False
        self._was_lost, self._back_at = False, -float("inf")

    def connect(self) -> PostgresConnection:
        connection = PostgresConnection(self._options)
        if self._was_lost:
            self._was_lost, self._back_at = False, time.monotonic()
        return connection

    def attempt(self, work: Callable[[Transaction], T], mode: Mode, wait: Wait = "patiently") -> T:
        resume = None

        def noting(tx: Transaction) -> T:
            nonlocal resume
            result, connection = work(tx), tx.connection
            assert isinstance(connection, PostgresConnection)
            if mode == "write":
                resume = partial(self._resume, work, connection.id, connection.writes, result)
            return result

        try:
            return super().attempt(noting, mode)
        except Unavailable as error:
            error.resume = resume
            self._was_lost = True
            self.close()  # the others are likely to be broken too
            raise

    def _resume(self, work: Callable[[Transaction], T], id: str, number: int, result: T) -> T:
        """Finish a write whose commit got no answer. Its row is locked for as long as that is open.

        The write may also be on its way still, so unless it was made, its number is passed over.
        A transaction's id would not tell: after a crash, the server may give it to another.
        """
        last = (
            "INSERT INTO backstay_commits AS c VALUES (?, ?, {now}) ON CONFLICT (connection) DO "
            "UPDATE SET number = CASE c.number WHEN ? THEN c.number ELSE excluded.number END, "
            "at = excluded.at RETURNING number"
        )
        if super().attempt(lambda tx: tx.value(last, id, number + 1, number), "write") == number:
            return result
        return self.attempt(work, "write")

    @staticmethod
    @lru_cache(maxsize=512)
    def translate(sql: str) -> str:
        locks = {"for_update": "FOR UPDATE", "for_key_share": "FOR KEY SHARE"}
        return sql.format(now=_NOW, blob="BYTEA", bytewise='COLLATE "C"', **locks).replace(
            "?", "%s"
        )

    def tables(self, tx: Transaction) -> set[str]:
        found = tx.rows("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
        return {name for (name,) in found}

    def lock_schema(self, tx: Transaction) -> None:
        tx.execute("SELECT pg_advisory_xact_lock(?)", _SCHEMA_LOCK)

    def free_space(self) -> None:
        self._maintain(_vacuum)

    def is_transient(self, error: Exception) -> bool:
        if (state := getattr(error, "sqlstate", None)) is None:
            return isinstance(error, psycopg.OperationalError)
        # A server that took writes and now refuses them is in the midst of a failover.
        return bool(state.startswith(_TRANSIENT) or (state == _READ_ONLY and self.commits))

    def holder(self, tx: Transaction) -> str:
        assert isinstance(tx.connection, PostgresConnection)
        with self._lock:
            if self._anchor is None and tx.connection.is_direct:
                self._anchor, self._is_anchor_idle = tx.connection, False
            session = self._anchor.session if self._anchor else ""
        return f"{tx.connection.database_id} {liveness.this_process()} {session}"

    def dead_among(self, tx: Transaction, names: Collection[str]) -> set[str]:
        """The dead holders, judged by the process table or, for other machines, by their sessions.

        Sessions also end with a server restart or a network failure, and then prove nothing.
        """
        connection = tx.connection
        assert isinstance(connection, PostgresConnection)
        open_now = f"SELECT array_agg(pid || ' ' || {_UP_SINCE}) FROM pg_stat_get_activity(NULL)"
        sessions: list[str] = tx.value(open_now)
        up_since = sessions[0].split()[1]
        is_settled = time.monotonic() > self._back_at + limits.LEASE_SECONDS

        def is_dead(name: str) -> bool:
            database_id, _, rest = name.partition(" ")
            process, _, session = rest.partition(" ")
            if database_id != connection.database_id:  # this is a copy, which it does not drive
                return True
            if session in sessions:
                return False
            has_died = liveness.has_died(process)
            return is_settled and session.endswith(f" {up_since}") if has_died is None else has_died

        return set(filter(is_dead, names))

    def stop_holding(self) -> None:
        with self._lock:
            if self._anchor and self._is_anchor_idle:
                self._idle.append(self._anchor)
            self._anchor = None

    def _take(self, mode: Mode) -> Any:
        with self._lock:
            if mode == "autocommit" and self._anchor and self._is_anchor_idle:
                self._is_anchor_idle = False
                return self._anchor
        return super()._take(mode)

    def _give_back(self, connection: Any) -> None:
        with self._lock:
            if connection is self._anchor:
                self._is_anchor_idle = True
            else:
                self._idle.append(connection)

    def _discard(self, connection: Any) -> None:
        with self._lock:
            if connection is self._anchor:
                self._anchor = None
        connection.close()


def _parse(url: str) -> dict[str, Any]:
    with suppress(psycopg.Error, ValueError):  # the library's message would quote the password
        options = conninfo_to_dict(url)
        if locations.is_unambiguous(url, options):
            return options
    raise locations.malformed()


def _vacuum(connection: PostgresConnection) -> None:
    ours = "tablename ~ '^backstay_[a-z_]+$' AND schemaname = current_schema()"
    for (table,) in connection.execute(f"SELECT tablename FROM pg_tables WHERE {ours}"):
        connection.execute(f"VACUUM (SKIP_LOCKED) {table}")
        # Only a rewrite gives all of the space back, but it keeps everyone out meanwhile. Its time
        # limit has to be set on the session, which a pooler would pass on to other clients.
        if connection.is_direct:
            connection.execute(f"SET statement_timeout = '{limits.REWRITE_SECONDS}s'")
            with suppress(psycopg.errors.QueryCanceled):
                connection.execute(f"VACUUM (FULL, SKIP_LOCKED) {table}")
            connection.execute("RESET statement_timeout")


def _disown_all() -> None:
    for connection in list(_connections.values()):
        connection.disown()
    _connections.clear()


os.register_at_fork(after_in_child=_disown_all)
