"""Format 3 notes who holds each lease and when it was renewed, to tell death from silence.

On PostgreSQL each connection also counts its writes, to tell whether an unanswered commit was made.
An unconfirmed charge names the balances that it counts towards, so that it can be released.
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
    ALTER TABLE backstay_charges ADD COLUMN scopes TEXT
"""
