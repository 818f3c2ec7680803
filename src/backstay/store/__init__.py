"""One SQL store, on SQLite or PostgreSQL.

The modules here are plain functions over a transaction; `SqlStore` runs them.

    The database   store, locations, database, sqlite, postgres, schema, migration_*, scratch
    Its failures   outages, fork_gate
    Shared         events, leases, liveness, fences, sealed
    A run          runs, journal, checkpoints, ledger, checks, launches, secret_digests
    Its waits      requests, signals, submissions
    Its folder     folder_log, scans, copies
    Between runs   archive, seen, vault, chats
    Workers        schedule, workers, notifications, batches
    A workspace    workspaces, artifacts, proposals, threads, notes, views, turn_queue
    Forks          branching, workspace_copies
    For people     run_info, overview, timeline, sent, links, tokens, pruning
"""

from backstay.store.store import SqlStore

__all__ = ["SqlStore"]
