"""Bringing a store to the current format, by numbered migrations."""

from backstay.core.errors import StoreError
from backstay.store import migration_1, migration_2, migration_3, migration_3_changes
from backstay.store.database import Transaction

MIGRATIONS = [migration_1.SQL, migration_2.SQL, migration_3.SQL]
FORMAT_TABLE = "backstay_format"


def is_current(tx: Transaction) -> bool:
    return _version(tx) == len(MIGRATIONS)


def migrate(tx: Transaction) -> None:
    tx.database.lock_schema(tx)
    tx.execute("CREATE TABLE IF NOT EXISTS backstay_format (version INTEGER PRIMARY KEY)")
    version = _version(tx)
    for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
        for statement in script.split(";"):
            tx.execute(statement)
        if number == 3:
            migration_3_changes.convert(tx)
        tx.execute("INSERT INTO backstay_format VALUES (?)", number)


def _version(tx: Transaction) -> int:
    if FORMAT_TABLE not in tx.database.tables(tx):
        return 0
    version: int = tx.value("SELECT max(version) FROM backstay_format") or 0
    if version > len(MIGRATIONS):
        raise StoreError(
            f"The store {tx.database.name} has format {version}, but this release of Backstay "
            f"knows only up to {len(MIGRATIONS)}. Upgrade Backstay."
        )
    return version
