"""Judging whether a setting's name says that it is a secret, and whether its value is one.

Under a name that ends in `password`, `secret`, `api_key` or the like, or in a variable's `_TOKEN`,
any value of four characters is one. Under `token`, `auth`, `credentials` or `salt` it must be
random, or have eight characters and a digit. Under another `key`, but not one like `public_key`, it
must be long and random.
"""

import re
from enum import IntEnum
from functools import lru_cache

from backstay.core.credentials import looks_random


class Needs(IntEnum):
    """What a value must be to count as a secret under a name."""

    LITERAL = 1
    """Any text counts, as under `password`."""
    UNUSUAL = 2
    """It must not be a word or a name, as under `token`, which is also a parser's term."""
    RANDOM = 3
    """It must be long and random, as under `STRIPE_KEY`, since most keys index mappings."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


STEMS = "p(?:ass|w|sk|epper)|s(?:ecret|alt)|c(?:red|ookie)|token|key|auth"
"""Every name that `needs` accepts has one of these in it. The grouping speeds the search."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD = re.compile(
    r"\w*(?:password|passwd|passphrase|passcode|secret|(?:api|secret|access|private)key)"
    r"|(?:ssh|require|store|key|db|admin|root|bind|user|smtp|mail|ftp|sql)(?:pass|pwd?)|masterauth|psk"
)
_SHORT_FOR_PASSWORD = _words("pass pwd pw")
_TOKEN = re.compile(r"\w*token|secrets|passwords|credentials?|creds|auth|authorization|salt|pepper")
_SECRET_KEYS = _words(
    "api secret private priv access app application encryption encrypt crypto cipher signing sign "
    "master license licence auth account subscription hmac jwt fernet aes shared preshared admin"
)
# The word before `key`, `token` or `pass` in names of other things.
_NOT_SECRET = _words(
    "public pub publishable site host primary foreign sort partition cache object idempotency "
    "row routing gpg page next prev previous continuation pagination cursor sync resume "
    "cancellation bos eos pad unk sep cls mask first second last single multi render proxy"
)
_VARIANTS = _words(
    "prod production dev development staging stage test live local old new v b base hex value "
    "data string str plain primary secondary"
)
# The last word in names of facts about a secret.
_ABOUT = _words(
    "id ids name names url uri endpoint path file filename dir arn ref type kind header field "
    "param label prompt message msg error text regex re pattern format prefix suffix chars length "
    "size ttl expiry expires at date time timeout version env var class method algorithm backend "
    "policy provider host server user username email sha digest checksum fingerprint scope"
)
_SAMPLE_WORDS = _words(
    "password passwd pass pwd pw passphrase secret token key api apikey access auth private "
    "changeme change me it changeit replace example sample dummy fake mock test testing dev local "
    "my your our the a some here goes db tiger foo bar baz todo tbd placeholder redacted hidden "
    "masked none null nil undefined true false yes no on off empty unset not set required "
    "optional default enabled disabled string str value user admin root guest postgres sk new old "
    "option options flag argument"
)
_PROSE = _words(
    "the a an to of for if is are be or and with in on by from that this not no must should will "
    "can use used when your you enter please optional required invalid incorrect missing"
)
# Variables, templates, samples, patterns, addresses and paths.
_REFERENCE = re.compile(
    r"""
      \$[A-Z_][A-Z0-9_]*$ | \$[A-Za-z_]+\d?$ | \$\(<?[a-z_]*(?:[ )]|$) | \$env: | %\w+%$ | @\w+@$
    | [<{\[][\w .:|/-]*[>}\]]?$ | (?:%[svrq]\W?)+$ | \$?\{\{ | \$\{ | \{% | <%=
    | .*(?: \$\{\w+[}:] | \{\{.*\}\} | \{[a-z_][a-z_0-9]+[.(\[}] | \#\{[\w.]+\} | %\(\w+\)s )
    | .*(?: \.\.\. | … | \*\*\* | [xX]{5} | EXAMPLE | \[REDACTED | -----BEGIN ) | (?i:your[-_ ])
    | .*\[[^\]]{0,30}(?:a-z|A-Z|0-9) | \d+(?:\.\d+)+(?:\.?[a-z]+\d+)?$ | 0x\w{1,8}$
    | [a-z][a-z0-9+]{1,15}:// | arn: | vault: | env: | file: | ENC[(\[] | :[\w:]+:`
    | \{\w*(?:![rs])?\}\W?["']
    | (?:~|\.\.?|\$\w+|/[A-Z]?[a-z]{2,})/[\w./@ -]*$ | /[a-z_.-]+$ | [A-Z]:\\
    | [\w./-]+\.(?:pem|key|json|txt|ya?ml|p12|crt|env)$
    """,
    re.VERBOSE,
)
_NAME = re.compile(r"(?:[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[-_.:/ ]|(?<=[a-zA-Z])\d{1,3}(?=[-_.A-Z]))++")
_VARIABLE = re.compile(r"[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+")
_OPAQUE = re.compile(r"(?:[a-z]{1,8}[-_])?(?:[0-9a-fA-F-]{20,}|[a-z0-9]{24,}|[A-Z0-9]{20,})")


