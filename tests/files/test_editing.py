"""`write` and `edit`."""

import asyncio
import codecs
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backstay import DeepAgentDeps, LocalBackend, StateBackend, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import play, results

SAVED_AS = {
    "utf-8": (b"", "utf-8"),
    "utf-8 with BOM": (codecs.BOM_UTF8, "utf-8"),
    "windows-1252": (b"", "cp1252"),
    "utf-16-le": (codecs.BOM_UTF16_LE, "utf-16-le"),
    "utf-16-be": (codecs.BOM_UTF16_BE, "utf-16-be"),
    "utf-32": (codecs.BOM_UTF32_LE, "utf-32-le"),
}
READ = Call("read", file_path="f")


def edit(old, new, **more):
    return Call("edit", file_path="f", old_string=old, new_string=new, **more)


def save(text, form, ending="\n"):
    mark, encoding = SAVED_AS[form]
    return mark + text.replace("\n", ending).encode(encoding)


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
async def test_an_edit_changes_only_what_it_names(tmp_path, form, ending):
    file = tmp_path / "f"
    file.write_bytes(save("café – 5 €\nold\nlines\nno final newline", form, ending))
    file.chmod(0o751)
    said = await play(LocalBackend(tmp_path), READ, edit("€\nold\nlines", "€\nnew\n“one”\nmore"))
    assert said[0] == "café – 5 €\nold\nlines\nno final newline".replace("\n", ending)
    assert file.read_bytes() == save("café – 5 €\nnew\n“one”\nmore\nno final newline", form, ending)
    assert (file.stat().st_mode & 0o777, os.listdir(tmp_path)) == (0o751, ["f"])


@pytest.mark.parametrize("form", SAVED_AS)
async def test_rewriting_a_file_keeps_its_encoding_and_line_endings(form):
    backend = StateBackend({"f": save("né\nb\n", form, "\r\n")})
    await play(backend, READ, Call("write", file_path="f", content="où\nd\n"))
    assert backend.files["f"] == save("où\nd\n", form, "\r\n")


@given(
    around=st.lists(
        st.lists(st.sampled_from(["a", "é ", "€ ", "\t", "\n", "\r\n"])), min_size=3, max_size=3
    ),
    form=st.sampled_from(list(SAVED_AS)),
)
@pytest.mark.slow
def test_any_passage_that_read_returned_can_be_replaced(around, form):
    before, inside, after = map("".join, around)
    mark, encoding = SAVED_AS[form]
    backend = StateBackend({"f": mark + f"{before}<{inside}>{after}".encode(encoding)})

    def copy_from_read(messages):
        passage = re.search("<.*>", results(messages)[-1], re.DOTALL)[0]
        return edit(passage, f"({passage[1:-1]})")

    asyncio.run(play(backend, READ, copy_from_read))
    assert backend.files["f"] == mark + f"{before}({inside}){after}".encode(encoding)


@pytest.mark.parametrize(
    "other", ["привет".encode("cp1251"), "日本語です".encode("shift_jis"), "Ã©".encode()]
)
async def test_bytes_in_any_other_encoding_survive(other):
    backend = StateBackend({"f": other + b"\nx = 1\n"})
    await play(backend, edit("x = 1", "x = 2"))
    assert backend.files["f"] == other + b"\nx = 2\n"


async def test_a_character_that_the_encoding_lacks_changes_nothing():
    backend = StateBackend({"f": b"caf\xe9"})
    [said] = await play(backend, edit("café", "咖啡"))
    assert "cp1252" in said
    assert backend.files["f"] == b"caf\xe9"


async def test_six_edits_in_one_response_all_land(tmp_path):
    (tmp_path / "f").write_text("".join(f"line {n}\n" for n in range(6)))
    await play(LocalBackend(tmp_path), [edit(f"line {n}", f"LINE {n}") for n in range(6)])
    assert (tmp_path / "f").read_text() == "".join(f"LINE {n}\n" for n in range(6))


async def test_edits_of_concurrent_runs_all_land(tmp_path):
    (tmp_path / "f").write_text("abcdef")
    await asyncio.gather(*(play(LocalBackend(tmp_path), edit(c, c.upper())) for c in "abcdef"))
    assert (tmp_path / "f").read_text() == "ABCDEF"


