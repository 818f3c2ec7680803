"""Format 3 notes who holds each lease and when it was renewed, to tell death from silence.

On PostgreSQL each connection also counts its writes, to tell whether an unanswered commit was made.
An unconfirmed charge names the balances that it counts towards, so that it can be released.
A folder's changes are a log by step, over copies that are stored once.
"""

SQL = """
    ALTER TABLE backstay_leases ADD COLUMN holder TEXT;
    ALTER TABLE backstay_leases ADD COLUMN renewed_at DOUBLE PRECISION NOT NULL DEFAULT 0;
    CREATE INDEX backstay_runs_running ON backstay_runs (created_at) WHERE status = 'running';
    CREATE TABLE backstay_commits (
        connection TEXT PRIMARY KEY,
        number BIGINT NOT NULL,
        at DOUBLE PRECISION NOT NULL
    );
    CREATE TABLE backstay_copies (
        digest TEXT PRIMARY KEY,
        base TEXT NOT NULL,
        depth INTEGER NOT NULL,
        sealed INTEGER NOT NULL,
        data {blob} NOT NULL
    );
    CREATE TABLE backstay_copy_holders (
        run TEXT NOT NULL,
        digest TEXT NOT NULL,
        PRIMARY KEY (run, digest)
    );
    CREATE TABLE backstay_folder_log (
        run TEXT NOT NULL,
        number BIGINT NOT NULL,
        step INTEGER NOT NULL,
        author TEXT NOT NULL,
        state TEXT NOT NULL,
        undo INTEGER NOT NULL,
        folder {blob} NOT NULL,
        path {blob} NOT NULL,
        entries TEXT NOT NULL,
        diff {blob},
        PRIMARY KEY (run, number)
    );
    CREATE INDEX backstay_folder_log_staged ON backstay_folder_log (run) WHERE state = 'staged';
    CREATE TABLE backstay_scans (id TEXT PRIMARY KEY, version TEXT NOT NULL);
    CREATE TABLE backstay_scanned (
        scan TEXT NOT NULL,
        path {blob} NOT NULL,
        stamp BIGINT NOT NULL,
        kind TEXT NOT NULL,
        mode INTEGER,
        size BIGINT NOT NULL,
        digest TEXT NOT NULL,
        unkept TEXT NOT NULL,
        mark BIGINT NOT NULL,
        PRIMARY KEY (scan, path)
    );
    CREATE TABLE backstay_watches (
        run TEXT NOT NULL,
        id TEXT NOT NULL,
        scan TEXT NOT NULL,
        is_open INTEGER NOT NULL,
        data TEXT NOT NULL,
        PRIMARY KEY (run, id)
    );
    CREATE INDEX backstay_watches_open ON backstay_watches (scan) WHERE is_open = 1;
    CREATE TABLE backstay_worktrees (run TEXT PRIMARY KEY, data TEXT NOT NULL);
    ALTER TABLE backstay_charges ADD COLUMN scopes TEXT
"""