def words_in(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


@lru_cache(maxsize=4096)
def needs(name: str) -> Needs | None:
    """What a value must be to count as a secret under `name`. None if no value does."""
    words = words_in(name)
    while len(words) > 1 and words[-1] in _VARIANTS:
        words.pop()
    if words[-2:] == ["secret", "id"]:  # Vault's is a password, and Amazon's is a name
        return Needs.RANDOM
    if not words or words[-1] in _ABOUT:
        return None
    if last := _ending(words, is_upper=name.isupper()):
        return last
    inner = (_ending(words[:end], is_upper=False) for end in range(1, len(words)))
    if (best := min(filter(None, inner), default=None)) is None or best is Needs.RANDOM:
        return None
    return Needs(best + 1)


def _ending(words: list[str], *, is_upper: bool) -> Needs | None:
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    if _PASSWORD.fullmatch(last):
        return Needs.UNUSUAL if before == "existing" else Needs.LITERAL
    if before in _NOT_SECRET:
        return None
    if last in _SHORT_FOR_PASSWORD:
        return Needs.LITERAL if before else Needs.UNUSUAL
    if _TOKEN.fullmatch(last):
        return Needs.UNUSUAL
    if last in ("key", "keys") and before in _SECRET_KEYS:
        return Needs.LITERAL if last == "key" else Needs.UNUSUAL
    return Needs.RANDOM if last in ("key", "cookie") and (before or is_upper) else None


def is_secret(name: str, value: str, needed: Needs, *, in_env: bool = False) -> bool:
    """Whether a literal is more than a sample, a label, or a pointer to the real value.

    Args:
        in_env: It is in `.env` or a shell, where a pointer to a variable would have a `$`.
    """
    if len(value) < 4 or value == name or "\0" in value or len(set(value)) < 3:
        return False
    if _is_scrambled(value):  # by chance, part of it may look like a template
        return True
    if _REFERENCE.match(value[:500]):
        return False
    if _OPAQUE.fullmatch(value) or any(map(_is_random, re.split(r"[\s.:]", value[:200]))):
        return True
    if needed is Needs.RANDOM or _is_prose(value):
        return False
    may_be_capitals = needed is Needs.LITERAL and (in_env or re.search(r"\d{4}", value))
    if _VARIABLE.fullmatch(value) and not may_be_capitals:
        return False
    if not _NAME.fullmatch(value.removesuffix("?")):
        has_digit = any(map(str.isdigit, value)) and " " not in value and len(value) >= 8
        return has_digit or (needed is Needs.LITERAL and any(map(str.isalnum, value)))
    words, own = words_in(value), words_in(name)
    is_label = words[-1:] == own[-1:] and len(words) <= len(own) + 1
    return needed is Needs.LITERAL and not (
        is_label or _SAMPLE_WORDS.union(own, _PROSE).issuperset(words)
    )


def reads_as_words(text: str) -> bool:
    """Whether the letters have the vowels and the word lengths of a language."""
    words = words_in(text)
    letters = "".join(words)
    vowels = sum(map(letters.count, "aeiouy"))
    return len(letters) < 10 or (vowels >= 0.25 * len(letters) and len(letters) >= 3.3 * len(words))


def _is_random(text: str) -> bool:
    return looks_random(text) or (len(text) >= 20 and text.isalnum() and not reads_as_words(text))


def _is_scrambled(value: str) -> bool:
    """Whether it is drawn from all of ASCII, as the salts of WordPress are."""
    distinct = set(value[:64])
    symbols = sum(not character.isalnum() for character in distinct)
    return len(distinct) >= 36 and symbols >= 9 and looks_random(value)


def _is_prose(value: str) -> bool:
    words = value.lower().split()
    return len(words) > 1 and (value[-1] in ".:?" or not _PROSE.isdisjoint(words))
