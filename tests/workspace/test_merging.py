"""Merges and diffs, beside git's."""

import codecs
import random
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backstay.core.diffs import unified
from backstay.core.documents import merge_values
from backstay.core.merging import Clash, merge
from tests.support.helpers import missing

pytestmark = pytest.mark.slow  # nothing here uses pydantic-ai

endings = st.sampled_from(["\n", "\r\n"])
splices = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2), st.integers(0, 2)), max_size=3)


@pytest.fixture(scope="module")
def git(tmp_path_factory):
    if not shutil.which("git"):
        missing("git is not installed")
    folder = tmp_path_factory.mktemp("git")

    def run(*arguments, **files):
        for name, data in files.items():
            (folder / name).write_bytes(data)
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
        return None if done.returncode else done.stdout or (folder / "f").read_bytes()

    return run


def by_git(git, base, ours, theirs):
    return git("merge-file", "f", "base", "theirs", base=base, f=ours, theirs=theirs)


def attempt(*sides):
    try:
        return merge(*sides)
    except Clash:
        return None


def text(lines, ending="\n"):
    return "".join(line + ending for line in lines).encode()


def spliced(lines, changes, mark):
    lines = list(lines)
    for number, (at, removed, added) in enumerate(changes):
        lines[at : at + removed] = [f"{mark}{number}.{n}" for n in range(added)]
    return lines


@settings(max_examples=200)
@given(st.integers(0, 30), splices, splices, endings)
def test_on_distinct_lines_it_merges_whatever_git_does(git, size, ours, theirs, ending):
    base = [f"line {n}" for n in range(size)]
    sides = [text(s, ending) for s in (base, spliced(base, ours, "o"), spliced(base, theirs, "t"))]
    assert by_git(git, *sides) in (None, attempt(*sides))


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(["", "}", "x"]), min_size=8, max_size=30), splices, splices, endings
)
def test_on_repeated_lines_it_keeps_the_lines_that_git_keeps(git, base, ours, theirs, ending):
    sides = [text(s, ending) for s in (base, spliced(base, ours, "o"), spliced(base, theirs, "t"))]
    merged, expected = attempt(*sides), by_git(git, *sides)
    if merged is not None:
        added = {line for side in sides[1:] for line in side.splitlines() if b"." in line}
        assert sorted(line for line in merged.splitlines() if b"." in line) == sorted(added)
        assert expected is None or sorted(merged.splitlines()) == sorted(expected.splitlines())


def test_on_repeated_lines_it_all_but_always_orders_them_as_git_does(git):
    chance, same = random.Random(0), []
    for _ in range(500):
        base = chance.choices("abc", k=16)
        sides = [list(base), list(base)]
        for side in sides * 2:
            at = chance.randint(0, len(side))
            side[at : at + chance.randint(0, 2)] = chance.choices("abcXY", k=chance.randint(0, 2))
        sides = [text(side, "\r\n") for side in (base, *sides)]
        if (merged := attempt(*sides)) and (expected := by_git(git, *sides)):
            same.append(merged == expected)
    assert len(same) > 150
    assert sum(same) >= 0.99 * len(same)


@given(st.lists(st.sampled_from("-ot"), max_size=30), st.booleans(), endings)
def test_edits_of_different_lines_merge_even_among_equal_neighbours(owners, equal, ending):
    def edited_by(who):
        plain = ["same" if equal else f"line {n}" for n in range(len(owners))]
        return text([f"{o}{n}" if o in who else plain[n] for n, o in enumerate(owners)], ending)

    assert merge(edited_by(""), edited_by("o"), edited_by("t")) == edited_by("ot")


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "merged"),
    [
        ("abc", "ac", "abC", "aC"),
        ("abc", "aNbc", "aBc", "aNBc"),
        ("abcd", "acd", "abd", "ad"),
        ("abcd", "aBcd", "aBcD", "aBcD"),
        ("abc", "aXc", "aYc", None),
        ("abc", "ac", "aBc", None),
        ("ab", "aXb", "aYb", None),
        ("abc", "ac", "abNc", None),
        ("xxx", "xx", "xAx", None),
        ("axxxb", "Axxb", "axxB", None),
    ],
)
def test_close_changes(base, ours, theirs, merged):
    expected = merged and text(merged)
    assert attempt(text(base), text(ours), text(theirs)) == expected
    assert attempt(text(base), text(theirs), text(ours)) == expected


def test_lines_are_never_run_together():
    assert attempt(b"a\nb\n", b"a\nb", b"a\nb\nc\n") is None
    assert merge(b"a\nb", b"A\nb", b"a\nB") == b"A\nB"


