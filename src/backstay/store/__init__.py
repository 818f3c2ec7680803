"""One SQL store, on SQLite or PostgreSQL.

The modules here are plain functions over a transaction; `Store` runs them.
"""

from backstay.store.store import Store

__all__ = ["Store"]
