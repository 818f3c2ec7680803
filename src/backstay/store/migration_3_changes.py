"""The part of format 3 that SQL cannot do: earlier formats' undo records become rows of the log.

Like any migration, this writes the format as it is here and never changes once released.
"""

import json
import os
import re
from pathlib import PurePath
from secrets import token_hex

from backstay.core import deltas
from backstay.core.codec import pack, unpack
from backstay.store.database import Transaction

_NAMED_PATH = re.compile(r"^(?:--- a/|\+\+\+ b/)(.+)$| of (.+) (?:changed|was removed)", re.M)
_FOLDER = ["folder", None, 0, "", "", 0, ""]


def convert(tx: Transaction) -> None:
    keys = tx.rows("SELECT run, path, number FROM backstay_folder_changes ORDER BY 1, 2, 3")
    for place, key in enumerate(keys):
        _convert(tx, place * 1_000, *key)
    tx.execute("DROP TABLE backstay_folder_changes")


def _convert(tx: Transaction, first: int, run: str, raw_path: bytes, number: int) -> None:
    [(state, new_folders, original, previous, content, diff)] = tx.rows(
        "SELECT state, new_folders, original, previous, content, diff "
        "FROM backstay_folder_changes WHERE run = ? AND path = ? AND number = ?",
        *(run, raw_path, number),
    )

    def file(delta: bytes | None, base: str) -> list[object] | None:
        if delta is None:
            return None
        digest = f"{token_hex(8)}-old"
        tx.execute("INSERT INTO backstay_copies VALUES (?, ?, ?, 0, ?)", digest, base, 1, delta)
        tx.execute("INSERT INTO backstay_copy_holders VALUES (?, ?)", run, digest)
        return ["file", None, deltas.size(delta), digest, "", 0, ""]

    old = file(original, "")
    before_last, new = (file(delta, str(old[3]) if old else "") for delta in (previous, content))
    path = PurePath(os.fsdecode(raw_path))
    named = _NAMED_PATH.search(unpack(diff))  # only the diff tells where the run's folder began
    depth = (named[1] or named[2]).count("/") if named else new_folders
    folder = path.parents[min(max(depth, new_folders), len(path.parents) - 1)]
    rows = [(made, None, _FOLDER, None) for made in reversed(path.parents[:new_folders])]
    steps = [(path, old, before_last, pack("")), (path, before_last, new, diff)]
    for offset, (where, a, b, shown) in enumerate([*rows, *steps], 1):
        tx.execute(
            "INSERT INTO backstay_folder_log VALUES (?, ?, 0, 'tool', ?, 0, ?, ?, ?, ?)",
            *(run, first + offset, state, os.fsencode(folder)),
            *(os.fsencode(os.path.relpath(where, folder)), json.dumps([a, b]), shown),
        )
