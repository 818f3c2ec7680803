"""A path that the model types finds the file, or the error names it. No twin is made."""

import os
import unicodedata

import pytest

from backstay import ArtifactBackend, LocalBackend, StateBackend
from backstay.testing import Call
from tests.support.helpers import play


def nfd(text):
    return unicodedata.normalize("NFD", text)


LOOK_THE_SAME = [
    ("Screenshot 9.41.00\u202fAM.txt", "Screenshot 9.41.00 AM.txt"),
    ("Screenshot 9.41.00\u202fAM.txt", r"Screenshot 9.41.00\u202fAM.txt"),
    (nfd("Café/한글 が.md"), "Café/한글 が.md"),
    ("naïve.md", nfd("naïve.md")),
    ("Bob’s “plan” – v2.md", 'Bob\'s "plan" - v2.md'),
    ("Bob’s\xa0plan.md", "Bob’s plan.md"),
    ("\u200enotes\u200b ❤\ufe0f.md", "notes ❤.md"),
]
NEAR = [
    ("README.md", "readme.md"),
    ("Src/Button.tsx", "src/button.tsx"),
    ("notes /todo.md ", "notes/todo.md"),
    ("todo.md", " todo.md\n"),
    ("a  b.md", "a b.md"),
    ("a-b.md", "a\u2011b.md"),
    ("é.env", "é.e\u200bnv"),
    ("報告（１）.txt", "報告(1).txt"),
    ("src/app/main.py", r"src\app\main.py"),
    ("app/(shop)/[id]/my page.tsx", r"app/\(shop\)/\[id\]/my\ page.tsx"),
    ("app/[id]/my page.tsx", "app/%5Bid%5D/my%20page.tsx"),
    ("my%20page.md", "my page.md"),
    ("docs/café.md", r'"docs/caf\303\251.md"'),
    ("my page.md", "'my page.md'"),
    ("données/été.md", "donnees/ete.md"),
    ("donnees/ete.md", "données/été.md"),
]


@pytest.fixture(params=["folder", "memory", "artifacts"])
def tree(request, tmp_path, local):
    async def make(*names):
        backend = {
            "folder": LocalBackend(tmp_path),
            "memory": StateBackend(),
            "artifacts": ArtifactBackend(local.workspace("w", actor="alice")),
        }[request.param]
        for name in names:
            await backend.write_bytes(name, b"old")
        return backend

    return make


def every_use(path):
    return (
        Call("read", file_path=path),
        Call("grep", pattern="old", path=path),
        Call("edit", file_path=path, old_string="old", new_string="edited"),
        Call("write", file_path=path, content="new"),
        Call("glob", pattern="**/*"),
    )


@pytest.mark.parametrize(("name", "typed"), LOOK_THE_SAME)
async def test_a_name_that_looks_the_same_is_the_file(tree, name, typed):
    backend = await tree(name)
    read, found, _, _, listed = await play(backend, *every_use(typed))
    assert (read, found, listed) == ("old", f"{name}:1: old", name)
    assert await backend.read_bytes(name) == b"new"


@pytest.mark.parametrize(("name", "typed"), NEAR)
async def test_any_other_near_match_is_named(name, typed):
    backend = StateBackend({name: "old"})
    *refusals, listed = await play(backend, *every_use(typed))
    assert all(f'Did you mean "{name}"' in text for text in refusals)
    assert (listed, backend.files) == (name, {name: b"old"})


async def test_a_new_file_goes_into_the_folder_that_exists(tree):
    backend = await tree(nfd("été/a"), "src/a", "build/a", "côte")
    paths = "été/new/b", "SRC/b", r"src\b", "~/b", "BUILD", "côté", "src/b"
    *said, listed, found = await play(
        backend,
        [Call("write", file_path=path, content="") for path in paths],
        Call("ls", path="été"),
        Call("glob", pattern="**/*"),
    )
    assert ['Did you mean "src/b"' in text for text in said[1:3]] == [True, True]
    assert listed == "a\nnew/"
    assert set(found.split("\n")) == {
        *(nfd("été/a"), nfd("été/new/b"), "src/a", "src/b", "build/a", "BUILD", "côte", "côté")
    }


