"""What Redact finds in a text, and what it leaves alone."""

import json
from base64 import b64encode, encodebytes, urlsafe_b64encode
from collections import Counter
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backstay.core.masking import Trickle, restore
from backstay.guards import Redact
from tests.support.helpers import public_data
from tests.support.leaks import PLACEHOLDER, SECRET, holds

REDACT = Redact([SECRET], pii=True, key="k")
NOISE = "Qm4x8Lz1Tb7Rk2Vw9Hd5Np3Jc6Fy0Sg"
KEY_BODY = "\n".join([NOISE * 2] * 3) + "\nAb=="

# Tokens are put together here so that no scanner takes this file for a leak.
FOUND = [
    *(("key={}\n", prefix + NOISE * 2) for prefix in ("sk-", "sk-ant-api03-", "sk-proj-", "AIza")),
    *(("'{}'", prefix + NOISE * 2) for prefix in ("ghp_", "github_pat_", "glpat-", "xoxb-", "hf_")),
    ("id {}.", "AKIA" + NOISE.upper()[:16]),
    ("aws_secret_access_key = {}", (NOISE * 2)[:40]),
    (r'"a\n{}\n"', "sk_live_" + NOISE),
    ("Authorization: Bearer {}", NOISE),
    ("jwt {} ", f"eyJ{NOISE}.eyJ{NOISE}.{NOISE}"),
    *(("postgresql://app:{}@db.internal/x", word) for word in ("p@ss-w0rd", "app7", "%24ecrets")),
    ("-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----", KEY_BODY),
    (r"-----BEGIN PRIVATE KEY-----\n{}\n-----END", KEY_BODY.replace("\n", r"\n")),
    ("Mail <{}>.", "o'neil+tag@mail.example.co.uk"),
    (r'"hi\n{}"', "jürgen@example.de"),
    ("请发到{}谢谢", "li@example.cn"),
    ("paid with {} 12/27", "4111 1111 1111 1111"),
    ("1,{},x", "5555555555554444"),
    ("amex {}.", "3782-822463-10005"),
    ("to {} from me", "DE89 3704 0044 0532 0130 00"),
    ("BE: {} then", "BE68 5390 0754 7034"),
    ("({})", "gb82west12345698765432"),
    ("it is {}.", "123-45-6789"),
    ("SSN: {}", "123456789"),
    ("from {}:8080", "203.0.113.7"),
    (r"\\{}\share", "10.0.0.5"),
    ("[{}]:443", "2001:db8::8a2e:370:7334"),
    ("at {}.", "+44 20 7946 0958"),
    ("at {} now", "(415) 555-0132"),
    ("Phone: {}", "030 901820"),
]
HARMLESS = [
    "pip install sk-learn-pipeline-example-2024 task-management-system-overview",
    "git@github.com:org/repo.git logo@2x.png react@18.2.0 @app.route",
    "2024-01-15 12:30:45, 15.01.2024, 1700000000000 and 3.141592653589793",
    "550e8400-e29b-41d4-a716-446655440000 da39a3ee5e6b4b0d3255bfef95601890afd80709",
    "version 1.2.3.4, 127.0.0.1, 1.3.6.1.4.1, x[1::2], std::vector, 00:1a:2b:3c:4d:5e",
    "order 4111 1111 1111 1112 for $1,234,567.89, ISBN 978-3-16-148410-0",
    "postgresql://user:${PASSWORD}@host http://localhost:8080/a@b Bearer authentication",
    "postgres://postgres:postgres@db amqp://guest:guest@mq mysql://app:app_pass@db/x",
    "redis://:changeme@cache postgresql://scott:tiger@host pg://u:$(PW)@db pg://u:#{pw}@db",
    "AKIA" + "IOSFODNN7EXAMPLE ghp_" + "x" * 36 + " sk-ant-api03-YOUR_KEY_GOES_HERE_0000",
]


@pytest.mark.parametrize(("frame", "value"), FOUND)
def test_the_value_is_masked_and_nothing_around_it(frame, value):
    assert PLACEHOLDER.sub("{}", REDACT.mask(frame.format(value))) == frame


@pytest.mark.parametrize("text", HARMLESS)
def test_harmless_text_is_left_as_it_is(text):
    assert REDACT.mask(text) == text


