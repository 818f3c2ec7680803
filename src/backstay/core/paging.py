"""Cutting a text into pages that join up exactly."""

from backstay.core import limits


class PastTheEnd(ValueError):
    pass


def page(text: str, offset: int, limit: int, column: int) -> str:
    """The text from a line and column on. If more follows, one last line says how to get it."""
    total = text.count("\n") + (not text.endswith("\n"))
    if offset > total:
        raise PastTheEnd(f"offset {offset} is past the last line, {total}.")
    line_start = _after_lines(text, 0, offset - 1)
    start = line_start + column - 1
    if column > 1 and start >= _after_lines(text, line_start, 1):
        raise PastTheEnd(f"column {column} is past the end of line {offset}.")

    wanted = text[start : start + limits.PAGE_BYTES]
    wanted = wanted[: _after_lines(wanted, 0, limit)]
    body = head(wanted, limits.PAGE_BYTES)
    if start + len(body) == len(text):
        return body
    if "\n" not in body:
        position = f"offset={offset}, column={column + len(body)}"
        return f"{body}\n[Line {offset} of {total} goes on. Continue with {position}.]"
    body = body[: body.rindex("\n") + 1]
    last = offset + body.count("\n") - 1
    return f"{body}\n[Lines {offset}-{last} of {total}. Continue with offset={last + 1}.]"


def head(text: str, size: int) -> str:
    """As much of the start of `text` as fits in `size` bytes."""
    return text[:size].encode()[:size].decode(errors="ignore")


def _after_lines(text: str, at: int, lines: int) -> int:
    for _ in range(lines):
        at = text.find("\n", at) + 1
        if not at:
            return len(text)
    return at
