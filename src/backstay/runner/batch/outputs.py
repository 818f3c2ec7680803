"""A batch's output file. Each write builds it from the store, and replaces it atomically."""

import csv
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from typing import IO, Any

from backstay.core.rejections import InvalidInput
from backstay.core.text import well_formed
from backstay.runner.batch.inputs import InputTable
from backstay.runner.batch.template import as_text
from backstay.store import SqlStore, batches

Line = dict[str, Any]

_ADDED = ("status", "result", "error", "usd", "run")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d[\d.,]*(?:[eE][+-]?\d+)?")
_CHUNK_BYTES = 1_000_000


class OutputFile:
    """CSV for a name that ends in .csv or .tsv, and otherwise JSON Lines."""

    def __init__(self, path: str | os.PathLike[str], table: InputTable, *, overwrite: bool) -> None:
        self._name, self._table, self._overwrite = os.fspath(path), table, overwrite
        self._path = Path(path).expanduser().resolve()
        if self._name == "-" or (self._path.exists() and not self._path.is_file()):
            raise InvalidInput(f"The output must be a plain file, and {self._name} is none.")
        if not self._path.parent.is_dir():
            raise InvalidInput(f"There is no folder {self._path.parent} for the output.")
        with suppress(OSError):
            if table.path and self._path.samefile(table.path):
                raise InvalidInput("The output would replace the input. Give it another name.")

    def write(self, lines: Iterable[Line], store: SqlStore, batch_id: str) -> None:
        """Replace the file, unless that would lose what someone else has put in it."""
        draft = self._path.with_name(f".backstay-{token_hex(4)}.part")
        try:
            with tempfile.TemporaryFile() as new:
                new.writelines(well_formed(text).encode() for text in self._texts(lines))
                digest = _digest(new)
                if self._path.exists() and not self._needs_replacing(new, digest, store, batch_id):
                    return
                store.write_sync(batches.note_output, batch_id, digest)
                with draft.open("xb") as file:
                    with suppress(FileNotFoundError):
                        shutil.copymode(self._path, draft)
                    new.seek(0)
                    shutil.copyfileobj(new, file)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self._path)
                self._overwrite = False
        except OSError as error:
            raise InvalidInput(f"{self._name} cannot be written: {error.strerror}.") from error
        finally:
            with suppress(OSError):
                draft.unlink()

    def _needs_replacing(self, new: IO[bytes], digest: str, store: SqlStore, batch_id: str) -> bool:
        with self._path.open("rb") as old:
            was = _digest(old)
            is_known = was in store.read_sync(batches.outputs, batch_id)
            if not (is_known or self._overwrite or _begins_with(new, old)):
                raise InvalidInput(
                    f"{self._name} holds something that batch {batch_id!r} did not write. Name "
                    "another output, or replace it with --overwrite. The results are in the store."
                )
        return was != digest or not is_known

    def _texts(self, lines: Iterable[Line]) -> Iterator[str]:
        delimiter = _DELIMITERS.get(Path(self._name).suffix.lower())
        if delimiter is None:
            for line in lines:  # some readers end a line at these too
                text = json.dumps(line, ensure_ascii=False)
                yield re.sub("[\x85\u2028\u2029]", lambda c: f"\\u{ord(c[0]):04x}", text) + "\n"
            return
        columns = list(self._table.columns)
        yield "\ufeff" * (not self._table.is_plain_utf8)  # an input from Excel needs one back
        yield _csv_line(
            ["row", *(_column_name(name, columns) for name in columns), *_ADDED], delimiter
        )
        for line in lines:
            cells = [line["row"], *map(line["input"].get, columns), *map(line.get, _ADDED)]
            yield _csv_line(cells, delimiter)


def _column_name(name: str, columns: Sequence[str]) -> str:
    """Rename an input column that has the name of one of the output's own."""
    if name in ("row", *_ADDED):
        while name in columns:
            name = f"input_{name}"
    return name


def _csv_line(values: Iterable[object], delimiter: str) -> str:
    """A CSV line, escaped so that no spreadsheet takes a cell for a formula."""
    cells = [
        f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
        for text in map(as_text, values)
    ]
    # Where Excel splits at semicolons, one that is not quoted would begin a cell.
    quoting: Any = csv.QUOTE_ALL if re.search("[;\t]", "".join(cells)) else csv.QUOTE_MINIMAL
    csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(cells)
    return line.getvalue()


def _digest(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _begins_with(whole: IO[bytes], part: IO[bytes]) -> bool:
    whole.seek(0)
    part.seek(0)
    chunks = iter(lambda: part.read(_CHUNK_BYTES), b"")
    return all(chunk == whole.read(len(chunk)) for chunk in chunks)
