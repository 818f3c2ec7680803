"""How much of a long file the model has read. What it has not read, it must not write over."""

import json
from dataclasses import dataclass

from backstay.core.codec import digest
from backstay.core.paging import WHOLE, Position, Stretch, joined
from backstay.store import seen
from backstay.store.database import Transaction

_NOT_YET = "not yet"


@dataclass(frozen=True)
class Bookmark:
    """A file that was always read whole has none."""

    conversation: str
    file: str

    def add(
        self, tx: Transaction, content: str, page: Stretch, step: str, *, is_first: bool
    ) -> list[Stretch]:
        """Note a page of the content of this name, and give all that were shown of it."""
        if page == WHOLE and not seen.last(tx, *self._key):
            return [WHOLE]
        seen.lock(tx, *self._key)  # the reads of one response run at once
        known, earlier, whole_at = self._load(tx)
        pages = sorted({page, *earlier * (known == content)})
        shown = joined(pages)
        if is_first or whole_at == _NOT_YET:
            whole_at = step if shown == [WHOLE] else _NOT_YET
        seen.mark(tx, *self._key, json.dumps([content, pages, whole_at]), "")
        return shown

    def take_back(self, tx: Transaction, start: Position) -> None:
        """The page that begins here did not reach the model after all."""
        content, pages, _ = self._load(tx)
        pages = [page for page in pages if page[0] != start and page != WHOLE]
        if joined(pages) != [WHOLE]:
            seen.mark(tx, *self._key, json.dumps([content, pages, _NOT_YET]), "")

    def has_unread(self, tx: Transaction, step: str) -> bool:
        """Whether the model had yet to see the file whole when it made the calls of `step`."""
        return self._load(tx)[2] in (_NOT_YET, step)

    def clear(self, tx: Transaction) -> None:
        if seen.last(tx, *self._key):
            seen.mark(tx, *self._key, "", "")

    @property
    def _key(self) -> tuple[str, str]:
        return self.conversation, f"pages:{digest(self.file)}"

    def _load(self, tx: Transaction) -> tuple[str, list[Stretch], str]:
        record, _ = seen.last(tx, *self._key) or ("", "")
        content, pages, whole_at = json.loads(record) if record else ("", [], "")
        return content, [(tuple(start), tuple(end)) for start, end in pages], whole_at