async def test_of_two_names_that_look_the_same_none_is_guessed():
    backend = StateBackend({"a\xa0b": "first", "a\u202fb": "second"})
    reads = [Call("read", file_path=path) for path in ("a b", r"a\u00a0b", "a\u202fb")]
    refusal, *read = await play(backend, reads)
    assert r"a\u00a0b" in refusal
    assert read == ["first", "second"]


async def test_a_slip_of_the_keys_gets_a_suggestion():
    backend = StateBackend({"src/résumé_parser.py": "", "src/other.py": ""})
    paths = "src/resume_parser.py", "src/resume-parser.py:12", "src/absent.py"
    said = await play(backend, [Call("read", file_path=path) for path in paths])
    assert ["résumé_parser.py" in text for text in said] == [True, True, False]


async def test_a_name_in_another_folder_is_suggested(tree):
    backend = await tree("src/ui/Button.tsx", "src/ui/index.ts", "src/db/index.ts")
    meant = {
        "ui/Button.tsx": "src/ui/Button.tsx",
        "src/Button.tsx": "src/ui/Button.tsx",
        "lib/widgets/Button.tsx": "src/ui/Button.tsx",
        "app/src/db/index.ts": "src/db/index.ts",
        "db": "src/db",
        "src/cart/index.ts": "",
    }
    said = await play(backend, [Call("read", file_path=path) for path in meant])
    assert [text.partition("Did you mean ")[2].strip('"?') for text in said] == [*meant.values()]


async def test_a_name_that_is_not_utf8_can_be_read(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9")).write_text("text")
    reads = [Call("read", file_path=path) for path in (r"caf\udce9", "café")]
    assert await play(LocalBackend(tmp_path), reads) == ["text", "text"]


async def test_a_near_match_does_not_lead_out_of_the_folder(tmp_path):
    (root := tmp_path / "root").mkdir()
    (tmp_path / "private.txt").write_text("private")
    (root / nfd("é")).symlink_to(tmp_path)
    reads = [Call("read", file_path=path) for path in ("é/private.txt", "é/privat.txt")]
    assert all("outside" in text for text in await play(LocalBackend(root), reads))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("app/(shop)/[id]/page.tsx", "app/(shop)/[id]/*.tsx"),
        ("app/(shop)/[id]/page.tsx", r"app/*/\[id\]/*.tsx"),
        ("app/[id]/page.tsx", "app/[[]id[]]/*"),
        ("app/[[...slug]]/page.tsx", "**/[[...slug]]/*"),
        ("app/[user-id].tsx", "app/[user-id].{ts,tsx}"),
        ("{{cookiecutter.name}}/a.py", "{{cookiecutter.name}}/*.py"),
        ("src/deep/a.py", r"src\**\*.py"),
        (nfd("été/thé 1\u202fPM.txt"), "été/th? 1 PM.*"),
    ],
)
async def test_a_pattern_finds_the_names_that_it_spells_out(name, pattern):
    backend = StateBackend({name: "hit", "app/x/other": "hit"})
    calls = Call("glob", pattern=pattern), Call("grep", pattern="hit", glob=pattern)
    assert await play(backend, *calls) == [name, f"{name}:1: hit"]


async def test_a_pattern_that_finds_nothing_names_what_is_near():
    backend = StateBackend({"pics/My Cat.JPG": "hit"})
    calls = [Call("glob", pattern=p) for p in ("**/*.jpg", "pics/My%20Cat.*")]
    said = await play(backend, *calls, Call("grep", pattern="hit", glob="*.jpg"))
    assert all('nearly match: "pics/My Cat.JPG"' in text for text in said)
