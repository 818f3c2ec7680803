"""A program's output as a terminal would leave it: the last frame, and no control codes."""

import re

_CONTROL = re.compile(
    r"""
      \x1b\[ (?P<count>[0-?]*) [ -/]* (?P<verb>[@-~])  # colours and cursor movements
    | \x1b[\]P^_] [^\x07\x1b\n]* (?:\x07|\x1b\\)?      # titles and links
    | \x1b [ -/]* [0-~]?
    | \r*\n | \r | \x08+ | \x07
    """,
    re.VERBOSE,
)
_DRAWS = re.compile(r"[\x07\x08\x1b]|\r(?!\n)")


def last_frame(text: str) -> str:
    """The text without colours, and with only the last version of each line that was redrawn."""
    if not _DRAWS.search(text):
        return text
    lines: list[list[str]] = [[]]
    row, at, redraws = 0, 0, False
    for code in (*_CONTROL.finditer(text), None):
        if printed := text[at : code.start() if code else None]:
            if redraws:
                lines[row].clear()
            lines[row].append(printed)
            redraws = False
        if code is None:
            break
        at, verb, count = code.end(), code["verb"], code["count"] or ""
        steps = int(count) if count.isdigit() and len(count) < 6 else 1
        if code[0].endswith("\n"):
            row, redraws = row + 1, True
            lines += [[]] * (row == len(lines))
        elif code[0] == "\r" or (verb == "G" and steps <= 1):
            redraws = True
        elif code[0][0] == "\b":
            _erase(lines[row], len(code[0]))
        elif verb in ("A", "F"):
            row, redraws = max(0, row - steps), True
        elif verb in ("B", "E"):
            row, redraws = min(len(lines) - 1, row + steps), True
        elif verb == "K" and count == "2":
            lines[row].clear()
        elif verb == "J" and not count.strip("0"):
            del lines[row + 1 :]
    return "\n".join(map("".join, lines))


def _erase(pieces: list[str], count: int) -> None:
    while pieces and count > 0:
        last = pieces.pop()
        pieces += [last[:-count]] * (len(last) > count)
        count -= len(last)