@pytest.mark.parametrize("encoding", ["utf_8_sig", "utf_16", "utf_32", "cp1252", "shift_jis"])
def test_any_encoding_survives(encoding):
    word = "日本" if encoding == "shift_jis" else "café"
    base, ours, theirs, merged = (
        f"{a}\r\n{word}\n{b}\r\n".encode(encoding) for a, b in ("ab", "Ab", "aB", "AB")
    )
    assert merge(base, ours, theirs) == merged


@pytest.mark.parametrize("encoding", ["utf_8", "utf_8_sig", "utf_16"])
@pytest.mark.parametrize(("old", "new"), [("\n", "\r\n"), ("\r\n", "\n"), ("\n", "\n")])
def test_saving_in_another_form_is_a_change_of_its_own(encoding, old, new):
    base, ours = (text.replace(" ", old).encode() for text in ("a é c ", "a é c d "))
    theirs, both = (text.replace(" ", new).encode(encoding) for text in ("A é c ", "A é c d "))
    assert merge(base, ours, theirs) == merge(base, theirs, ours) == both
    assert attempt(base, ours.replace(b"a", b"b"), theirs) is None


def test_marks_binary_data_and_mixed_encodings():
    assert merge(b"a\n", codecs.BOM_UTF8 + b"a\n", b"0\na\n") == codecs.BOM_UTF8 + b"0\na\n"
    assert attempt(b"\0\na\nb\n", b"\0\nA\nb\n", b"\0\na\nB\n") is None
    assert attempt(b"a\nb\n", "é\nb\n".encode(), "a\né\n".encode("cp1252")) is None


def test_a_long_text():
    base = [f"line {n}" for n in range(200_000)]
    ours, theirs = ["first", *base[:-1], "last"], [*base[:99], *base[100:]]
    expected = ["first", *theirs[:-1], "last"]
    assert merge(text(base), text(ours), text(theirs)) == text(expected)


@given(*[st.lists(st.sampled_from(["a\n", "b\n", "b\r\n", "c\n" * 7, "d"])).map("".join)] * 2)
def test_git_applies_our_diffs(git, old, new):
    if patch := unified(old.encode(), new.encode(), "f"):
        assert git("apply", "patch", patch=patch.encode(), f=old.encode()) == new.encode()


def tasks(names, done="", ids=False):
    return [{"name": n, "done": n in done, **({"id": n} if ids else {})} for n in names]


@pytest.mark.parametrize("ids", [False, True])
def test_lists_follow_items_not_positions(ids):
    base, ours = tasks("abc", ids=ids), tasks("abc", "b", ids)
    for theirs in ("Nabc", "bc", "abcN", "ab"):
        assert merge_values(base, ours, tasks(theirs, ids=ids)) == tasks(theirs, "b", ids)
    assert merge_values(base, tasks("abcX", ids=ids), tasks("abcY", ids=ids)) == tasks(
        "abcYX", "", ids
    )
    for theirs in ("ac", "aNc"):
        with pytest.raises(Clash):
            merge_values(base, ours, tasks(theirs, ids=ids))


@settings(max_examples=300)
@given(
    *[st.lists(st.sampled_from("abcdef"), unique=True)] * 3,
    st.sampled_from("abcdef"),
    st.booleans(),
)
def test_no_item_is_wrongly_marked_doubled_or_lost(base, ours, theirs, done, ids):
    try:
        merged = merge_values(tasks(base, "", ids), tasks(ours, done, ids), tasks(theirs, "", ids))
    except Clash:
        return
    assert [item["name"] for item in merged if item["done"]] == [done] * (done in ours)
    for name in base:
        assert [item["name"] for item in merged].count(name) == (name in ours and name in theirs)
    assert {*ours, *theirs} - {*base} <= {item["name"] for item in merged}


def test_fields():
    base = {"n": 1, "gone": 0, "text": "a\nb\n", "deep": {"x": 0, "y": 0}}
    ours = {"n": True, "text": "A\nb\n", "deep": {"x": 1, "y": 0}}
    theirs = {**base, "text": "a\nB\n", "deep": {"x": 0, "y": 2}}
    merged = merge_values(base, ours, theirs)
    assert merged == {"n": True, "text": "A\nB\n", "deep": {"x": 1, "y": 2}}
    assert merged["n"] is True
    with pytest.raises(Clash, match=r"deep\.x"):
        merge_values(base, ours, {**base, "deep": {"x": 3, "y": 0}})
