r"""Jupyter notebooks as text that a model can read and change.

    # %% [code] cell 1
    print(1 + 1)
    #out> 2

Text in this form is turned back into the notebook's JSON. Only the sources that changed are
written anew, so outputs, ids, metadata and the layout of the file stay as they were.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from io import StringIO
from itertools import count
from operator import attrgetter
from typing import Any

from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.diffs import Mask
from backstay.core.edits import EditRefused
from backstay.core.text import well_formed, with_ending

Editor = Callable[[str, str, str], tuple[str, int]]
"""Replaces, in a text, an old passage by a new one, and counts the places."""


_KINDS = ("code", "markdown", "raw")
_HEADER = re.compile(r"^# %%(?: \[(markdown|raw)\]| \[code\])?(?: cell (\d{1,9})$| .*|$)\n?", re.M)
_JOINED_HEADER = re.compile(r"[^\n]# %% \[\w+\] cell \d+$", re.M)
_OUTPUT = re.compile(r"^#out>.*\n?", re.M)
# A source line that looks like one of those two gets one more backslash.
_MARK = r"\\*+(?:# %%|#out>)"
_TO_ESCAPE, _ESCAPE = re.compile(f"^(?={_MARK})", re.M), re.compile(rf"^\\(?={_MARK})", re.M)
_EMBEDDED = re.compile(r"(?<=;base64,)[A-Za-z0-9+/=]{200,}")
_LEFT_OUT = re.compile(r"<data [0-9a-f]{16}>")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|^.*\r(?!\n|\Z)", re.M)
_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_FORM = (
    "A notebook is written as cells, each under a line `# %% [code]` or `# %% [markdown]`, "
    "or as valid JSON of nbformat 4."
)
_EMPTY = '{\n "cells": [],\n "metadata": {},\n "nbformat": 4,\n "nbformat_minor": 5\n}\n'


def is_named(path: str) -> bool:
    return path.lower().endswith(".ipynb")


@dataclass(frozen=True)
class _GivenCell:
    """A cell as the model gave it."""

    kind: str
    number: int
    """Its number, counted from 1, or 0 if it has none."""
    source: str


@dataclass(frozen=True)
class Notebook:
    """A notebook's JSON text and its parsed content, which can be shown and edited as cells."""

    text: str
    content: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> "Notebook | None":
        """Parse a notebook. None if it is not JSON with cells, as with conflict markers."""
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            content = json.loads(text)
            if isinstance(content["cells"], list) and all(map(_is_cell, content["cells"])):
                return cls(text, content)
        return None

    @property
    def cells(self) -> list[dict[str, Any]]:
        return list(self.content["cells"])

    def shown(self, mask: Mask | None) -> str:
        """The cells, and with a `mask` their outputs, which are masked before they are cut."""
        lines = []
        for number, cell in enumerate(self.cells, 1):
            lines += [f"# %% [{cell['cell_type']}] cell {number}", _shown_source(cell)]
            if mask:
                outputs = (_shown_output(output, mask) for output in cell.get("outputs", []))
                lines += (f"#out> {line}" for output in outputs for line in output.splitlines())
        return "".join(f"{line}\n" for line in lines)

    def edited(self, old: str, new: str, edit: Editor) -> tuple[str, int]:
        """The JSON after an edit of the cells as they are shown, or else of the JSON itself."""
        if self.is_json(old):
            text, places = edit(self.text, old, new)
            if not _is_complete(text):
                raise EditRefused("That would not be a valid notebook. Edit its cells as shown.")
            return text, places
        if "#out>" in old and without_outputs(old) in ("", without_outputs(new)):
            raise EditRefused("Outputs cannot be edited. Change the cell, and run it again.")
        before = self.shown(None)
        after, places = edit(before, without_outputs(old), without_outputs(new))
        if len(_JOINED_HEADER.findall(after)) > len(_JOINED_HEADER.findall(before)):
            raise EditRefused("That would join two cells. End new_string with a line break.")
        return self.with_cells(after), places

    def is_json(self, passage: str) -> bool:
        """Whether a passage quotes the file's JSON, such as its metadata, and not a cell."""
        in_json = '"' in passage and with_ending(passage, "\n") in with_ending(self.text, "\n")
        return in_json and passage not in self.shown(None)

    def with_cells(self, shown: str) -> str:
        """The JSON with these cells. A cell that existed keeps its outputs, id and metadata."""
        typed, cells = _cells_in(shown), self.cells
        start, end = _member(self.text, _skip(self.text, 0), "cells")
        spans = list(_values(self.text, start))
        taken = {str(cell.get("id")) for cell in cells}
        gap = self.text[start + 1 : spans[0][0]] if spans else "\n  "
        pieces = []
        for cell, origin in zip(typed, _origins(typed, cells), strict=True):
            source = self.with_data(_ESCAPE.sub("", cell.source))
            if origin is None:
                pieces.append(self._dumped(self._new_cell(cell.kind, source, taken), gap))
                continue
            piece = self.text[slice(*spans[origin])]
            if cell.source != _shown_source(cells[origin]):
                at, to = _member(piece, 0, "source")
                is_list = isinstance(cells[origin]["source"], list)
                value = self._dumped(
                    _lines(source) if is_list else source, gap and gap + self._indent
                )
                piece = piece[:at] + value + piece[to:]
            pieces.append(piece)
        closing = self.text[spans[-1][1] : end] if spans else "\n ]"
        between = self.text[spans[0][1] : spans[1][0]] if len(spans) > 1 else f",{gap}"
        return f"{self.text[:start]}[{gap}{between.join(pieces)}{closing}{self.text[end:]}"

    def with_data(self, text: str) -> str:
        """Put back the embedded pictures that `shown` left out."""
        return _LEFT_OUT.sub(lambda found: self._embedded.get(found[0], found[0]), text)

    @cached_property
    def _embedded(self) -> dict[str, str]:
        sources = (_joined(cell["source"]) for cell in self.cells)
        return {_stand_in(data): data for source in sources for data in _EMBEDDED.findall(source)}

    @property
    def _indent(self) -> str:
        found = re.match(r"\s*\{\r?\n([ \t]*)", self.text)
        return found[1] if found else ""

    def _dumped(self, value: object, line_start: str) -> str:
        indent = self._indent if "\n" in line_start else None
        return json.dumps(value, indent=indent, ensure_ascii=False).replace("\n", line_start)

    def _new_cell(self, kind: str, source: str, taken: set[str]) -> dict[str, Any]:
        cell: dict[str, Any] = {"cell_type": kind, "metadata": {}, "source": _lines(source)}
        if kind == "code":
            cell |= {"execution_count": None, "outputs": []}
        if self.content.get("nbformat_minor") not in range(5):  # ids came with format 4.5
            cell["id"] = next(id for n in count() if (id := digest([source, n])[:8]) not in taken)
            taken.add(cell["id"])
        return dict(sorted(cell.items()))


