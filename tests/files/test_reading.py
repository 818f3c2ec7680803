"""`ls`, `read`, `glob` and `grep`, and the root that no file tool leaves."""

import asyncio
import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_ai import BinaryContent, FunctionToolset
from pydantic_ai.workspaces import (
    LocalWorkspaceBackend,
    ReadOnlyWorkspace,
    Workspace,
    WrapperWorkspace,
)

from backstay import Durable, LocalBackend, StateBackend, Store
from backstay.testing import Call
from tests.support.helpers import play
from tests.support.paging import read_whole

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


@pytest.fixture(params=["memory", "ours", "upstream"])
def tree(request, tmp_path):
    """Makes a backend of each kind with the given files."""

    def make(files):
        if request.param == "memory":
            return StateBackend(files)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        return (LocalBackend if request.param == "ours" else LocalWorkspaceBackend)(tmp_path)

    return make


@pytest.mark.parametrize("kind", [LocalBackend, LocalWorkspaceBackend])
async def test_no_tool_leaves_the_root(tmp_path, kind):
    root, outside = tmp_path / "root", tmp_path / "root-2"
    root.mkdir()
    outside.mkdir()
    (outside / "key").write_text("SECRET")
    (root / "out").symlink_to(outside)
    (root / "key").symlink_to(outside / "key")
    (root / "dangling").symlink_to(outside / "new")
    (root / "loop").symlink_to(".")
    calls = [
        call
        for path in (
            "../root-2/key",
            str(outside / "key"),
            "out/key",
            "key",
            "dangling",
            "out/../x",
        )
        for call in (
            Call("read", file_path=path),
            Call("write", file_path=path, content="x"),
            Call("edit", file_path=path, old_string="SECRET", new_string="x"),
            Call("grep", pattern="S", path=path),
            Call("ls", path=path),
        )
    ]
    calls += [Call("glob", pattern="../**"), Call("glob", pattern="out/*")]
    *refusals, found, listed = await play(
        kind(root), calls, Call("grep", pattern="SECRET"), Call("glob", pattern="**/*")
    )
    assert all("outside the working folder" in refusal for refusal in refusals)
    assert (found, listed) == ("No matches.", "dangling\nkey")
    assert ((outside / "key").read_text(), os.listdir(outside)) == ("SECRET", ["key"])


async def test_bad_paths_are_explained(tree):
    paths = ["../up", "absent", "dir", "dir/a/b", "nul\0", "lone\ud800", "x" * 5000]
    said = await play(tree({"dir/a": "a"}), [Call("read", file_path=path) for path in paths])
    assert "outside the working folder" in said[0]
    assert said[1] == "absent: No such file or directory"
    assert "irectory" in said[2]
    assert all("not a valid path" in text for text in said[4:6])


async def test_a_store_inside_the_folder_is_out_of_reach(tmp_path):
    said = await play(
        LocalBackend(tmp_path),
        [Call("read", file_path="runs.db"), Call("write", file_path="runs.db-wal", content="")],
        durable=Durable(Store(tmp_path / "runs.db")),
    )
    assert all("the run's own store" in text for text in said)


async def test_a_named_pipe_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    calls = [Call("read", file_path="pipe"), Call("grep", pattern="x")]
    assert await play(LocalBackend(tmp_path), calls) == ["pipe: Not a regular file", "No matches."]


async def test_a_wrappers_policy_holds(tmp_path):
    class NoSecrets(WrapperWorkspace):
        async def read_bytes(self, path):
            if path.endswith(".env"):
                raise PermissionError(path)
            return await super().read_bytes(path)

    (tmp_path / ".env").write_text("key")
    (tmp_path / "open").write_text("key")
    backend = ReadOnlyWorkspace(NoSecrets(Workspace(LocalBackend(tmp_path))))
    found, wrote = await play(
        backend, Call("grep", pattern="key"), Call("write", file_path="a", content="a")
    )
    assert found == "open:1: key"
    assert "Unknown tool" in wrote


async def test_ls(tree):
    backend = tree({"b.txt": "", "a/c.txt": ""})
    assert await play(backend, Call("ls"), Call("ls", path="a")) == ["a/\nb.txt", "c.txt"]


async def test_read_pages_by_lines(tree):
    backend = tree({"f": "1\n2\n3\n4\n", "empty": ""})
    said = await play(
        backend,
        Call("read", file_path="f", offset=2, limit=2),
        Call("read", file_path="f", offset=4),
        Call("read", file_path="f", offset=5),
        Call("read", file_path="empty"),
    )
    assert said == [
        "2\n3\n\n[Lines 2-3 of 4. Continue with offset=4.]",
        "4\n",
        "f: offset 5 is past the last line, 4.",
        "[The file is empty.]",
    ]


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["x", "語", "😀", "\n", "ab\r\n"]), st.sampled_from([1, 3000, 45000])
        ),
        min_size=1,
        max_size=3,
    )
)
def test_pages_join_up_exactly(runs):
    text = "".join(piece * (min(count, 3000) if "\n" in piece else count) for piece, count in runs)
    assert asyncio.run(read_whole(StateBackend({"f": text}), "f")) == text


