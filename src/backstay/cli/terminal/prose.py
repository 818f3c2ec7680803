"""A model's text on the terminal, while it is still arriving."""

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import Markdown
from rich.segment import Segment
from rich.text import Text

from backstay.core.text import printable

# Rich would drop what looks like HTML, and an entity could spell a control character.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable("entity")
_MARKER = 5  # characters that tell a new block from the next item of a list


class PlainText:
    """Streamed plain text. `add` and `finish` return the lines that are complete."""

    def __init__(self) -> None:
        self._open = ""

    def add(self, text: str) -> list[RenderableType]:
        *lines, self._open = (self._open + text).split("\n")
        return [Text(printable(line.removesuffix("\r"))) for line in lines]

    def finish(self) -> list[RenderableType]:
        return self.add("\n") if self._open else []

    def unfinished(self, height: int) -> list[RenderableType]:
        return [Text(printable(self._open))] if self._open else []


class MarkdownText(PlainText):
    """Streamed Markdown, which is rendered a block at a time."""

    def add(self, text: str) -> list[RenderableType]:
        self._open += text.replace("\r", "")
        # Parsing is slow, so only where a block may have begun: after a blank line, outside code.
        if "\n\n" not in self._open[-len(text) - 2 * _MARKER :] or self._open.count("```") % 2:
            return []
        starts = [t.map[0] for t in _PARSER.parse(self._open) if t.level == 0 and t.map]
        lines = self._open.split("\n")
        newest = "\n".join(lines[starts[-1] :]) if len(starts) > 1 else ""
        if len(newest) < _MARKER:
            return []
        self._open = newest
        return [_Rendered("\n".join(lines[: starts[-1]]))]

    def finish(self) -> list[RenderableType]:
        text, self._open = self._open, ""
        return [_Rendered(text)] if text.strip() else []

    def unfinished(self, height: int) -> list[RenderableType]:
        lines = self._open.split("\n")
        if len(lines) > height:
            return [Text(printable("\n".join(lines[-height:])), no_wrap=True)]
        return [_Rendered(self._open)] if self._open.strip() else []


class _Rendered:
    """Rendered Markdown that ends in one blank line, in place of those that Rich adds."""

    def __init__(self, text: str) -> None:
        self._markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
        self._markdown.parsed = _PARSER.parse(printable(text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = console.render_lines(self._markdown, options, pad=False, new_lines=True)
        filled = [at for at, line in enumerate(lines) if any(part.text.strip() for part in line)]
        for line in lines[filled[0] : filled[-1] + 1] if filled else ():
            yield from line
        yield Segment.line()
