"""A prompt with `{column}` in it. A cell is put in as text, and is never read as a template."""

import json
import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from backstay.core.rejections import InvalidInput
from backstay.core.text import one_line

_BRACES = re.compile(r"\{\{([^{}]*)\}\}|\{([^{}]*)\}")
_NOT_A_NAME = re.compile(r"""^\s*$|["':\n]""")  # such as an example of JSON


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self._names = [found[2] for found in _BRACES.finditer(text) if found[2] is not None]
        self._columns: dict[str, str] = {}

    def score(self, header: list[str]) -> int:
        """How many of the prompt's column names are among these cells."""
        return len(set(map(_plain, self._names)) & set(map(_plain, filter(None, header))))

    def bind(self, columns: Collection[str], repeated: Collection[str]) -> None:
        """Find the column for each name, or refuse the prompt."""
        known = f"The columns are: {one_line(', '.join(columns), 500)}."
        for name in self._names:
            alike = [name] if name in columns else [c for c in columns if _plain(c) == _plain(name)]
            if len(alike) > 1 or any(column in repeated for column in alike):
                raise InvalidInput(f"Several columns are named {name!r}. Rename all but one.")
            if alike:
                self._columns[name] = alike[0]
            elif name.partition(":")[0] in columns and ": " not in name:
                raise InvalidInput(f"The prompt's {{{name}}} has a format. A cell goes in whole.")
            elif not _NOT_A_NAME.search(name):
                meant = get_close_matches(name, columns, n=1)
                advice = f"Did you mean {{{meant[0]}}}?" if meant else "For braces, double them."
                raise InvalidInput(f"The prompt's {{{name}}} is not a column. {advice} {known}")
        for found in _BRACES.finditer(self._text):
            if found[1] and (name := found[1].strip()) in columns:
                raise InvalidInput(f"Write the column as {{{name}}}, in single braces.")
        if not self._columns:
            raise InvalidInput(f"The prompt names no column, as in {{name}}. {known}")

    def __call__(self, row: Mapping[str, Any]) -> str:
        """The row's prompt, or "" if all its cells for it are empty, as in a row of totals."""

        def filled(found: re.Match[str]) -> str:
            if found[2] in self._columns:
                return as_text(row.get(self._columns[found[2]]))
            return found[0] if found[1] is None else f"{{{found[1]}}}"

        has_text = any(as_text(row.get(column)).strip() for column in self._columns.values())
        return _BRACES.sub(filled, self._text) if has_text else ""


def as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _plain(name: str) -> str:
    return " ".join(name.split()).casefold()
