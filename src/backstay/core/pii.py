"""Finding personal data in a text, by its format, its checksum and the words next to it."""

import ipaddress
import re
from collections.abc import Iterator
from string import ascii_lowercase

import phonenumbers
from stdnum import iban, luhn

from backstay.core.credentials import Found

_CONTEXT_CHARS = 48

# In JSON that is held as text, `\n` ends a word as a line break does.
_START = r"(?:(?<![A-Za-z0-9_])|(?<=\\[nrt]))"
_END = r"(?![A-Za-z0-9_])"
_GAP = "[ \u00a0-]"
_LETTER = r"[^\W_\u0e00-\uffff]"  # not of scripts that put no spaces between words

_DOMAIN = re.compile(
    rf"(?:@|%40)(?:(?:{_LETTER}|-){{1,63}}+\.){{1,8}}(?P<top>[^\W\d_\u0e00-\uffff]{{2,24}})"
)
_MAILBOX_BACKWARDS = re.compile(rf"(?:(?![nrt]\\)(?:{_LETTER}|[_.+-]|'(?={_LETTER})))+")
_URL_USER = re.compile(r"://[^\s/?\"',;|]*\Z")
_FILE_TYPES = {"png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css", "json", "service"}

_CARD = re.compile(
    rf"(?=\d){_START}(?<!\d\.)(?<![0-9a-f]{{4}}-)(?=(\d{{12,19}}|\d{{4}}(?P<gap>{_GAP}|\.)"
    rf"(?:\d{{6}}(?P=gap)\d{{4,5}}|\d{{4}}(?P=gap)\d{{4}}(?:(?P=gap)\d{{1,4}}){{0,2}}))"
    rf"{_END}(?!\.\d))"
)
_ISSUED = re.compile(
    r"4\d{12}(?:\d{3}){0,2}"  # Visa
    r"|(?:5[0-8]|2[2-7])\d{14}"  # Mastercard, Mir
    r"|3[47]\d{13}"  # American Express
    r"|3[0689]\d{12}(?:\d\d)?"  # Diners Club
    r"|(?:35|6\d)\d{14,17}|(?:1800|2131)\d{11}"  # JCB, Discover, UnionPay
    r"|(?:5018|5020|5038|5893|6304|6759|676[1-3])\d{8,15}"  # Maestro
)
_CARD_WORD = re.compile(r"card|\bcc\b|credit|debit|visa|amex|maestro", re.IGNORECASE)

_IBAN = re.compile(
    rf"{_START}(?=([A-Za-z]{{2}}\d\d(?:{_GAP}?[A-Za-z0-9]{{4}}){{2,7}}"
    rf"(?:{_GAP}?[A-Za-z0-9]{{1,3}})?){_END})"
)
_LETTER_VALUES = {ord(letter): str(int(letter, 36)) for letter in ascii_lowercase}
_SSN = re.compile(
    rf"(?=\d){_START}(?<!\w-)(?!000|666)\d{{3}}([ .-]?)(?!00)\d\d\1(?!0000)\d{{4}}{_END}(?![.-]\d)"
)
_SSN_WORD = re.compile(r"ssn|social.security", re.IGNORECASE)

_IPV4 = re.compile(rf"(?=\d){_START}(?<!\d\.)\d{{1,3}}(?:\.\d{{1,3}}){{3}}{_END}(?!\.\d)")
_IPV6 = re.compile(
    rf"{_START}[0-9A-Fa-f]{{1,4}}(?::[0-9A-Fa-f]{{0,4}}){{2,7}}(?<![^:]:){_END}(?!:[0-9A-Fa-f:])"
)
_VERSION_WORD = re.compile(r"(?:version|release|section|[=~<>]=)\W{0,4}\Z", re.IGNORECASE)

