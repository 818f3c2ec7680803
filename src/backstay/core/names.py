"""Validating names, numbers, messages and artifacts' paths."""

from collections.abc import Sequence

from backstay.core import limits
from backstay.core.rejections import InvalidInput
from backstay.core.text import one_line, printable

_NAMED_ACTORS = 5


def check_path(path: str) -> str:
    if problem := _path_problem(path):
        raise InvalidInput(f"The path {one_line(str(path), 80)!r} {problem}.")
    return path


def check_name(name: str, kind: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= limits.ID_CHARS and name.isprintable()):
        raise InvalidInput(
            f"The {kind} must be 1 to {limits.ID_CHARS} printable characters, "
            f"not {one_line(repr(name), 60)}."
        )
    return name


def check_number(number: int, kind: str) -> int:
    if type(number) is not int or not 0 <= number < 2**63:
        raise InvalidInput(f"The {kind} must be a whole number, not {one_line(repr(number), 60)}.")
    return number


def check_message(text: str, kind: str) -> str:
    if not (isinstance(text, str) and text.strip() and len(text) <= limits.MESSAGE_CHARS):
        raise InvalidInput(f"The {kind} must be 1 to {limits.MESSAGE_CHARS:,} characters of text.")
    utf8(text, kind)
    return text


def utf8(text: str, kind: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(
            f"The {kind} is not valid Unicode: character {error.start:,} is a lone surrogate."
        ) from None


def several(actors: Sequence[str]) -> str:
    return ", ".join(actors[:_NAMED_ACTORS]) + " and others" * (len(actors) > _NAMED_ACTORS)


def folders_of(path: str) -> list[str]:
    return [path[:at] for at, character in enumerate(path) if character == "/"]


def _path_problem(path: object) -> str | None:
    if not isinstance(path, str):
        return "must be a string"
    if printable(path) != path or "\n" in path or "\t" in path:
        return "holds a control character or invalid Unicode"
    parts = path.encode().split(b"/")
    if not {b"", b".", b".."}.isdisjoint(parts):
        return "must be like notes/plan.md: relative, with no empty, . or .. part"
    if len(path.encode()) > limits.PATH_BYTES or max(map(len, parts)) > limits.PATH_PART_BYTES:
        return f"is too long: at most {limits.PATH_BYTES:,} bytes, {limits.PATH_PART_BYTES} a part"
    return None