def parse(path: str, text: str) -> Notebook | None:
    return Notebook.parse(text) if is_named(path) else None


def edited(path: str, text: str, old: str, new: str, edit: Editor) -> tuple[str, int]:
    """Edit a file as the model sees it: a notebook as cells, and any other as text."""
    notebook = parse(path, text)
    return notebook.edited(old, new, edit) if notebook else edit(text, old, new)


def rewritten(path: str, old: str, content: str, unmask: Callable[[str, str], str]) -> str:
    """The text for any file that held `old`. A notebook's `content` is its cells or its JSON.

    Args:
        unmask: Restores, in a new text, the secrets that an old text holds.
    """
    if not is_named(path):
        return unmask(old, content)
    notebook = Notebook.parse(old)
    if _HEADER.match(cells := with_ending(content, "\n").lstrip()):
        notebook = notebook or Notebook(_EMPTY, json.loads(_EMPTY))
        return notebook.with_cells(unmask(notebook.shown(None), without_outputs(cells)))
    if not _is_complete(content) and (notebook or not old.strip()):
        raise EditRefused(_FORM)
    return unmask(old, notebook.with_data(content) if notebook else content)


def without_outputs(shown: str) -> str:
    return _OUTPUT.sub("", shown)


def _is_complete(text: str) -> bool:
    """Whether JSON may be written. A notebook that a script left incomplete can still be read."""
    notebook = Notebook.parse(text)
    if notebook is None or notebook.content.get("nbformat") != 4:
        return False
    return all("outputs" in cell for cell in notebook.cells if cell["cell_type"] == "code")


