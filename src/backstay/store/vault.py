"""The values behind placeholders, encrypted, for the tools that may be given them."""

from collections.abc import Mapping

from backstay.store.database import Transaction
from backstay.store.sealed import seal, unseal


def keep(tx: Transaction, key: bytes, values: Mapping[str, str]) -> None:
    for name, value in sorted(values.items()):
        data = seal(key, name, value.encode(errors="surrogatepass"))
        tx.execute(
            "INSERT INTO backstay_sealed VALUES (?, ?) "
            "ON CONFLICT (placeholder) DO UPDATE SET data = excluded.data",
            *(name, data),
        )


def recall(tx: Transaction, key: bytes, name: str) -> str | None:
    data = tx.value("SELECT data FROM backstay_sealed WHERE placeholder = ?", name)
    value = None if data is None else unseal(key, name, bytes(data))
    return None if value is None else value.decode(errors="surrogatepass")
