"""Reading the rows of a CSV or JSON Lines file as people save them, one at a time."""

import csv
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain, islice
from typing import IO, Any

from backstay.core import limits
from backstay.core.rejections import InvalidInput
from backstay.core.text import TextFile

Row = dict[str, Any]
Score = Callable[[list[str]], int]
"""Rates how well the cells of a line would serve as the header."""

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SAMPLE_BYTES = 1_000_000
_LEAST_TABLE_CELLS = 3  # a line above the header may have two, as in "Exported,today"


class InputTable:
    """The rows of a file or of an iterable. Its `columns` are known once all are read."""

    def __init__(
        self, source: str | os.PathLike[str] | Iterable[Mapping[str, Any]], score: Score
    ) -> None:
        self._source, self._score = source, score
        self.path = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else None
        self.name = self.path or "The input"
        self.columns: dict[str, None] = {}
        self.repeated: set[str] = set()
        """The names that several columns have. All but the first get a number after it."""
        self.is_plain_utf8 = True

    def __iter__(self) -> Iterator[Row]:
        source = self._source
        rows = self._read(str(self.path)) if isinstance(source, str | os.PathLike) else source
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise InvalidInput(f"Row {number} is a {type(row).__name__}, not a mapping.")
            named = {str(name): value for name, value in row.items()}
            self.columns.update(dict.fromkeys(named))
            yield named

    def _read(self, path: str) -> Iterator[Row]:
        try:
            with ExitStack() as stack:
                file: IO[bytes] = stack.enter_context(open(path, "rb"))
                if not file.seekable():  # a pipe
                    shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))
                lines = self._lines(file)
                head = list(islice(lines, limits.TITLE_ROWS))
                is_json = path.lower().endswith((".jsonl", ".ndjson", ".json"))
                if is_json or re.match(r'\s*\{\s*"', "".join(head)):
                    yield from self._from_json(chain(head, lines))
                else:
                    yield from self._from_csv(head, lines)
        except OSError as error:
            raise InvalidInput(f"{path}: {error.strerror}.") from error
        except UnicodeError as error:
            raise InvalidInput(f"{path} mixes encodings. Save it as UTF-8.") from error

    def _lines(self, file: IO[bytes]) -> Iterator[str]:
        file.seek(0)
        while (sample := file.read(_SAMPLE_BYTES)).isascii() and sample and b"\0" not in sample:
            pass
        found = TextFile.decode(sample if b"\0" in sample else sample + file.readline(1_000))
        if found is None or found.is_garbled:
            raise InvalidInput(
                f"{self.name} is not text in a known encoding. Save it as CSV in UTF-8."
            )
        self.is_plain_utf8 = found.encoding == "utf_8" and not found.mark
        file.seek(0)
        text, number = io.TextIOWrapper(file, found.encoding), 0
        while line := text.readline(limits.ROW_CHARS + 1):
            number += 1
            if len(line) > limits.ROW_CHARS:
                raise self._fault(number, f"it is over {limits.ROW_CHARS:,} characters long.")
            yield line.removeprefix("\ufeff")

    def _from_json(self, lines: Iterable[str]) -> Iterator[Row]:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise self._fault(number, "it is not a JSON object. JSON Lines has one on each.")
            yield row

    def _from_csv(self, head: list[str], rest: Iterator[str]) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARS))
        declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\n', head[0]) if head else None
        skipped, delimiter = self._find_header(head, declared)
        is_spaced = bool(head[skipped:]) and head[skipped].count(f"{delimiter} ") > 0
        lines = chain(head[skipped:], rest)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
        at = skipped + 1
        try:
            names = self._names(next(reader, []))
            at = skipped + reader.line_num + 1
            for cells in reader:
                if "".join(cells[len(names) :]).strip():
                    raise self._fault(
                        at,
                        f"it has {len(cells)} cells, and the header {len(names)}. Name each "
                        f"column, and put text that holds {delimiter!r} in double quotes.",
                    )
                if "".join(cells).strip():
                    yield dict(zip(names, cells + [""] * len(names), strict=False))
                at = skipped + reader.line_num + 1
        except csv.Error as error:
            raise self._fault(
                at, f'{error}. Close each quote, and write one inside quotes as "".'
            ) from error

    def _find_header(self, head: list[str], declared: re.Match[str] | None) -> tuple[int, str]:
        """How many lines come before the header, and its delimiter."""
        found = []
        for delimiter in declared[1] if declared else _DELIMITERS:
            lines = [_cells(head[at:], delimiter) for at in range(len(head))]
            filled = [sum(bool(cell.strip(f" {_DELIMITERS}")) for cell in it) for it in lines]
            for at in range(bool(declared), len(head)):
                # A cell of the data, or a title, may happen to be a name in the prompt.
                is_as_wide = at > 0 and len(lines[at - 1]) == len(lines[at])
                is_data = is_as_wide and filled[at - 1] >= max(filled[at], _LEAST_TABLE_CELLS)
                is_title = filled[at : at + 2] == [1, 0]
                if filled[at] and not is_data:
                    score = self._score(lines[at])
                    rank = score, not (score and is_title), -at, len(lines[at])
                    found.append((rank, at, delimiter))
        if not found:
            return len(head), ","
        (*_, width), at, delimiter = max(found, key=lambda each: each[0])
        # A spreadsheet quotes only its own delimiter, and one column does not show which that is.
        return at, delimiter if width > 1 else _NO_DELIMITER

    def _names(self, header: list[str]) -> list[str]:
        while header and not header[-1].strip():
            header.pop()
        for place, cell in enumerate(header, 1):
            name = first = cell.strip() or f"column_{place}"
            while name in self.columns:
                self.repeated.add(first)
                name = f"{name}_{place}"
            self.columns[name] = None
        return list(self.columns)

    def _fault(self, line: int, problem: str) -> InvalidInput:
        return InvalidInput(f"{self.name}, line {line:,}: {problem}")


def _cells(lines: list[str], delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]