def _is_cell(cell: Any) -> bool:
    source = cell["source"] if isinstance(cell["source"], list) else [cell["source"]]
    is_text = all(isinstance(line, str) for line in source)
    return is_text and cell["cell_type"] in _KINDS and isinstance(cell.get("outputs", []), list)


def _cells_in(shown: str) -> list[_GivenCell]:
    before, *parts = _HEADER.split(shown)
    if before.strip():
        raise EditRefused(f"Text cannot stand before the first cell. {_FORM}")
    return [
        _GivenCell(kind or "code", int(number or 0), source.removesuffix("\n"))
        for kind, number, source in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    ]


def _origins(typed: list[_GivenCell], cells: list[dict[str, Any]]) -> list[int | None]:
    """Match each given cell to an old one: by content first, as its number may be stale."""
    old = [_GivenCell(cell["cell_type"], n, _shown_source(cell)) for n, cell in enumerate(cells, 1)]
    found: list[int | None] = [None] * len(typed)
    for fields in (("number", "source"), ("source",), ("number",)):
        key, claimed = attrgetter("kind", *fields), set(found)
        free: dict[object, list[int]] = {}
        for at in reversed(range(len(old))):
            if at not in claimed:
                free.setdefault(key(old[at]), []).append(at)
        for at, cell in enumerate(typed):
            if found[at] is None and free.get(key(cell)):
                found[at] = free[key(cell)].pop()
    return found


def _shown_source(cell: dict[str, Any]) -> str:
    source = _EMBEDDED.sub(lambda data: _stand_in(data[0]), _joined(cell["source"]))
    return _TO_ESCAPE.sub(r"\\", well_formed(with_ending(source, "\n")))


def _stand_in(data: str) -> str:
    return f"<data {digest(data)}>"


def _shown_output(output: object, mask: Mask) -> str:
    others: list[str] = []
    match output:
        case {"data": dict(data)}:
            text = _joined(data.get("text/markdown") or data.get("text/plain") or "")
            others = [kind for kind in data if kind not in ("text/markdown", "text/plain")]
        case {"traceback": [_, *_] as lines}:
            text = "\n".join(map(str, lines))
        case {"ename": name, "evalue": value}:
            text = f"{name}: {value}"
        case {"text": lines}:
            text = _joined(lines)
        case _:
            text = ""
    text = _EMBEDDED.sub("…", mask(_TERMINAL_CODES.sub("", text))).strip("\n")
    if (more := len(text) - limits.CELL_OUTPUT_CHARS) > 0:
        half = limits.CELL_OUTPUT_CHARS // 2
        text = f"{text[:half]}\n[{more:,} characters are left out]\n{text[-half:]}"
    named = f"[not shown: {', '.join(others)}]" if others else ""
    return well_formed("\n".join(filter(None, (text, named))))


def _joined(text: object) -> str:
    return "".join(map(str, text)) if isinstance(text, list) else str(text)


def _lines(text: str) -> list[str]:
    return StringIO(text).readlines()


def _values(text: str, start: int) -> Iterator[tuple[int, int]]:
    """Where each item, or each key and value, lies in the JSON array or object at `start`."""
    at, decoder = start + 1, json.JSONDecoder()
    while text[at := _skip(text, at)] not in "]}":
        yield at, (at := decoder.raw_decode(text, at)[1])


def _member(text: str, start: int, name: str) -> tuple[int, int]:
    spans = list(_values(text, start))
    keys = (json.loads(text[slice(*span)]) for span in spans[::2])
    return dict(zip(keys, spans[1::2], strict=True))[name]


def _skip(text: str, at: int) -> int:
    found = _BETWEEN_VALUES.match(text, at)
    return found.end() if found else at
