"""Changing a file whose secrets the model knows only as placeholders."""

from collections import Counter

from pydantic_ai.exceptions import ToolFailed

from backstay.core.edits import EditRefused, apply_edit
from backstay.core.masking import NOTHING, PLACEHOLDER, Masker, restore

_REVEAL = "The user can allow this with `--reveal` and the name of this tool."


def rewritten(masker: Masker, old: str, content: str) -> str:
    """`content` with the file's own secrets put back. Any other placeholder is refused."""
    if masker is NOTHING or not PLACEHOLDER.search(content):
        return content
    return _restored(masker, content, old)


def edited(masker: Masker, text: str, old: str, new: str, *, replace_all: bool) -> tuple[str, int]:
    """Make an edit to the text as the model sees it, so that none can match inside a secret."""
    shown = masker.mask(text)
    if shown == text:
        return apply_edit(text, old, rewritten(masker, text, new), replace_all=replace_all)
    old = old if old in shown else masker.mask(old)
    result, count = apply_edit(shown, old, new, replace_all=replace_all)
    before, taken, put, after = (len(PLACEHOLDER.findall(t)) for t in (shown, old, new, result))
    if after != before + count * (put - taken):
        raise EditRefused("old_string matches part of a [REDACTED:…] placeholder. Leave it whole.")
    return _restored(masker, result, text), count


def passages(
    masker: Masker, text: str, old: str, new: str, *, replace_all: bool
) -> tuple[str, str]:
    """`old` and `new` with their real values, for an edit that something else is to make."""
    values = masker.values(text)
    if not values:
        return old, rewritten(masker, text, new)
    wanted, _ = edited(masker, text, old, new, replace_all=replace_all)
    old, new = restore(old, values), restore(new, values)
    if apply_edit(text, old, new, replace_all=True)[0] != wanted:
        raise EditRefused("old_string is too short. Add neighbouring text.")
    return old, new


def _restored(masker: Masker, shown: str, old: str) -> str:
    values, wanted = masker.values(old), Counter(PLACEHOLDER.findall(shown))
    if foreign := wanted.keys() - values.keys():
        raise ToolFailed(
            f"{min(foreign)} stands for a value that this file does not hold, so nothing was "
            "written. A hidden value stays where it is: leave it out, or refer to it by name. "
            f"{_REVEAL}"
        )
    text = restore(shown, values)
    # Some values are known by what stands around them, such as the password in a URL.
    if exposed := wanted - Counter(PLACEHOLDER.findall(masker.mask(text))):
        raise ToolFailed(
            f"{min(exposed)} would no longer be known as a secret, and the next read would show "
            "it, so nothing was written. Keep the text that is next to it. "
            f"{_REVEAL}"
        )
    return text
