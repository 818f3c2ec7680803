"""Private keys, as commands, logs and programs show them."""

import json
import random
import re
import textwrap
from base64 import b64encode
from urllib.parse import quote

import pytest
from cryptography.hazmat.primitives import serialization as form
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from backstay import LocalBackend
from backstay.core.masking import Trickle, restore
from backstay.guards import Redact
from backstay.testing import Call
from tests.support.helpers import play

MASKER = Redact(key="k").masker


def pem(label, size, width=64, headers=""):
    """Seeded bytes in the layout of a key, so that every run tests the same."""
    body = textwrap.fill(b64encode(random.Random(size).randbytes(size)).decode(), width)
    return f"-----BEGIN {label}-----\n{headers}{body}\n-----END {label}-----\n"


LOCKED = "Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-256-CBC,0123456789ABCDEF0123456789ABCDEF\n\n"
KEYS = {
    "pkcs8": pem("PRIVATE KEY", 1217),
    "short last line": pem("EC PRIVATE KEY", 148),
    "one line": pem("PRIVATE KEY", 48),
    "locked": pem("RSA PRIVATE KEY", 1200, headers=LOCKED),
    "openssh": pem("OPENSSH PRIVATE KEY", 1300, 70),
    "pgp": pem("PGP PRIVATE KEY BLOCK", 700, headers="Comment: Ada\n\n"),
}


def each_line(template):
    return lambda key: "".join(
        template.format(line=line, n=n) for n, line in enumerate(key.splitlines(), 1)
    )


SHOWN = {
    "added": each_line("+{line}\n"),
    "removed, in colour": each_line("\x1b[31m-{line}\x1b[m\n"),
    "cat -A": each_line("{n:6}\t{line}^M$\n"),
    "grep": each_line("deploy/environments/production/certificates/Server.pem:{n}:{line}\n"),
    "blame": each_line("^4f2a9c1 (Ada Lovelace 2030-01-01 10:00:00 +0000 {n:2}) {line}\n"),
    "comment": each_line(" * {line}\r\n"),
    "yaml": each_line("      {line}\n\n"),
    "log": each_line("2030-01-01T10:00:{n:02}Z INFO [" + "worker.setup " * 15 + "] {line}\n"),
    "json log": each_line('{{"level":"info","msg":"{line}","n":{n}}}\n'),
    "concatenated": each_line('    "{line}\\n" +\n'),
    "echo": each_line("echo '{line}' >> key\n"),
    "spaces": each_line("{line} "),
    "xml": each_line("{line}&#13;&#10;"),
    "list": lambda key: repr(key.splitlines()),
    "json in json": lambda key: json.dumps(json.dumps({"private_key": key}).replace("/", "\\/")),
    "url": quote,
}
CUTS = {"whole": slice(None), "head": slice(7), "tail": slice(-3, None), "middle": slice(5, 9)}


def leaked(key, shown):
    """The stretches of the key's base64 that are still to be seen."""
    lines = [line for line in key.splitlines() if not re.search("-----|: ", line)]
    pieces = (piece for line in lines for piece in re.findall("[A-Za-z0-9]{8}|^.{4,7}$", line))
    return [piece for piece in pieces if piece in shown]


@pytest.mark.parametrize("how", SHOWN)
def test_no_line_is_left_whatever_stands_around_it(how):
    for name, key in KEYS.items():
        for cut, lines in CUTS.items():
            part = "".join(key.splitlines(keepends=True)[lines])
            text = f"before\n{SHOWN[how](part)}\nand after"
            masked = MASKER.mask(text)
            assert leaked(key, masked) == [], (name, cut)
            assert masked.startswith("before\n")
            assert masked.endswith("and after")
            assert restore(masked, MASKER.values(text)) == text
            assert MASKER.mask(masked) == masked


@pytest.mark.parametrize("how", ["added", "log", "concatenated", "json in json"])
@pytest.mark.parametrize("size", [7, 300])
def test_a_stream_gives_what_the_whole_text_does(how, size):
    text, trickle = "word " * 50 + SHOWN[how](KEYS["locked"]) + " word" * 50, Trickle(MASKER)
    shown = [trickle.feed(text[at : at + size]) for at in range(0, len(text), size)]
    assert "".join(shown) + trickle.finish() == MASKER.mask(text)


def test_a_key_cut_inside_a_line_or_without_its_markers():
    key = KEYS["pkcs8"]
    lines = key.splitlines()
    for text in (key[:300], key[-300:], lines[4], f"k.pem:5:{lines[4]}\n"):
        assert leaked(key, MASKER.mask(text)) == [], text
    encoded = b64encode(key.encode()).decode()
    assert re.fullmatch(r"blob: \[\S+\]", MASKER.mask(f"blob: {encoded}"))


@pytest.mark.parametrize("layout", ["PKCS8", "TraditionalOpenSSL", "OpenSSH"])
def test_a_real_key_is_known_by_its_first_characters(layout):
    curves = [ec.generate_private_key(curve) for curve in (ec.SECP256R1(), ec.SECP384R1())]
    edwards = [ed25519.Ed25519PrivateKey.generate()] * (layout != "TraditionalOpenSSL")
    for key in (rsa.generate_private_key(65537, 2048), *curves, *edwards):
        how = form.Encoding.PEM, getattr(form.PrivateFormat, layout), form.NoEncryption()
        body = "".join(key.private_bytes(*how).decode().splitlines()[1:-1])
        assert re.fullmatch(r"blob: \[\S+\]", MASKER.mask(f"blob: {body}")), key


def test_public_keys_digests_and_code_about_keys_are_left_alone():
    public = pem("CERTIFICATE", 900)
    line = public.splitlines()[2]
    for text in (
        *(SHOWN[how](public) for how in ("added", "grep", "json in json")),
        f"{'0123456789abcdef' * 4}\n" * 3,
        f'integrity="sha384-{line}"\n' * 2,
        'if text.startswith("-----BEGIN PRIVATE KEY-----"):\n    PrivateKeyInfoFactory(text)',
    ):
        assert MASKER.mask(text) == text


async def test_a_program_is_edited_around_its_key(tmp_path):
    text = f"KEY = (\n{SHOWN['concatenated'](KEYS['pkcs8'])})\nPORT = 1\n"
    (tmp_path / "a.py").write_text(text)
    answers = await play(
        LocalBackend(tmp_path),
        Call("read", file_path="a.py", offset=10, limit=5),
        Call("grep", pattern="PORT"),
        Call("read", file_path="a.py"),
        lambda sent: Call("write", file_path="a.py", content=sent[-1].parts[0].content + "A = 2\n"),
        capabilities=[Redact()],
    )
    assert leaked(KEYS["pkcs8"], "".join(answers)) == []
    assert answers[1] == f"a.py:{len(text.splitlines())}: PORT = 1"
    assert (tmp_path / "a.py").read_text() == text + "A = 2\n"