@pytest.mark.parametrize(
    ("old", "expected"),
    [
        ("x = 1", "matches 2 places (lines 1, 3)"),
        ("  return total", "the closest is line 2: '\\treturn total'"),
        ("\treturn totl", "the closest is line 2"),
        ("nothing like it", "No line is like 'nothing like it'"),
        ("", "old_string is empty"),
        ("aa", "matches 2 places"),
    ],
)
async def test_a_missing_or_ambiguous_passage_gets_help(old, expected):
    text = b"x = 1\n\treturn total\nx = 1\naaa"
    backend = StateBackend({"f": text})
    [said] = await play(backend, edit(old, "y"))
    assert expected in said
    assert backend.files["f"] == text


async def test_replace_all():
    backend = StateBackend({"f": "a\r\nb\na\r\nb"})
    said = await play(backend, edit("a\nb", "c\nd", replace_all=True))
    assert (said, backend.files["f"]) == (["Replaced 2 occurrences in f"], b"c\r\nd\nc\r\nd")


def after_a_person_writes(file, text, call):
    def turn(_):
        file.write_text(text)
        return call

    return turn


async def test_a_persons_change_is_not_overwritten(tmp_path):
    file = tmp_path / "f"
    file.write_text("one\n")
    overwrite = Call("write", file_path="f", content="mine\n")
    said = await play(
        LocalBackend(tmp_path),
        overwrite,
        READ,
        after_a_person_writes(file, "one\ntwo\n", overwrite),
        edit("o", "0", replace_all=True),
        edit("one", "1"),
        overwrite,
    )
    assert "exists already" in said[0]
    assert all("has changed since you read it" in text for text in said[2:])
    assert file.read_text() == "1\ntwo\n"


async def test_what_was_read_is_remembered_in_the_next_turn(tmp_path):
    (tmp_path / "f").write_text("one")
    script = [READ, "read it", Call("write", file_path="f", content="two"), "wrote it"]
    agent, deps = create_deep_agent(ScriptedModel(script)), DeepAgentDeps(LocalBackend(tmp_path))
    first = await agent.run("read", deps=deps)
    await agent.run("write", deps=deps, message_history=first.all_messages())
    assert (tmp_path / "f").read_text() == "two"


async def test_a_write_that_fails_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "f").write_text("old")
    monkeypatch.setattr(os, "fsync", no_space)
    assert await play(LocalBackend(tmp_path), edit("old", "new")) == ["f: No space left on device"]
    assert ((tmp_path / "f").read_text(), os.listdir(tmp_path)) == ("old", ["f"])


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("call", [edit("old", "new"), Call("write", file_path="g", content="new")])
async def test_what_a_person_saves_while_we_flush_is_kept(tmp_path, monkeypatch, call, durable):
    (tmp_path / "f").write_text("old")
    file = tmp_path / call.args["file_path"]
    monkeypatch.setattr(os, "fsync", lambda _: file.write_text("old, and theirs"))
    [said] = await play(LocalBackend(tmp_path), call, durable=durable)
    assert "Someone changed it just now" in said
    assert (file.read_text(), list(tmp_path.glob("*.tmp"))) == ("old, and theirs", [])


def test_runs_that_share_no_event_loop_lose_none_of_each_others_edits(tmp_path):
    def add(name):
        edits = [edit("end", f"{name}{n} end") for n in range(12)]
        return asyncio.run(play(LocalBackend(tmp_path), *edits))

    (tmp_path / "f").write_text("end")
    with ThreadPoolExecutor() as threads:
        made = sum("Replaced" in said for run in threads.map(add, "abc") for said in run)
    assert len((tmp_path / "f").read_text().split()) == made + 1 > 1


async def test_an_edit_goes_through_a_link_inside_the_root(tmp_path):
    (tmp_path / "target").write_text("old")
    (tmp_path / "f").symlink_to("target")
    await play(LocalBackend(tmp_path), edit("old", "new"))
    assert ((tmp_path / "f").is_symlink(), (tmp_path / "target").read_text()) == (True, "new")


async def test_a_read_that_the_model_has_not_seen_allows_no_overwriting(tmp_path):
    file = tmp_path / "f"
    file.write_text("one\ntwo\n")
    overwrite = Call("write", file_path="f", content="mine\n")
    await play(
        LocalBackend(tmp_path),
        READ,
        after_a_person_writes(file, "ONE\ntwo\n", [READ, edit("two", "2"), overwrite]),
        after_a_person_writes(file, "1\n2\n", Call("read", file_path="f", offset=2)),
        overwrite,
    )
    assert file.read_text() == "1\n2\n"


async def test_lines_of_mixed_endings_keep_theirs():
    backend = StateBackend({"f": "a\r\nb\nc\r\n"})
    await play(backend, edit("a\nb\nc", "new\na\nb\nc"))
    assert backend.files["f"] == b"new\r\na\r\nb\nc\r\n"
