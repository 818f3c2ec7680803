"""Finding git repositories on disk, and reading their settings.

The files are read directly: git may be missing where the agent runs, and installed where the
person works on the same folder.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

NO_COMMIT = "no commit"
_INCLUDE_DEPTH = 10  # as in git
_QUOTED = r'"(?:[^"\\\n]|\\.)*+"'
_CONFIG_TOKEN = re.compile(
    rf"[#;][^\n]*|\[(?P<section>[\w.-]+)(?:\s+{_QUOTED})?\]"
    rf'|(?P<key>[\w-]+)(?:[ \t]*=(?P<value>(?:{_QUOTED}|\\.|[^"\\\n#;])*+))?',
    re.DOTALL,
)
_ESCAPES = {"\n": "", "n": "\n", "t": "\t", "b": "\b"}


@dataclass(frozen=True)
class Repository:
    top: Path
    """The work tree."""
    git_dir: Path
    common_dir: Path
    """The git directory of the main work tree, which has the settings and hooks."""


@dataclass(frozen=True)
class Config:
    """Git's settings, and the files that they come from."""

    files: list[Path]
    """The files that git may read, whether or not they exist."""
    entries: list[tuple[str, str]]

    def paths(self, key: str, base: Path) -> list[Path]:
        """Every path given for `key`, also where a later value or a condition overrides it."""
        return [_joined(base, value) for name, value in self.entries if name == key and value]


def at(folder: Path) -> Repository | None:
    """The repository whose work tree begins at `folder`."""
    git_dir = folder / ".git"
    if not os.path.lexists(git_dir):
        return None
    if (link := read(git_dir)).startswith("gitdir:"):
        git_dir = folder / link.removeprefix("gitdir:").strip()
    return Repository(folder, git_dir, git_dir / read(git_dir / "commondir").strip())


def around(folder: Path) -> Iterator[Repository]:
    """The repositories that hold `folder`, innermost first."""
    return filter(None, map(at, (folder, *folder.parents)))


def folders_down_to(folder: Path) -> list[Path]:
    """The folders from the top of its repository down to this one. Outside any, only itself."""
    top = next((repository.top for repository in around(folder)), folder)
    return [each for each in (*reversed(folder.parents), folder) if each.is_relative_to(top)]


def head_of(repository: Repository) -> str:
    """The branch and the commit that HEAD names, as far as git's plain files tell."""
    head = read(repository.git_dir / "HEAD").strip()
    if (ref := head.removeprefix("ref: ")) == head:
        return head[:10]
    commit = read(repository.common_dir / ref)
    if not commit:
        packed = read(repository.common_dir / "packed-refs").partition(f" {ref}\n")
        commit = packed[0].rpartition("\n")[2] if packed[1] else ""
    return f"{ref.removeprefix('refs/heads/')} at {commit[:10] or NO_COMMIT}"


def config_of(repository: Repository | None) -> Config:
    """The system's, the user's and the repository's settings, with all that they include."""
    config = Config([], [])

    def load(file: Path, depth: int) -> None:
        if file in config.files or depth > _INCLUDE_DEPTH:
            return
        config.files.append(file)
        for key, value in _entries(read(file)):
            config.entries.append((key, value))
            if key in ("include.path", "includeif.path"):
                load(_joined(file.parent, value), depth + 1)

    given = filter(None, map(os.environ.get, ("GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL")))
    files = [Path("/etc/gitconfig"), user_folder() / "config", _joined(Path(), "~/.gitconfig")]
    if repository:
        files += [repository.common_dir / "config", repository.git_dir / "config.worktree"]
    for file in (*map(Path, given), *files):
        load(file, 0)
    return config


def user_folder() -> Path:
    return _joined(Path(), os.environ.get("XDG_CONFIG_HOME") or "~/.config") / "git"


def read(file: Path) -> str:
    """The text of one of git's files. Like git, this passes over one that cannot be read."""
    with suppress(OSError):
        if file.is_file():
            return file.read_text("utf_8_sig", "surrogateescape").replace("\0", "")
    return ""


def _entries(text: str) -> Iterator[tuple[str, str]]:
    """Each `section.key` in lower case, without its subsection, and its value."""
    section = ""
    for token in _CONFIG_TOKEN.finditer(text):
        section = token["section"] or section
        if value := (token["value"] or "").strip():
            yield f"{section}.{token['key']}".lower(), re.sub(r'(?s)"|\\(.)', _unescaped, value)


def _unescaped(match: re.Match[str]) -> str:
    return _ESCAPES.get(match[1], match[1] or "")


def _joined(base: Path, path: str) -> Path:
    return base / os.path.expanduser(path)
