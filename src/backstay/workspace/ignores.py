"""What a search or an import skips: what git ignores, and installed dependencies."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from backstay.core.text import TextFile, well_formed
from backstay.workspace import repositories
from backstay.workspace.repositories import Repository

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_DEPENDENCIES = {"node_modules", "bower_components", ".venv", "site-packages", "__pycache__"}
# Virtual environments have any name. So do the caches of mypy, pytest, ruff and cargo.
_MARKERS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}


@dataclass(frozen=True)
class IgnoreRules:
    """The ignore files that apply in one folder."""

    files: tuple[tuple[str, "GitIgnoreSpec"], ...] = ()
    """Each with the folder that its patterns start from. The first to match a path decides."""

    @classmethod
    def above(cls, root: str) -> "IgnoreRules":
        """The rules that the enclosing repository sets for this folder, from outside it.

        A pattern that ignores the folder itself is left out, since someone chose to work there.
        """
        folder = Path(root)
        repository = next(repositories.around(folder), None)
        if repository is None or repository.top == folder:
            return cls()
        top = repository.top
        chain = [each for each in (folder, *folder.parents) if each.is_relative_to(top)][::-1]
        files = [(top, file) for file in _excludes(repository)]
        files += [(parent, parent / ".gitignore") for parent in chain[:-1]]

        def load(sparing: list[Path]) -> IgnoreRules:
            rules = cls()
            for start, file in files:
                below = [str(each.relative_to(start)) for each in sparing if start in each.parents]
                rules = rules._with(str(start), _text(file), sparing=tuple(below))
            return rules

        rules = load([])
        is_ignored = any(rules.verdict(str(each), is_dir=True) for each in chain)
        return load(chain) if is_ignored else rules

    def with_excludes(self, folder: str) -> "IgnoreRules":
        """Add the rules that git keeps outside the work tree, if one begins at this folder."""
        rules = self
        for file in _excludes(repository) if (repository := repositories.at(Path(folder))) else ():
            rules = rules._with(folder, _text(file))
        return rules

    def entering(self, folder: str) -> "IgnoreRules":
        """Add all the rules that begin at this folder on disk."""
        file = Path(folder, ".gitignore")
        return self.with_excludes(folder)._with(folder, "" if os.path.islink(file) else _text(file))

    def with_gitignore(self, folder: str, data: bytes) -> "IgnoreRules":
        return self._with(folder, (TextFile.decode(data) or TextFile("")).text)

    def verdict(self, path: str, *, is_dir: bool) -> bool | None:
        """True if the path is ignored, False if a `!` pattern keeps it, or else None."""
        for folder, spec in self.files:
            if path.startswith(folder):
                found = spec.check_file(_ended(path.removeprefix(folder), is_dir=is_dir))
                if found.include is not None:
                    return found.include
        return None

    def is_dependency(self, folder: str, names: Collection[str]) -> bool:
        """Whether tools installed this folder, which holds `names`, and no rule keeps it."""
        if os.path.basename(folder) not in _DEPENDENCIES:
            is_project = (name.endswith(".py") or name == "pyproject.toml" for name in names)
            if _MARKERS.isdisjoint(names) or any(is_project):
                return False
        return self.verdict(folder, is_dir=True) is None

    def _with(self, folder: str, text: str, sparing: tuple[str, ...] = ()) -> "IgnoreRules":
        spec = _compiled(text, sparing) if text else None
        return IgnoreRules(((os.path.join(folder, ""), spec), *self.files)) if spec else self


@lru_cache(maxsize=1_024)  # a folder is scanned twice for each command
def _compiled(text: str, sparing: tuple[str, ...]) -> "GitIgnoreSpec | None":
    from pathspec import GitIgnoreSpec

    def is_kept(line: str) -> bool:
        try:
            pattern = GitIgnoreSpec.from_lines([line], backend="simple")
        except ValueError:
            return False  # git skips a malformed line and keeps the rest
        return not any(pattern.match_file(_ended(path, is_dir=True)) for path in sparing)

    lines = list(filter(is_kept, filter(None, map(_exact, well_formed(text).splitlines()))))
    return GitIgnoreSpec.from_lines(lines) if lines else None


def _exact(line: str) -> str | None:
    """A pattern for `_ended` paths, or None for a line that has none.

    pathspec lets a pattern match all that is below a matching folder. Git looks at each entry by
    itself, which differs once `!` keeps a folder. A mark at the end of both gives git's result.
    """
    sign, line = "!" * line.startswith("!"), line.removeprefix("!")
    pattern = line.rstrip(" ")
    pattern += " " * (pattern.endswith("\\") and pattern != line)
    if not (name := pattern.removesuffix("/")) or f"{sign}{name}".startswith("#"):
        return None
    name = f"{name}/*" if name.endswith("/**") else name if "/" in name else f"**/{name}"
    return f"{sign}{name}/\x01" + ("d" if pattern.endswith("/") else "?")


def _ended(path: str, *, is_dir: bool) -> str:
    return f"{well_formed(path)}/\x01" + ("d" if is_dir else "f")


def _text(file: Path) -> str:
    with suppress(OSError):
        if file.is_file() and (decoded := TextFile.decode(file.read_bytes())):
            return decoded.text
    return ""


def _excludes(repository: Repository) -> list[Path]:
    """The user's ignore file and the repository's own, weakest first."""
    named = repositories.config_of(repository).paths("core.excludesfile", repository.top)
    default = repositories.user_folder() / "ignore"
    return [*(named or [default]), repository.common_dir / "info" / "exclude"]
