"""One SQL store, on SQLite or PostgreSQL.

The modules here are plain functions over a transaction; `Store` runs them.

    The database   store, locations, database, sqlite, postgres, schema, migration_*, scratch
    Its failures   outages, calls, forks
    For all        events, leases, holders, fences, sealed
    A run          runs, journal, checkpoints, requests, ledger, folders, recognition
    Between runs   archive, seen, vault, chats
    A workspace    workspaces, artifacts, proposals, threads, notes, views, replies
    For people     overview, timeline, links, tokens, pruning
"""

from backstay.store.store import Store

__all__ = ["Store"]