def test_personal_data_and_formats_are_masked_only_if_asked():
    text = f"bob@example.com ghp_{NOISE}"
    assert Redact().mask(text).startswith("bob@example.com [REDACTED:secret:")
    assert Redact(tokens=False).mask(text) == text


@settings(max_examples=40)
@given(st.text(st.characters(codec="utf-8"), min_size=8, max_size=40), st.binary(max_size=70))
def test_a_given_secret_is_found_in_every_encoding(text, before):
    secret = f"S{text}e"
    redact, data = Redact([secret], key="k"), secret.encode()
    escaped = json.dumps(secret)[1:-1]
    for form in (
        *(secret, quote(secret), quote(secret, safe=""), quote_plus(secret)),
        *(escaped, json.dumps(secret, ensure_ascii=False)[1:-1], b64encode(data).decode()),
    ):
        assert PLACEHOLDER.fullmatch(redact.mask(form)), form
    for encode in (b64encode, urlsafe_b64encode, encodebytes):
        whole = encode(before + data + b"tail").decode()
        assert len(PLACEHOLDER.sub("", redact.mask(whole))) <= len(whole) - len(data) * 4 // 3


def test_a_short_secret_is_masked_only_as_a_word():
    assert PLACEHOLDER.sub("#", Redact(["pin", ""]).mask("a pin, spinning")) == "a #, spinning"


def test_secrets_that_overlap_leave_nothing_of_either():
    masked = Redact(["abcdefgh1234", "1234stuvwxyz"]).mask("<abcdefgh1234stuvwxyz>")
    assert PLACEHOLDER.sub("#", masked) == "<#>"


def test_a_secret_must_be_text_and_is_never_shown():
    with pytest.raises(TypeError, match="not NoneType"):
        Redact([None])
    assert not holds(repr(REDACT))
    assert not holds(Redact(SECRET + "\n").mask(f"<{SECRET}>"))


def test_secrets_can_be_added_later():
    later = []
    redact, text = Redact(lambda: later), f"{SECRET} {NOISE}"
    assert redact.mask(text) == text
    later.append(SECRET)
    redact.add(NOISE)
    assert PLACEHOLDER.sub("#", redact.mask(text)) == "# #"


def test_a_value_that_could_be_guessed_has_a_keyed_placeholder():
    one, same, other = (Redact([SECRET], pii=True, key=key) for key in "aab")
    assert one.mask("123-45-6789") == same.mask("123-45-6789") != other.mask("123-45-6789")
    assert one.mask(SECRET) == other.mask(SECRET)


def test_the_default_key_is_a_private_file(monkeypatch, tmp_path):
    monkeypatch.delenv("BACKSTAY_REDACT_KEY")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    Redact([SECRET]).mask(SECRET)
    assert not list(tmp_path.iterdir())
    masked = Redact(pii=True).mask("bob@example.com")
    [file] = (tmp_path / "backstay").iterdir()
    assert file.stat().st_mode & 0o777 == 0o600
    assert masked == Redact(pii=True, key=file.read_text()).mask("bob@example.com")


PIECES = [*(frame.format(value) for frame, value in FOUND), *HARMLESS, SECRET, quote(SECRET)]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(PIECES), max_size=12), st.integers(1, 40))
def test_masking_is_reversible_idempotent_and_the_same_in_pieces(pieces, size):
    text, masker = "\n\n".join(pieces), REDACT.masker
    masked = masker.mask(text)
    assert restore(masked, masker.values(text)) == text
    assert masker.mask(masked) == masked
    trickle = Trickle(masker)
    shown = [trickle.feed(text[at : at + size]) for at in range(0, len(text), size)]
    assert "".join(shown) + trickle.finish() == masked


def test_public_texts_meet_the_targets():
    kinds = {"EMAIL_ADDRESS", "CREDIT_CARD", "IBAN_CODE", "US_SSN", "IP_ADDRESS"}
    outcomes = Counter(
        row["text"][start:end] in REDACT.mask(row["text"])
        for row in public_data("pii-texts")
        for kind, start, end in row["spans"]
        if kind in kinds
    )
    assert outcomes[False] >= 0.95 * outcomes.total()
    prompts = public_data("benign-prompts")
    assert sum(REDACT.mask(prompt) != prompt for prompt in prompts) <= 0.002 * len(prompts)
