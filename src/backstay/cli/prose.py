"""A model's text on the terminal, while it is still arriving."""

from markdown_it import MarkdownIt
from rich.console import RenderableType
from rich.markdown import Markdown
from rich.padding import Padding
from rich.text import Text

from backstay.core.text import printable

# Rich would drop what looks like HTML, and an entity could spell a control character.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable("entity")


class Lines:
    """Plain text. `add` and `finish` return what will not change any more."""

    def __init__(self) -> None:
        self._open = ""

    def add(self, text: str) -> list[RenderableType]:
        *lines, self._open = (self._open + text).split("\n")
        return [Text(printable(line.removesuffix("\r"))) for line in lines]

    def finish(self) -> list[RenderableType]:
        return self.add("\n") if self._open else []

    def unfinished(self, height: int) -> list[RenderableType]:
        return [Text(printable(self._open))] if self._open else []


class Blocks(Lines):
    """Markdown, a block at a time."""

    def add(self, text: str) -> list[RenderableType]:
        self._open += text.replace("\r", "")
        if "\n\n" not in self._open[-len(text) - 8 :] or self._open.count("```") % 2:
            return []
        whole, _, _ = self._open.rstrip("\n").rpartition("\n\n")
        starts = [t.map[0] for t in _PARSER.parse(self._open) if t.level == 0 and t.map]
        lines = self._open.split("\n")
        # The newest block may still grow, or turn out to be part of the one before it.
        if len(starts) < 2 or len(self._open) - len(whole) < 7:
            return []
        finished, self._open = "\n".join(lines[: starts[-1]]), "\n".join(lines[starts[-1] :])
        return [_rendered(finished)]

    def finish(self) -> list[RenderableType]:
        text, self._open = self._open, ""
        return [_rendered(text)] if text.strip() else []

    def unfinished(self, height: int) -> list[RenderableType]:
        lines = self._open.split("\n")
        if len(lines) > height:
            return [Text(printable("\n".join(lines[-height:])), no_wrap=True)]
        return [_rendered(self._open)] if self._open.strip() else []


def _rendered(text: str) -> RenderableType:
    markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = _PARSER.parse(printable(text))
    return Padding(markdown, (0, 0, 1, 0))
