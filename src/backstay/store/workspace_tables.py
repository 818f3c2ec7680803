"""The tables of shared workspaces, which are part of the first migration.

`space` is a workspace's id. Paths are UTF-8 bytes, which both databases sort alike.
A revision's `artifact` stands for its space and path in the index by writer. If both indexes
began with the same columns, PostgreSQL would take the wrong one until it had statistics.
"""

WORKSPACE_TABLES = """;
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
    )
"""
