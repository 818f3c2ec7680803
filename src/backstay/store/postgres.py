"""PostgreSQL, through psycopg."""

import re
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, urlencode

import psycopg
from psycopg.conninfo import conninfo_to_dict

from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.store.database import Connection, Database, Transaction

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


class PostgreSQL(Database):
    error = psycopg.Error
    begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    begin_write = "BEGIN ISOLATION LEVEL READ COMMITTED"

    def __init__(self, url: str) -> None:
        super().__init__()
        try:
            self._options = {**_DEFAULTS, **conninfo_to_dict(url), "client_encoding": "UTF8"}
        except psycopg.Error:
            # The library's message would quote the URL, password included.
            raise StoreError(
                "The store's URL is malformed. Its form is postgresql://user:password@host/name, "
                "with special characters percent-encoded."
            ) from None
        public = {key: str(value) for key, value in self._options.items() if key in _NAMING}
        database = public.pop("dbname", "")
        user, host, port = (public.get(key, "") for key in ("user", "host", "port"))
        if re.fullmatch(r"[\w.-]*", user + host + port) and "options" not in public:
            server = f"{user}{'@' * bool(user)}{host}{':' * bool(port)}{port}"
            self.name = f"postgresql://{server}/{quote(database)}"
        else:
            public["host"] = host.rpartition("@")[2]  # what precedes is of a badly quoted password
            self.name = f"postgresql:///{quote(database)}?{urlencode(public, quote_via=quote)}"

    def connect(self) -> Connection:
        connection = psycopg.connect(autocommit=True, **self._options)  # type: ignore[arg-type]
        # A frozen process must not hold its locks for ever.
        connection.execute(
            f"SET idle_in_transaction_session_timeout = '{limits.SILENT_TRANSACTION_SECONDS}s'"
        )
        connection.execute(f"SET lock_timeout = '{limits.LOCK_WAIT_SECONDS}s'")
        # Where it is off, a crash of the server loses commits that a tool has already acted on.
        connection.execute(
            "SELECT set_config('synchronous_commit', 'on', false) "
            "WHERE current_setting('synchronous_commit') = 'off'"
        )
        return connection

    def translate(self, sql: str) -> str:
        return _translate(sql)

    def has_table(self, tx: Transaction, name: str) -> bool:
        found = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = current_schema()"
        return tx.row(found, name) is not None

    def lock_schema(self, tx: Transaction) -> None:
        tx.execute("SELECT pg_advisory_xact_lock(?)", _SCHEMA_LOCK)

    def free_space(self, connection: Connection) -> None:
        ours = "tablename ~ '^backstay_[a-z_]+$' AND schemaname = current_schema()"
        for (table,) in connection.execute(f"SELECT tablename FROM pg_tables WHERE {ours}"):
            connection.execute(f"VACUUM {table}")
            # Only a rewrite gives all of the space back, but it keeps everyone out meanwhile.
            connection.execute(f"SET statement_timeout = '{limits.REWRITE_SECONDS}s'")
            with suppress(psycopg.errors.QueryCanceled):
                connection.execute(f"VACUUM (FULL, SKIP_LOCKED) {table}")
            connection.execute("RESET statement_timeout")

    def is_transient(self, error: Exception) -> bool:
        # Lost connections, deadlocks and a server that is restarting.
        state = getattr(error, "sqlstate", None) or "08"
        return isinstance(error, psycopg.OperationalError) and state[:2] in ("08", "40", "57")


@lru_cache(maxsize=512)
def _translate(sql: str) -> str:
    now = "date_part('epoch', clock_timestamp())"
    return sql.format(now=now, blob="BYTEA", for_update="FOR UPDATE").replace("?", "%s")
