"""`backstay workspace`, run as a user runs it."""

import json
from pathlib import Path

import pytest

from backstay import Artifact, Store
from backstay.workspace import Write
from tests.support.helpers import backstay, command, python

pytestmark = pytest.mark.slow  # nothing here uses pydantic-ai


class Note(Artifact):
    a: int = 0
    b: int = 0


@pytest.fixture(autouse=True)
def _as_carol(monkeypatch):
    monkeypatch.setenv("LOGNAME", "carol")


def run(line, code=0):
    done = backstay("workspace", *line.split())
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return json.loads(done.stdout) if "--json" in line else done.stdout + done.stderr


def fill(folder, files):
    for name, data in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)


def test_import_and_export(store, monkeypatch):
    monkeypatch.setenv("BACKSTAY_STORE", store.location)
    files = {".gitignore": b"*.log\n", "a.txt": b"caf\xe9\r\n", "sub/b": b"\0\xff"}
    fill("in", {**files, "sub/x.log": b"", ".git/config": b""})
    Path("in/link").symlink_to("a.txt")
    assert run("import w in --json") == {"written": [*files], "unchanged": [], "skipped": ["link"]}
    run("export w out")
    assert {name: Path("out", name).read_bytes() for name in files} == files
    fill("in", {"a.txt": b"new\n"})
    assert "--overwrite" in run("import w in", code=1)
    run("import w in --overwrite --actor dave")
    assert [found["actor"] for found in run("history w a.txt --json")] == ["carol", "dave"]
    assert "a.txt" in run("export w out", code=1)
    assert "1 written, 2 unchanged" in run("export w out --overwrite")
    assert Path("out/a.txt").read_bytes() == b"new\n"


def test_import_reads_ignore_rules_in_utf_16_and_names_a_file_that_it_cannot_take():
    fill("in", {".gitignore": "*.log\r\n".encode("utf_16"), "\udce9.log": b""})
    assert run("import w in --json")["written"] == [".gitignore"]
    fill("in", {"caf\udce9": b""})
    assert "caf" in run("import w in", code=2)


async def test_export_stays_in_its_folder():
    changes = [Write(path, "x") for path in ("a", "sub/b", ".git/config")]
    await Store().workspace("w", actor="alice").commit(changes)
    fill("outside", {"a": b"mine"})
    Path("out").mkdir()
    for name, target in (("sub", "../outside"), ("a", "../outside/a")):
        Path("out", name).symlink_to(target)
        assert "Nothing was exported" in run("export w out --overwrite", code=1)
        Path("out", name).unlink()
    assert [file.read_text() for file in Path("outside").iterdir()] == ["mine"]
    assert run("export w out --json")["skipped"] == [".git/config"]


async def test_list_and_show():
    ws = Store().workspace("w", actor="alice", tenant="acme")
    await ws.write("f", "one\n")
    await ws.write("f", "\x1b[2J\n", base=1)
    assert (run("list --json"), run("list --tenant acme")) == ([], "w\n")
    assert "no workspace 'w'" in run("list w", code=2)
    assert run("list w --tenant acme").splitlines()[1].split()[:3] == ["f", "2", "5"]
    assert run("show w f --version 1 --tenant acme") == "one\n"
    assert run("show w f --tenant acme --json")["text"] == "\x1b[2J\n"
    assert "+\\x1b[2J" in run("show w f --diff --tenant acme")


async def test_review():
    ws = Store().workspace("w", actor="bot")
    await ws.write("n", Note())
    for note in (Note(a=1), Note(b=2), Note(a=3)):
        await ws.propose(Write("n", note, base=1), rationale="because")
    assert '+  "a": 1' in run("proposals w")
    run("accept w 1")
    assert "without the type Note" in run("accept w 2", code=1)
    run(f"accept w 2 --type {__name__}:Note")
    assert run("reject w 3 --reason no --json")["decided_by"] == "carol"
    assert json.loads((await ws.read("n")).text) == {"a": 1, "b": 2}


def test_other_commands_do_not_pay_for_workspaces():
    code = "import sys, backstay.cli.main; print({'pydantic', 'rapidfuzz'} & {*sys.modules})"
    assert python("-c", code, fresh=True).communicate() == ("set()\n", "")


def test_the_actor_can_come_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("BACKSTAY_ACTOR", "the-night-shift")
    (tmp_path / "a.txt").write_text("a")
    command("workspace", "import", "w", str(tmp_path))
    assert "the-night-shift" in command("workspace", "list", "w").stdout
