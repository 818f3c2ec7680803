"""Files that are not quite UTF-8: new text is saved rightly, or refused."""

import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backstay import ArtifactBackend, StateBackend
from backstay.core.text import TextFile
from backstay.testing import Call
from tests.support.helpers import play

READ = Call("read", file_path="f")
ACCENTS = Call("edit", file_path="f", old_string="x = 1", new_string="x = 'déjà'")


@pytest.mark.parametrize(
    "start",
    [
        "café ".encode() + b"\xa9 ",
        "日本語 ".encode() + b"\x81\n",
        "naïve — yes ".encode() + b"\x93quoted\x94\r\n",
        codecs.BOM_UTF8 + b"\xe9\xe8\xff\n",
        b"# -*- coding: utf-8 -*-\n# it\x92s\n",
        b'<?xml version="1.0" encoding="UTF-8"?>\x93quoted\x94',
        "Größe 😀".encode()[:-2] + b"\n",
    ],
)
async def test_utf8_with_stray_bytes_stays_utf8_and_keeps_them(start, local):
    ws = local.workspace("w", actor="alice")
    await ws.write("f", start + b"x = 1")
    for backend in (StateBackend({"f": start + b"x = 1"}), ArtifactBackend(ws)):
        shown, _, found = await play(backend, READ, ACCENTS, Call("grep", pattern="déjà"))
        assert "stray byte" in shown
        assert start.decode("utf_8_sig", "ignore")[:4] in shown
        assert "x = 'déjà'" in found
        assert await backend.read_bytes("f") == start + "x = 'déjà'".encode()


@pytest.mark.parametrize(
    "start",
    [
        "„Gruß“ ",
        "«\xa0café\xa0» ",
        "CAFÉ… à ",
        "© 2020 £",
        "Müller ",
        "ação ",
        "# coding: cp1252\n© ",
    ],
)
async def test_windows_1252_is_not_taken_for_something_else(start):
    backend = StateBackend({"f": f"{start}x = 1".encode("cp1252")})
    shown, _ = await play(backend, READ, ACCENTS)
    assert shown == f"{start}x = 1"
    assert backend.files["f"] == f"{start}x = 'déjà'".encode("cp1252")


@pytest.mark.parametrize(
    "start",
    [
        "# データベースの接続\n".encode("cp932"),
        "# 数据库连接设置\n".encode("gbk"),
        "# 데이터베이스 연결\n".encode("cp949"),
        "# Подключение к базе\n".encode("cp1251"),
        "né ".encode() + "où, ça, là\n".encode("cp1252"),
    ],
)
async def test_an_unknown_encoding_is_named_and_takes_only_ascii(start):
    backend = StateBackend({"f": start + b"x = 1"})
    rewrite = Call("write", file_path="f", content="déjà")
    plain = Call("edit", file_path="f", old_string="x = 1", new_string="x = 2")
    shown, *refusals, _ = await play(backend, READ, ACCENTS, rewrite, plain)
    assert "encoding is unknown" in shown
    assert all("unknown encoding" in text for text in refusals)
    assert backend.files["f"] == start + b"x = 2"


@pytest.mark.parametrize(
    "start",
    [
        b"it\x92s ",
        b"caf\xc3\n",
        b"wait\xe2\x80\n",
        b"\xf0\x9f\x98 \xe2\x80 ",
        b"open(encoding='utf-8') \xa9",
    ],
)
async def test_ascii_with_a_stray_byte_takes_only_ascii(start):
    backend = StateBackend({"f": start + b"x = 1"})
    plain = Call("edit", file_path="f", old_string="x = 1", new_string="x = 2")
    _, refusal, _ = await play(backend, READ, ACCENTS, plain)
    assert "stray byte" in refusal
    assert backend.files["f"] == start + b"x = 2"


PIECES = [b"a", b"\r\n", b"\xa9", b"\xc3", b"\x81", *map(str.encode, "é語\ufeff\U0010fea9")]


@given(st.lists(st.sampled_from(PIECES)).map(b"".join))
def test_any_bytes_come_back_as_they_were(data):
    file = TextFile.decode(data)
    assert file.edited(f"{file.text}!") == data + b"!"
