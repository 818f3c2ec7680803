"""One SQL store, on SQLite or PostgreSQL.

The modules here are plain functions over a transaction; `SqlStore` runs them.

    The database   store, locations, database, sqlite, postgres, schema, migration_*, scratch
    Its failures   outages, forks
    Shared         events, leases, holders, fences, sealed
    A run          runs, journal, checkpoints, requests, ledger, folders, secret_digests
    Between runs   archive, seen, vault, chats
    A workspace    workspaces, artifacts, proposals, threads, notes, views, turn_queue
    For people     overview, timeline, links, tokens, pruning
"""

from backstay.store.store import SqlStore

__all__ = ["SqlStore"]