_PHONE = re.compile(
    rf"(?=[+(\d]){_START}(?<![\d+][.,/-])\+?(?:\(\d{{1,4}}\) ?)?\d{{1,15}}+"
    r"(?:(?:[ \u00a0.-]| ?\(\d{1,4}\) ?)\d{1,10}+){0,6}(?P<extension> ?(?:x|ext\.? ?)\d{1,6})?"
    + _END
)
_NORTH_AMERICAN = re.compile(r"(?:(?:00)?1[ .-])?(?:\(\d{3}\) ?\d{3}[ .-]|\d{3}([.-])\d{3}\1)\d{4}")
_NOT_A_PHONE = re.compile(
    r"\d{4}([.-])\d\d?\1\d\d?(?: .*)?|\d\d?([.-])\d\d?\2\d{4}(?: .*)?|\d+\.\d+"
)
_PHONE_LABEL = r"(?:tele|cell)?phone|tel|mobile|cell|fax|desk|office"
_PHONE_BEFORE = re.compile(
    rf"(?<![a-z])(?:{_PHONE_LABEL}|whatsapp|sms|dial|(?:call|text|reach|ring) (?:me|us|him|her)"
    r"|call (?:on|at))(?![a-z])\D{0,24}\Z|\bcall \Z",
    re.IGNORECASE,
)
_PHONE_AFTER = re.compile(rf"[ (-]{{1,2}}(?:{_PHONE_LABEL})\b", re.IGNORECASE)


def find_personal(text: str) -> Iterator[Found]:
    for find in (_emails, _ibans, _cards, _social_security_numbers, _addresses, _phones):
        yield from find(text)


def _before(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - _CONTEXT_CHARS) : match.start()]


def _emails(text: str) -> Iterator[Found]:
    for match in _DOMAIN.finditer(text):
        at = match.start()
        if _URL_USER.search(text, max(0, at - 256), at):
            continue
        backwards = _MAILBOX_BACKWARDS.match(text[max(0, at - 64) : at][::-1])
        mailbox = backwards[0][::-1].lstrip(".+-") if backwards else ""
        if mailbox not in ("", "git") and match["top"].lower() not in _FILE_TYPES:
            yield Found(at - len(mailbox), match.end(), "email")


def _shortenings(candidate: str) -> Iterator[tuple[int, str]]:
    """Yield a number's length and digits, then without each last group, which may be a word."""
    groups = re.split(rf"{_GAP}|\.", candidate)
    while groups:
        compact = "".join(groups)
        yield len(compact) + len(groups) - 1, compact
        groups.pop()


def _ibans(text: str) -> Iterator[Found]:
    for match in _IBAN.finditer(text):
        for length, number in _shortenings(match[1]):
            if _has_iban_checksum(number) and iban.is_valid(number, check_country=False):
                yield Found(match.start(), match.start() + length, "iban")
                break


def _has_iban_checksum(number: str) -> bool:
    """A check that rules out most candidates, several times as fast as full validation."""
    digits = (number[4:] + number[:4]).lower().translate(_LETTER_VALUES)
    return len(number) >= 15 and digits.isascii() and int(digits) % 97 == 1


def _cards(text: str) -> Iterator[Found]:
    for match in _CARD.finditer(text):
        for length, number in _shortenings(match[1]):
            is_likely = _ISSUED.fullmatch(number) or _CARD_WORD.search(_before(match))
            if 12 <= len(number) <= 19 and is_likely and luhn.is_valid(number):
                yield Found(match.start(), match.start() + length, "card")
                break


def _social_security_numbers(text: str) -> Iterator[Found]:
    for match in _SSN.finditer(text):
        if match[1] == "-" or _SSN_WORD.search(_before(match)):
            yield Found(*match.span(), "ssn")


def _addresses(text: str) -> Iterator[Found]:
    for match in _IPV4.finditer(text):
        is_nobodys = match[0].startswith(("0.", "127.", "255."))
        if not is_nobodys and _is_address(match[0]) and not _VERSION_WORD.search(_before(match)):
            yield Found(*match.span(), "ip")
    for match in _IPV6.finditer(text):
        # Short ones are more often a slice or a scope: x[1::2], a::b
        is_likely = match[0].count(":") > 3 or re.match(r"(?i)2...:|f[cde]..:", match[0])
        if is_likely and _is_address(match[0]):
            yield Found(*match.span(), "ip")


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _phones(text: str) -> Iterator[Found]:
    for match in _PHONE.finditer(text):
        number = match[0].removesuffix(match["extension"] or "")
        if not 7 <= sum(map(str.isdigit, number)) <= 15 or _NOT_A_PHONE.fullmatch(number):
            continue
        if (
            _NORTH_AMERICAN.fullmatch(number)
            or (number[0] == "+" and phonenumbers.is_possible_number_string(number, "ZZ"))
            or _PHONE_BEFORE.search(_before(match))
            or _PHONE_AFTER.match(text, match.end())
        ):
            yield Found(*match.span(), "phone")
