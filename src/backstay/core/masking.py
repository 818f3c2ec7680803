"""Masking: replacing secrets with placeholders, and restoring them."""

import hmac
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from backstay.core import limits, private_keys
from backstay.core.credentials import TOKENS_HINT, Found, Secret, find_tokens, prefilter

PLACEHOLDER = re.compile(r"\[REDACTED:[a-z]+:[0-9a-f]{10}\]")

_UNGUESSABLE_CHARS = 20
_CREDENTIALS = ("secret", "token", "key")
_CONTEXT_CHARS = 128
_FILLER = "\ufdd0"  # a noncharacter, which Unicode sets aside for uses like this
_LAST_BREAK = re.compile(r".*[\s\u2e80-\uffff]", re.DOTALL)

Finder = Callable[[str], Iterator[Found]]
Prefilter = Callable[[bytes], bool]


@cache
def _formats() -> dict[str, tuple[Prefilter, Finder]]:
    """The finders of well-known formats, by hint. Their patterns are slow to compile."""
    from backstay.core import secret_columns, secret_settings

    finders: dict[str, Finder] = {
        TOKENS_HINT: find_tokens,
        private_keys.HINT: private_keys.find_private_keys,
        secret_columns.HINT: secret_columns.find_columns,
        secret_settings.HINT: secret_settings.find_settings,
    }
    return {hint: (prefilter(hint), find) for hint, find in finders.items()}


class Span(NamedTuple):
    start: int
    end: int
    placeholder: str


