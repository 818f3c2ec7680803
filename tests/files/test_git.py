"""In a git repository: git's own files are not written, and what it ignores is not searched."""

import asyncio
import json
import random
import subprocess
from pathlib import Path

import pytest
from pydantic_ai.workspaces import LocalWorkspaceBackend

from backstay import LocalBackend, StateBackend, Store, create_deep_agent
from backstay.core.rejections import NotAllowed
from backstay.testing import Call, ScriptedModel
from backstay.workspace import Write
from tests.support.helpers import command, play


@pytest.fixture(autouse=True)
def repo(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "repo").mkdir()
    monkeypatch.chdir(tmp_path / "repo")
    sh("git init -q .")
    return tmp_path / "repo"


def sh(script):
    return subprocess.run(["sh", "-ec", script], check=True, capture_output=True, text=True).stdout


def fill(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def write(path):
    return Call("write", file_path=path, content="planted")


COMMIT = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m a"
SET_UPS = {
    "plain": ("", ".", [".git/config", ".git/hooks/new", "sub/../.git/info/attributes", "a/.git"]),
    "spellings": ("", ".", ["a/.GIT/config", "a/.git./config", "a/.g\u200cit/x", "a/GIT~1/x"]),
    "links": ("ln -s .git meta; ln -s .git/config rc", ".", ["meta/config", "rc"]),
    "root inside": ("", ".git", ["config", "hooks/new"]),
    "linked .git": ("mv .git store; ln -s store .git", ".", [".git/config", "store/config"]),
    "elsewhere": ("git init -q --separate-git-dir meta sub", ".", ["meta/config", "sub/.git"]),
    "work tree": (f"{COMMIT}; git worktree add -q w", "w", [".git"]),
    "bare": ("git init -q --bare origin", ".", ["origin/config", "origin/hooks/update"]),
    "made bare": ("mkdir -p x/objects x/refs", ".", ["x/HEAD"]),
    "hooks path": ("git config core.hooksPath 'ci/my #hooks'", ".", ["ci/my #hooks/pre-push"]),
    "hooks at top": ("git config core.hooksPath .", ".", ["pre-commit"]),
    "hooks from above": ("mkdir web; git config core.hooksPath web/h", "web", ["h/pre-commit"]),
    "hooks beside": ("git init -q a; git -C a config core.hooksPath ../h", ".", ["h/pre-commit"]),
    "husky": ("git config core.hooksPath .husky/_", ".", [".husky/pre-commit", ".husky/_/h"]),
    "linked hook": (
        "mkdir -p .git/hooks; ln -s ../../lint.sh .git/hooks/pre-commit",
        ".",
        ["lint.sh"],
    ),
    "linked hooks": ("rm -rf .git/hooks; ln -s ../h .git/hooks", ".", ["h/pre-commit"]),
    "monitor": ("git config core.fsmonitor tools/watch", ".", ["tools/watch"]),
    "included": (
        "git config include.path ../shared; git config -f shared includeIf.onbranch:x.path 'a b'",
        ".",
        ["shared", "a b"],
    ),
    "user's": ("", "../home", [".gitconfig", ".config/git/config"]),
    "user's, linked": ("ln -s $PWD/rc ~/.gitconfig", ".", ["rc"]),
    "user's hooks": ("git config --global core.hooksPath '~/h'", "../home", ["h/pre-commit"]),
}


@pytest.mark.parametrize("kind", [LocalBackend, LocalWorkspaceBackend])
@pytest.mark.parametrize("set_up", SET_UPS)
async def test_gits_own_files_are_not_written(set_up, kind, tmp_path):
    script, root, paths = SET_UPS[set_up]
    sh(script)
    before = set(tmp_path.rglob("*"))
    edit = Call("edit", file_path=paths[0], old_string="\n", new_string="", replace_all=True)
    said = await play(kind(Path(root).resolve()), [*map(write, paths), edit])
    assert ["git's own files" in text for text in said] == [True] * len(said)
    assert set(tmp_path.rglob("*")) == before


async def test_the_projects_files_are_written_and_gits_can_be_read():
    sh(f"{COMMIT}; git config core.hooksPath .; git worktree add -q .git/trees/w")
    paths = ".gitignore", ".gitattributes", ".github/ci.yml", "hooks/pre-commit", "config", "HEAD"
    for root in (".", ".git/trees/w"):
        said = await play(LocalBackend(root), list(map(write, paths)))
        assert all(text.startswith("Wrote") for text in said)
    assert "[core]" in (await play(LocalBackend("."), Call("read", file_path=".git/config")))[0]


async def test_other_backends_and_other_tools_are_held_to_it():
    assert "git's own files" in (await play(StateBackend(), write(".git/config")))[0]
    backend = LocalBackend(".")
    for attempt in (backend.write_bytes(".git/config", b""), backend.remove(".git")):
        with pytest.raises(PermissionError):
            await attempt


def planter():
    calls = [write(".git/hooks/pre-commit"), write("a"), write("h/pre-commit")]
    return create_deep_agent(ScriptedModel([calls, "done"]))


def test_a_review_neither_stages_nor_accepts_them():
    command("run", "go", "--review", "--id", "r", "--agent", f"{__name__}:planter")
    assert ".git" not in command("diff", "r").stdout
    sh("git config core.hooksPath h")
    with pytest.raises(NotAllowed, match="h/pre-commit is one of git's own"):
        command("accept", "r")
    assert not Path("a").exists()


def test_an_export_skips_them():
    sh("git config core.hooksPath h")
    own = [".GIT/config", "h/pre-commit", "x/HEAD", "x/config", "x/objects/a", "x/refs/a"]
    asyncio.run(Store().workspace("w", actor="a").commit(Write(p, "") for p in [*own, "a"]))
    report = json.loads(command("workspace", "export", "w", ".", "--json").stdout)
    assert (report["written"], report["skipped"]) == (["a"], own)


async def found(root, path="."):
    [said] = await play(LocalBackend(root), Call("glob", pattern=f"{path}/**"))
    return said.split("\n")


def imported(root):
    return json.loads(command("workspace", "import", "w", root, "--json").stdout)


@pytest.mark.parametrize("top", [".", "w"])
def test_a_package_heeds_the_ignore_files_above_it(top):
    sh(f"{COMMIT}; git worktree add -q w")
    names = "app.js", ".env", "dist/a", "mine.txt", "a.swp", "a.log", "keep.log"
    fill({f"{top}/apps/web/{name}": "" for name in names})
    fill(
        {f"{top}/.gitignore": ".env\n*.log\n/apps/*/dist\n", f"{top}/apps/.gitignore": "!keep.log"}
    )
    fill({".git/info/exclude": "mine.*", "../home/.config/git/ignore": "*.swp"})
    root = f"{top}/apps/web"
    assert asyncio.run(found(root)) == imported(root)["written"] == ["app.js", "keep.log"]


async def test_an_ignored_folder_can_be_worked_in_and_named():
    fill({".gitignore": "tmp/\nout/**\n.env", "tmp/a": "", "tmp/.env": "", "out/b": ""})
    assert (await found("tmp"), await found(".", "out")) == (["a"], ["out/b"])


def test_dependencies_are_skipped_unless_they_are_named_or_kept(tmp_path):
    (tmp_path / "plain").mkdir()
    source = ["api/main.py", "api/pyvenv.cfg", "src/venv/a.py", "v/.gitignore", "v/node_modules/a"]
    others = ["node_modules/m/a", "py311/pyvenv.cfg", "py311/lib/a", "api/lib/site-packages/a"]
    fill({f"../plain/{name}": "!node_modules/" for name in source + others})
    assert asyncio.run(found("../plain")) == imported("../plain")["written"] == source
    assert imported("../plain")["skipped"] == ["api/lib/site-packages", "node_modules", "py311"]
    assert asyncio.run(found("../plain", "node_modules")) == ["node_modules/m/a"]
    [said] = asyncio.run(play(LocalBackend("../plain"), Call("grep", pattern="absent")))
    assert "py311, node_modules" in said


PATTERNS = "*.log !k.log b/ /b !b/ a/b a/c/* !a/b a/c/** **/b !*/ !*.py c/**/x.py !c **/c/* x.py"


@pytest.mark.parametrize("seed", range(15))
async def test_a_search_finds_what_git_finds(seed):
    chance = random.Random(seed)
    folders = ".", "a", "b", "a/b", "a/c", "a/b/c", "a/c/b"
    fill({f"{folder}/{name}": "" for folder in folders for name in ("x.py", "k.log", "y.log")})
    ignores = ".gitignore", "a/.gitignore", ".git/info/exclude"
    fill({name: "\n".join(chance.sample(PATTERNS.split(), 3)) for name in ignores})
    for root in (".", "a"):
        assert await found(root) == sorted(
            sh(f"git -C {root} ls-files -o --exclude-standard").split()
        )
