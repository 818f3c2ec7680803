"""The store's tables, as numbered migrations. A released migration never changes."""

from backstay.core.errors import StoreError
from backstay.store.chats import CHAT_TABLES
from backstay.store.console_tables import CONSOLE_TABLES
from backstay.store.database import Transaction
from backstay.store.workspace_tables import WORKSPACE_TABLES

MIGRATIONS = [
    """
    CREATE TABLE backstay_runs (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL DEFAULT 'default',
        title TEXT NOT NULL,
        status TEXT NOT NULL,
        attempts INTEGER NOT NULL DEFAULT 0,
        steps INTEGER NOT NULL DEFAULT 0,
        lease TEXT,
        finishing INTEGER NOT NULL DEFAULT 0,
        origin TEXT,
        conversation TEXT,
        root TEXT NOT NULL,
        parent TEXT,
        parent_step INTEGER,
        parent_call TEXT,
        setup {blob},
        launch {blob},
        outcome {blob},
        created_at DOUBLE PRECISION NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL
    );
    CREATE INDEX backstay_runs_by_age ON backstay_runs (created_at);
    CREATE INDEX backstay_runs_by_root ON backstay_runs (root);
    CREATE INDEX backstay_runs_by_tenant ON backstay_runs (tenant, created_at, id);
    CREATE INDEX backstay_runs_by_status ON backstay_runs (tenant, status);
    CREATE INDEX backstay_runs_by_conversation ON backstay_runs (conversation);
    CREATE TABLE backstay_long_tasks (run TEXT PRIMARY KEY, text TEXT NOT NULL);
    CREATE TABLE backstay_pruned (id TEXT PRIMARY KEY);
    CREATE TABLE backstay_leases (
        id TEXT PRIMARY KEY,
        subject TEXT NOT NULL,
        expires_at DOUBLE PRECISION NOT NULL,
        stop_by TEXT
    );
    CREATE TABLE backstay_requests (
        id TEXT PRIMARY KEY,
        run TEXT NOT NULL,
        root TEXT NOT NULL,
        step INTEGER NOT NULL,
        place INTEGER NOT NULL,
        kind TEXT NOT NULL,
        tool TEXT NOT NULL,
        args {blob} NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        expires_at DOUBLE PRECISION,
        verdict TEXT,
        decided_by TEXT,
        decided_at DOUBLE PRECISION,
        details {blob},
        public_key {blob},
        exact {blob}
    );
    CREATE INDEX backstay_requests_by_run ON backstay_requests (run);
    CREATE INDEX backstay_requests_by_root ON backstay_requests (root);
    CREATE INDEX backstay_requests_open ON backstay_requests (created_at) WHERE verdict IS NULL;
    CREATE TABLE backstay_journal (
        run TEXT NOT NULL,
        number INTEGER NOT NULL,
        step INTEGER NOT NULL,
        key TEXT NOT NULL,
        state TEXT NOT NULL,
        data {blob} NOT NULL,
        PRIMARY KEY (run, number)
    );
    CREATE TABLE backstay_checkpoints (
        run TEXT PRIMARY KEY,
        key TEXT NOT NULL,
        state {blob} NOT NULL
    );
    CREATE TABLE backstay_transcripts (
        run TEXT NOT NULL,
        start INTEGER NOT NULL,
        base_entries TEXT NOT NULL,
        messages {blob} NOT NULL,
        PRIMARY KEY (run, start)
    );
    CREATE TABLE backstay_run_files (
        run TEXT NOT NULL,
        path {blob} NOT NULL,
        kind TEXT NOT NULL,
        data {blob},
        PRIMARY KEY (run, path)
    );
    CREATE TABLE backstay_sealed (
        placeholder TEXT PRIMARY KEY,
        data {blob} NOT NULL
    );
    CREATE TABLE backstay_streams (
        name TEXT PRIMARY KEY,
        seq BIGINT NOT NULL
    );
    CREATE TABLE backstay_events (
        stream TEXT NOT NULL,
        seq BIGINT NOT NULL,
        at DOUBLE PRECISION NOT NULL,
        kind TEXT NOT NULL,
        data TEXT NOT NULL,
        PRIMARY KEY (stream, seq)
    );
    CREATE TABLE backstay_charges (
        id TEXT PRIMARY KEY,
        run TEXT NOT NULL,
        root TEXT NOT NULL,
        account TEXT,
        at DOUBLE PRECISION NOT NULL,
        day TEXT NOT NULL,
        model TEXT NOT NULL,
        confirmed INTEGER NOT NULL,
        amount BIGINT,
        input_tokens BIGINT NOT NULL,
        output_tokens BIGINT NOT NULL,
        cache_read_tokens BIGINT NOT NULL,
        cache_write_tokens BIGINT NOT NULL,
        tenant TEXT NOT NULL,
        cap BIGINT,
        cap_spent BIGINT
    );
    CREATE INDEX backstay_charges_by_root ON backstay_charges (root);
    CREATE TABLE backstay_balances (
        scope TEXT PRIMARY KEY,
        amount BIGINT NOT NULL,
        unpriced BIGINT NOT NULL
    );
    CREATE TABLE backstay_seen (
        conversation TEXT NOT NULL,
        file TEXT NOT NULL,
        content TEXT NOT NULL,
        read_at TEXT NOT NULL,
        PRIMARY KEY (conversation, file)
    );
    CREATE TABLE backstay_archive (
        conversation TEXT NOT NULL,
        path TEXT NOT NULL,
        size BIGINT NOT NULL,
        base_run TEXT,
        base_entries TEXT NOT NULL,
        data {blob} NOT NULL,
        PRIMARY KEY (conversation, path)
    );
    CREATE INDEX backstay_archive_by_run ON backstay_archive (base_run)
    """
    + WORKSPACE_TABLES
    + CHAT_TABLES
    + CONSOLE_TABLES,
]


def is_current(tx: Transaction) -> bool:
    return _version(tx) == len(MIGRATIONS)


def migrate(tx: Transaction) -> None:
    tx.database.lock_schema(tx)
    tx.execute("CREATE TABLE IF NOT EXISTS backstay_format (version INTEGER PRIMARY KEY)")
    version = _version(tx)
    for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
        for statement in script.split(";"):
            tx.execute(statement)
        tx.execute("INSERT INTO backstay_format VALUES (?)", number)


def _version(tx: Transaction) -> int:
    if not tx.database.has_table(tx, "backstay_format"):
        return 0
    version: int = tx.value("SELECT max(version) FROM backstay_format") or 0
    if version > len(MIGRATIONS):
        raise StoreError(
            f"The store {tx.database.name} has format {version}, but this release of Backstay "
            f"knows only up to {len(MIGRATIONS)}. Upgrade Backstay."
        )
    return version
