"""Names for tools and their arguments, in the forms that providers accept."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from backstay.core.codec import digest

_NAME_CHARS = 64
_UNFIT = re.compile(r"[^A-Za-z0-9_-]")
_UNFIT_IN_ARGUMENT = re.compile(r"[^A-Za-z0-9_.-]")


def tool_name(prefix: str | None, name: str) -> str:
    """Return the prefixed name: at most 64 ASCII letters, digits, `_` and `-`."""
    full = _prefixed(prefix, name)
    return full if _fits(full, _UNFIT) else _hashed(full, _UNFIT)


def tool_names(
    prefix: str | None, names: Iterable[str], taken: Collection[str], *, letter_first: bool
) -> dict[str, str]:
    """Map a distinct, valid name that is not in `taken` to each of `names`.

    With `letter_first`, one that would begin with a digit or `-` begins with `_`.
    """
    order = list(names)
    chosen: dict[str, str] = {}
    used = set(taken)
    # Names that are valid as they are choose first, so that a rewritten one never displaces them.
    for name in sorted(order, key=lambda name: not _fits(_prefixed(prefix, name), _UNFIT)):
        new = tool_name(prefix, name)
        if letter_first and not re.match("[A-Za-z_]", new):
            new = tool_name(None, f"_{new}")
        while new in used:
            new = _hashed(new, _UNFIT)
        used.add(new)
        chosen[name] = new
    return {chosen[name]: name for name in order}


def argument_names(names: Collection[str]) -> dict[str, str]:
    """Map each of `names` that Anthropic would refuse, such as `ids[]`, to one that it accepts."""
    plain = {name: _UNFIT_IN_ARGUMENT.sub("_", name) for name in names}
    uses = Counter(plain.values())
    renamed = {}
    for name, new in plain.items():
        if not _fits(name, _UNFIT_IN_ARGUMENT):
            if uses[new] > 1 or not _fits(new, _UNFIT_IN_ARGUMENT):
                new = _hashed(name, _UNFIT_IN_ARGUMENT)
                while new in uses:
                    new = _hashed(new, _UNFIT_IN_ARGUMENT)
                uses[new] += 1
            renamed[name] = new
    return renamed


def _prefixed(prefix: str | None, name: str) -> str:
    return f"{_UNFIT.sub('_', prefix)}_{name}" if prefix else name


def _fits(name: str, unfit: re.Pattern[str]) -> bool:
    return 0 < len(name) <= _NAME_CHARS and not unfit.search(name)


def _hashed(name: str, unfit: re.Pattern[str]) -> str:
    return f"{unfit.sub('_', name)[: _NAME_CHARS - 7]}_{digest(name)[:6]}"
