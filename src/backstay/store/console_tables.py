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
    )
"""
