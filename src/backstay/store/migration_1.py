"""The tables of format 1. This is released, so not a character of it may change.

`space` is a workspace's id. Paths are UTF-8 bytes, which both databases sort alike.

A revision's `artifact` stands for its space and path in the index by writer. If both indexes
began with the same columns, PostgreSQL would take the wrong one until it had statistics.
"""

SQL = """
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
    ;
    CREATE TABLE backstay_workspaces (
        id TEXT PRIMARY KEY,
        tenant TEXT NOT NULL,
        name TEXT NOT NULL,
        UNIQUE (tenant, name)
    );
    CREATE TABLE backstay_keys (
        space TEXT NOT NULL,
        key TEXT NOT NULL,
        result {blob} NOT NULL,
        PRIMARY KEY (space, key)
    );
    CREATE TABLE backstay_artifacts (
        space TEXT NOT NULL,
        path {blob} NOT NULL,
        version BIGINT NOT NULL,
        seq BIGINT NOT NULL,
        PRIMARY KEY (space, path)
    );
    CREATE INDEX backstay_artifacts_by_seq ON backstay_artifacts (space, seq);
    CREATE TABLE backstay_revisions (
        space TEXT NOT NULL,
        path {blob} NOT NULL,
        version BIGINT NOT NULL,
        action TEXT NOT NULL,
        actor TEXT NOT NULL,
        size BIGINT NOT NULL,
        type TEXT,
        merged INTEGER NOT NULL,
        proposal BIGINT,
        seq BIGINT NOT NULL,
        at DOUBLE PRECISION NOT NULL,
        artifact TEXT NOT NULL,
        writer TEXT NOT NULL,
        nth_by_writer BIGINT NOT NULL,
        delta {blob} NOT NULL,
        PRIMARY KEY (space, path, version)
    );
    CREATE INDEX backstay_revisions_by_writer ON backstay_revisions (artifact, writer, seq);
    CREATE TABLE backstay_policies (
        space TEXT NOT NULL,
        scope TEXT NOT NULL,
        target TEXT NOT NULL,
        PRIMARY KEY (space, scope, target)
    );
    CREATE TABLE backstay_proposals (
        space TEXT NOT NULL,
        id BIGINT NOT NULL,
        status TEXT NOT NULL,
        details {blob} NOT NULL,
        content {blob},
        PRIMARY KEY (space, id)
    );
    CREATE TABLE backstay_threads (
        space TEXT NOT NULL,
        name TEXT NOT NULL,
        lease TEXT,
        run TEXT,
        history BIGINT NOT NULL DEFAULT 0,
        seen BIGINT NOT NULL DEFAULT 0,
        focus TEXT NOT NULL DEFAULT '[]',
        PRIMARY KEY (space, name)
    );
    CREATE TABLE backstay_turns (
        space TEXT NOT NULL,
        thread TEXT NOT NULL,
        run TEXT NOT NULL,
        finished INTEGER NOT NULL,
        history BIGINT NOT NULL,
        start {blob} NOT NULL,
        PRIMARY KEY (space, thread, run)
    );
    CREATE TABLE backstay_histories (
        space TEXT NOT NULL,
        thread TEXT NOT NULL,
        version BIGINT NOT NULL,
        delta {blob} NOT NULL,
        PRIMARY KEY (space, thread, version)
    );
    CREATE TABLE backstay_views (
        space TEXT NOT NULL,
        reader TEXT NOT NULL,
        path {blob} NOT NULL,
        version BIGINT NOT NULL,
        prior BIGINT NOT NULL,
        step TEXT NOT NULL,
        PRIMARY KEY (space, reader, path)
    );
    CREATE TABLE backstay_folder_changes (
        run TEXT NOT NULL,
        path {blob} NOT NULL,
        number INTEGER NOT NULL,
        state TEXT NOT NULL,
        new_folders INTEGER NOT NULL,
        original {blob},
        previous {blob},
        content {blob},
        diff {blob} NOT NULL,
        PRIMARY KEY (run, path, number)
    );
    CREATE TABLE backstay_inbox (
        space TEXT NOT NULL,
        thread TEXT NOT NULL,
        seq BIGINT NOT NULL,
        PRIMARY KEY (space, thread, seq)
    );
    CREATE TABLE backstay_terminal_chats (
        id TEXT PRIMARY KEY,
        folder TEXT NOT NULL,
        turns INTEGER NOT NULL,
        history {blob} NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL
    );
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