@pytest.mark.parametrize("durable", [False, True])
async def test_images_are_images_and_other_binaries_are_named(tree, durable):
    backend = tree({"photo.jpg": PNG, "data.zip": b"PK\3\4\0\0", "fake.png": "just text"})
    calls = [Call("read", file_path=name) for name in ("photo.jpg", "data.zip", "fake.png")]
    image, binary, text = await play(backend, calls, durable=durable)
    assert isinstance(image, BinaryContent)
    assert (image.data, image.media_type, text) == (PNG, "image/png", "just text")
    assert binary == "data.zip is a binary file (application/zip, 6 bytes), which cannot be shown."


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.py", "a.py"),
        ("**/*.py", "a.py src/b.py src/deep/c.py"),
        ("./src/*.{py,md}", "src/b.py src/d.md"),
        ("src/**", "src/b.py src/d.md src/deep/c.py"),
        ("src/[!b].??", "src/d.md"),
        ("build/*", "build/e.py"),
    ],
)
async def test_glob(tree, pattern, expected):
    files = dict.fromkeys(["a.py", "src/b.py", "src/deep/c.py", "src/d.md", "build/e.py"], "")
    [said] = await play(tree({**files, ".gitignore": "build/"}), Call("glob", pattern=pattern))
    assert said.split() == expected.split()


async def test_grep_respects_gitignore(tree):
    hits = ["a.log", "keep.log", "build/b", "src/c.log", "src/d.tmp", "src/e", "f.tmp", ".git/g"]
    ignores = {
        ".gitignore": "\ufeff*.log\r\n!keep.log\r\n!\r\n/build/\r\n",
        "src/.gitignore": "*.tmp",
    }
    said = await play(
        tree({**dict.fromkeys(hits, "hit"), **ignores}),
        [Call("grep", pattern="hit", path=path) for path in (".", "src", "build", "a.log")],
    )
    assert [re.findall("(.+):1: hit", text) for text in said] == [
        ["f.tmp", "keep.log", "src/e"],
        ["src/e"],
        ["build/b"],
        ["a.log"],
    ]


async def test_grep_reads_every_encoding_and_skips_binaries(tree):
    text = "one\r\nCafé\r\n"
    files = {name: text.encode(name) for name in ("cp1252", "utf-16", "utf-8-sig")}
    backend = tree({**files, "bin": b"\0" + text.encode()})
    said = await play(
        backend, Call("grep", pattern="(?i)^CAFÉ$"), Call("grep", pattern="^one", glob="*-sig")
    )
    assert said == ["cp1252:2: Café\nutf-16:2: Café\nutf-8-sig:2: Café", "utf-8-sig:1: one"]


async def test_grep_shows_each_match_in_a_5_mb_line(tree):
    filler = "é" * 1_250_000
    backend = tree({"big": f"first\n{filler} id=42 {filler} id=43"})
    [said] = await play(backend, Call("grep", pattern=r"id=\d+"))
    assert re.findall(r"big:2: \[column (\d+)\] …é+ (id=\d+)", said) == [
        ("1250002", "id=42"),
        ("2500009", "id=43"),
    ]
    assert len(said) < 600
    [page] = await play(backend, Call("read", file_path="big", offset=2, column=1250002))
    assert page.startswith("id=42 é")


async def test_grep_ends_on_any_pattern():
    backend = StateBackend({"f": "a" * 100_000 + "!\n" + "b\n" * 500})
    patterns = ["(a+)+$", "(unclosed", "((a{1000}){1000}){1000}", "", "x*"]
    hard, unclosed, huge, *everything = await play(
        backend, [Call("grep", pattern=p) for p in patterns]
    )
    assert hard == "No matches."
    assert all(text.startswith("Invalid pattern") for text in (unclosed, huge))
    assert all(text.endswith("[More matches follow. Narrow the search.]") for text in everything)


async def test_a_file_name_that_is_not_utf8_does_not_end_the_run(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9")).write_text("hit")
    calls = [Call("ls"), Call("glob", pattern="*"), Call("grep", pattern="hit")]
    said = await play(LocalBackend(tmp_path), calls, durable=True)
    assert said == ["caf\\udce9", "caf\\udce9", "caf\\udce9:1: hit"]


async def test_grep_matches_within_lines_and_takes_globs_as_people_write_them():
    backend = StateBackend({"src/a.py": "one\n\n two", "b.md": " two"})
    calls = [Call("grep", pattern=r"\s+two", glob=glob) for glob in ("./src/*.py", "!*.md")]
    assert await play(backend, calls) == ["src/a.py:3:  two"] * 2


async def test_a_users_tool_under_another_name_does_not_hide_ours():
    def read() -> str:
        return "theirs"

    toolsets = [
        FunctionToolset([read]).prefixed("db"),
        FunctionToolset([read]).renamed({"ls": "read"}),
    ]
    calls = [Call("read", file_path="a"), Call("db_read"), Call("ls")]
    backend = StateBackend({"a": "ours"})
    assert await play(backend, calls, toolsets=toolsets) == ["ours", "theirs", "theirs"]


async def test_listings_and_matches_keep_to_the_size_of_a_page():
    backend = StateBackend({f"{n:03}{'é' * 120}": "hit " * 100 for n in range(400)})
    calls = Call("ls"), Call("glob", pattern="*"), Call("grep", pattern="hit")
    for said in await play(backend, *calls):
        body, _, note = said.rpartition("\n")
        assert 39_000 < len(body.encode()) <= 40_000
        assert "Narrow" in note
