"""The tables that only the console uses, which are part of the first migration."""

CONSOLE_TABLES = """;
    CREATE TABLE backstay_tokens (
        id TEXT PRIMARY KEY,
        hash TEXT NOT NULL UNIQUE,
        actor TEXT NOT NULL,
        tenant TEXT NOT NULL,
        read_only INTEGER NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        expires_at DOUBLE PRECISION
    );
    CREATE TABLE backstay_dismissals (
        run TEXT PRIMARY KEY,
        attempts INTEGER NOT NULL
    );
    CREATE TABLE backstay_chats (
        space TEXT NOT NULL,
        thread TEXT NOT NULL,
        tenant TEXT NOT NULL,
        workspace TEXT NOT NULL,
        asked BIGINT NOT NULL,
        asked_at DOUBLE PRECISION NOT NULL,
        run TEXT,
        began BIGINT NOT NULL,
        owed INTEGER NOT NULL,
        PRIMARY KEY (space, thread)
    );
    CREATE INDEX backstay_chats_owed ON backstay_chats (owed);
    CREATE INDEX backstay_turns_by_run ON backstay_turns (run)
"""
