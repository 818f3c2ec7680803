"""Format 3 notes who holds each lease and when it was renewed, to tell death from silence.

On PostgreSQL each connection also counts its writes, to tell whether an unanswered commit was made.
An unconfirmed charge names the balances that it counts towards, so that it can be released.
A folder's changes are a log by step, over copies that are stored once.
For workers there are the starts and schedule of runs, signals, and the outbox of notices.
A batch names the run of each of its rows, and a submission the job that holds a batched request.
For forks, what a run knew and held is kept by step.
"""

SQL = """
    CREATE TABLE backstay_branches (
        run TEXT PRIMARY KEY,
        source TEXT NOT NULL,
        steps INTEGER NOT NULL,
        conversation TEXT NOT NULL
    );
    CREATE TABLE backstay_kept_checkpoints (
        run TEXT NOT NULL,
        version INTEGER NOT NULL,
        step INTEGER NOT NULL,
        key TEXT NOT NULL,
        state {blob} NOT NULL,
        start INTEGER NOT NULL,
        base_entries TEXT NOT NULL,
        messages {blob} NOT NULL,
        PRIMARY KEY (run, version)
    );
    CREATE TABLE backstay_run_file_log (
        run TEXT NOT NULL,
        path {blob} NOT NULL,
        number INTEGER NOT NULL,
        step INTEGER NOT NULL,
        kind TEXT NOT NULL,
        data {blob},
        PRIMARY KEY (run, path, number)
    );
    CREATE TABLE backstay_seen_log (
        conversation TEXT NOT NULL,
        file TEXT NOT NULL,
        run TEXT NOT NULL,
        step INTEGER NOT NULL,
        content TEXT NOT NULL,
        read_at TEXT NOT NULL,
        at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (conversation, file, run, step)
    );
    CREATE INDEX backstay_seen_log_by_run ON backstay_seen_log (run);
    CREATE TABLE backstay_marks (
        run TEXT NOT NULL,
        step INTEGER NOT NULL,
        seq BIGINT NOT NULL,
        PRIMARY KEY (run, step)
    );
    ALTER TABLE backstay_leases ADD COLUMN holder TEXT;
    ALTER TABLE backstay_leases ADD COLUMN renewed_at DOUBLE PRECISION NOT NULL DEFAULT 0;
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
    ALTER TABLE backstay_charges ADD COLUMN scopes TEXT;
    ALTER TABLE backstay_requests ADD COLUMN key TEXT;
    ALTER TABLE backstay_requests ADD COLUMN key_id TEXT;
    ALTER TABLE backstay_requests ADD COLUMN is_told INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX backstay_requests_by_key ON backstay_requests (key_id) WHERE verdict IS NULL;
    CREATE TABLE backstay_signals (
        tenant TEXT NOT NULL,
        id TEXT NOT NULL,
        number BIGINT NOT NULL,
        key_id TEXT NOT NULL,
        sent_by TEXT NOT NULL,
        sent_at DOUBLE PRECISION NOT NULL,
        payload TEXT,
        PRIMARY KEY (tenant, id)
    );
    CREATE INDEX backstay_signals_kept ON backstay_signals (key_id, number)
        WHERE payload IS NOT NULL;
    CREATE TABLE backstay_starts (
        run TEXT PRIMARY KEY,
        context {blob} NOT NULL,
        data {blob} NOT NULL
    );
    CREATE TABLE backstay_schedule (
        run TEXT PRIMARY KEY,
        driver TEXT NOT NULL,
        wakes_on TEXT NOT NULL,
        due_at DOUBLE PRECISION,
        awaits TEXT,
        ticket TEXT,
        taken_at DOUBLE PRECISION NOT NULL DEFAULT 0,
        progress INTEGER NOT NULL DEFAULT 0,
        deaths INTEGER NOT NULL DEFAULT 0,
        tries INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX backstay_schedule_due ON backstay_schedule (due_at) WHERE due_at IS NOT NULL;
    CREATE TABLE backstay_submissions (
        run TEXT NOT NULL,
        step TEXT NOT NULL,
        custom_id TEXT NOT NULL,
        id TEXT NOT NULL,
        at DOUBLE PRECISION NOT NULL,
        size INTEGER NOT NULL,
        job TEXT,
        is_unsure INTEGER NOT NULL,
        PRIMARY KEY (run, step)
    );
    CREATE INDEX backstay_submissions_open ON backstay_submissions (id) WHERE job IS NULL;
    CREATE TABLE backstay_batches (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        prompt TEXT NOT NULL,
        setup TEXT NOT NULL,
        size INTEGER NOT NULL,
        budget BIGINT,
        is_done INTEGER NOT NULL,
        written TEXT NOT NULL,
        told TEXT NOT NULL,
        began_at DOUBLE PRECISION NOT NULL,
        touched_at DOUBLE PRECISION NOT NULL
    );
    CREATE TABLE backstay_batch_rows (
        batch TEXT NOT NULL,
        number INTEGER NOT NULL,
        run TEXT NOT NULL UNIQUE,
        digest TEXT NOT NULL,
        PRIMARY KEY (batch, number)
    );
    CREATE TABLE backstay_workers (
        id TEXT NOT NULL,
        topic TEXT NOT NULL,
        process TEXT NOT NULL,
        seen_at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (id, topic)
    );
    CREATE TABLE backstay_subscriptions (
        topic TEXT NOT NULL,
        target TEXT NOT NULL,
        owner TEXT,
        sealed {blob},
        renewed_at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (topic, target)
    );
    CREATE TABLE backstay_outbox (
        id TEXT NOT NULL,
        target TEXT NOT NULL,
        run TEXT NOT NULL,
        owner TEXT,
        sealed {blob},
        kind TEXT NOT NULL,
        data {blob} NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        due_at DOUBLE PRECISION NOT NULL,
        tries INTEGER NOT NULL,
        PRIMARY KEY (id, target)
    );
    CREATE INDEX backstay_outbox_due ON backstay_outbox (due_at);
    CREATE INDEX backstay_outbox_by_run ON backstay_outbox (run)
"""