class Masker:
    """The base class of maskers. It finds nothing; subclasses override `spans`."""

    @property
    def reach(self) -> int:
        """The greatest length of any encoded form of a known secret."""
        return 0

    def private_key(self) -> bytes:
        return b""

    def secrets(self) -> Collection[str]:
        """The secret values that it has been given so far."""
        return ()

    def spans(self, text: str) -> list[Span]:
        """The values to mask in `text`, in order and not overlapping."""
        return []

    def mask(self, text: str) -> str:
        return _replaced(text, self.spans(text))

    def mask_json(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {self.mask(key): self.mask_json(value) for key, value in data.items()}
        if isinstance(data, list):
            return list(map(self.mask_json, data))
        spans = self.spans(str(data)) if isinstance(data, str | int) else []
        return _replaced(str(data), spans) if spans else data

    def mask_in_lines(self, text: str) -> str:
        """Mask, with a filler line for each further line of a value, so line numbers stay true."""
        spans = [
            Span(start, end, name + f"\n{_FILLER}" * text.count("\n", start, end))
            for start, end, name in self.spans(text)
        ]
        return _replaced(text, spans)

    def values(self, text: str) -> dict[str, str]:
        """Map each placeholder in `mask(text)` to its value. One already in `text` is its own."""
        literal = {found: found for found in PLACEHOLDER.findall(text)}
        return literal | {name: text[start:end] for start, end, name in self.spans(text)}


NOTHING = Masker()


class Rules(Masker):
    """Masks given secrets, known formats of credentials and, with `pii`, personal data.

    A placeholder holds a hash of its value, so it is the same wherever and whenever it is made.
    The hash of a value that could be found by trying is keyed with `private_key()`.
    """

    def __init__(
        self,
        secrets: Callable[[], Iterable[str]],
        *,
        tokens: bool,
        pii: bool,
        private_key: Callable[[], bytes],
        on_found: Callable[[str, str], None] | None = None,
    ) -> None:
        self._secrets = secrets
        self._private_key = private_key
        self._on_found = on_found
        self._known: dict[str, Secret] = {}
        self._tokens = tokens
        self._prefilters: dict[int, tuple[Prefilter, Prefilter]] = {}
        self._personal: list[Finder] = []
        self._clean: set[int] = set()  # a history is masked again at every step
        if pii:
            from backstay.core.pii import find_personal

            self._personal.append(find_personal)

    @property
    def reach(self) -> int:
        return max((secret.reach for secret in self._current().values()), default=0)

    def private_key(self) -> bytes:
        return self._private_key()

    def secrets(self) -> Collection[str]:
        return self._current().keys()

    def given(self) -> dict[str, str]:
        """The secrets, by placeholder."""
        return {self._placeholder("secret", value): value for value in self._current()}

    def _current(self) -> dict[str, Secret]:
        """Every secret ever given. The dict is replaced, not changed: threads may be reading it."""
        known = self._known
        values = map(str.strip, self._secrets())  # one from a file ends with a line break
        if new := {value: Secret(value) for value in values if value and value not in known}:
            known = self._known = known | new
        return known

    def spans(self, text: str) -> list[Span]:
        secrets, clean = self._current(), self._clean
        if hash((text, len(secrets))) in clean:
            return []
        finders = [*self._credential_finders(text, secrets), *self._personal]
        blanked = PLACEHOLDER.sub(lambda match: "\0" * len(match[0]), text) if finders else ""
        found = _merged(one for find in finders for one in find(blanked))
        if not found:
            if len(clean) > limits.REMEMBERED_VALUES:
                clean.clear()
            clean.add(hash((text, len(secrets))))
        spans = [Span(a, b, self._placeholder(kind, text[a:b])) for a, b, kind in found]
        if self._on_found:
            for start, end, name in spans:
                self._on_found(name, text[start:end])
        return spans

    def _credential_finders(self, text: str, secrets: Mapping[str, Secret]) -> list[Finder]:
        """The finders that may match `text`. One quick pass rules them all out for most texts."""
        formats = _formats() if self._tokens else {}
        if not (prefilters := self._prefilters.get(len(secrets))):
            given = [secret.hint for secret in secrets.values()]
            prefilters = prefilter(*given, *formats), prefilter(*given)
            self._prefilters = {len(secrets): prefilters}
        may_hold_any, may_hold_given = prefilters
        if not may_hold_any(data := text.encode(errors="surrogatepass")):
            return []
        finders: list[Finder] = [it.find for it in secrets.values()] if may_hold_given(data) else []
        return finders + [find for may, find in formats.values() if may(data)]

    def _placeholder(self, kind: str, value: str) -> str:
        is_unguessable = kind in _CREDENTIALS and len(value) >= _UNGUESSABLE_CHARS
        key = b"" if is_unguessable else self._private_key()
        tag = hmac.digest(key, value.encode(errors="surrogatepass"), "sha256").hex()[:10]
        # A credential has one name, whether it was given or known by its format.
        return f"[REDACTED:{'secret' if kind in _CREDENTIALS else kind}:{tag}]"


class _CombinedMasker(Masker):
    """Masks what any of `maskers` would. Of values that overlap, the first and longest counts."""

    def __init__(self, maskers: Sequence[Masker]) -> None:
        self._maskers = maskers

    @property
    def reach(self) -> int:
        return max(masker.reach for masker in self._maskers)

    def private_key(self) -> bytes:
        return self._maskers[0].private_key()

    def secrets(self) -> Collection[str]:
        return {secret for masker in self._maskers for secret in masker.secrets()}

    def spans(self, text: str) -> list[Span]:
        found = (Found(*span) for masker in self._maskers for span in masker.spans(text))
        return [Span(*one) for one in _merged(found)]


class Trickle:
    """Masks a streamed text. It holds back the end, where a secret may have begun."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._behind = ""
        self._pieces: list[str] = []
        self._size = self._due = 0

    def feed(self, piece: str) -> str:
        self._pieces.append(piece)
        self._size += len(piece)
        held = max(self._masker.reach, _CONTEXT_CHARS)
        if self._size <= max(held, self._due):
            return ""
        return self._release(held)

    def finish(self) -> str:
        return self._release(0)

    def _release(self, held: int) -> str:
        text, done = self._behind + "".join(self._pieces), len(self._behind)
        spans = [span for span in self._masker.spans(text) if span.end > done]
        cut = len(text)
        if held:
            safe = min(len(text) - held, private_keys.unfinished_key(text))
            last_break = _LAST_BREAK.match(text, done, safe)
            cut = last_break.end() if last_break else done
            cut = max(done, min([cut, *(span.start for span in spans if span.end > cut)]))
        inside = [Span(max(0, a - done), b - done, name) for a, b, name in spans if b <= cut]
        self._behind, self._pieces = text[:cut][-_CONTEXT_CHARS:], [text[cut:]]
        self._size = len(text) - cut
        self._due = self._size + self._size // 8  # so that a long wait costs linear time
        return _replaced(text[done:cut], inside)


def combined(*maskers: Masker) -> Masker:
    distinct = [masker for masker in dict.fromkeys(maskers) if masker is not NOTHING]
    return _CombinedMasker(distinct) if len(distinct) > 1 else distinct[0] if distinct else NOTHING


def restore(text: str, values: Mapping[str, str]) -> str:
    """The text with the values of its placeholders. Those that are not in `values` stay."""
    return PLACEHOLDER.sub(lambda match: values.get(match[0], match[0]), text)


def without_filler(text: str) -> str:
    """Remove the filler lines of `mask_in_lines` from an excerpt of its result."""
    return re.sub(f"^(?:{_FILLER}\n)+|\n?{_FILLER}", "", text) if _FILLER in text else text


def _merged(found: Iterable[Found]) -> list[Found]:
    joined: list[Found] = []
    for one in sorted(found, key=lambda one: (one.start, -one.end)):
        if not joined or one.start >= joined[-1].end:
            joined.append(one)
        elif one.end > joined[-1].end:
            joined[-1] = joined[-1]._replace(end=one.end)
    return joined


def _replaced(text: str, spans: Sequence[Span]) -> str:
    pieces, done = [], 0
    for start, end, placeholder in spans:
        pieces += [text[done:start], placeholder]
        done = end
    return "".join([*pieces, text[done:]]) if spans else text
