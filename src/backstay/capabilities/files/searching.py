"""The `glob` and `grep` tools."""

import asyncio
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import anyio.to_thread
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.workspaces import Workspace

from backstay.capabilities.backends.local import LocalBackend
from backstay.capabilities.files.paths import Place, explaining_errors, locate
from backstay.capabilities.files.reading import listing
from backstay.capabilities.files.tree_walk import walk
from backstay.core import limits, notebooks
from backstay.core.masking import NOTHING, without_filler
from backstay.core.paging import fitting
from backstay.core.patterns import BadPattern, LineSearch, PathSearch
from backstay.core.text import well_formed
from backstay.runtime import upstream

# Unlike those of asyncio, this thread does not keep the process alive once a search is given up.
_in_own_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)

_LITERAL_FOLDERS = re.compile(r"(?:[^*?\[{/]*/)*")
_NAMED_PATHS = 5
_TIMED_OUT = f"[Stopped after {limits.SEARCH_SECONDS} s. Search a smaller folder.]"


async def glob(ctx: RunContext[Any], pattern: str) -> str:
    """Find files by path, such as `src/**/*.py`. Skips what git ignores."""
    folder = match[0] if (match := _LITERAL_FOLDERS.match(pattern)) else ""
    found: list[str] = []
    skipped: list[str] = []
    with _explaining_pattern(), explaining_errors(folder or "."):
        wanted = PathSearch(pattern.removeprefix(folder))
        place = await locate(ctx, folder or ".", may_be_new=False)
        prefix = posixpath.join(place.path, "")
        try:
            async with asyncio.timeout(limits.SEARCH_SECONDS):
                async for files in walk(place, skipped):
                    names = (file.path.removeprefix(prefix) for file in files)
                    found += [place.relative(prefix + it) for it in filter(wanted.matches, names)]
        except TimeoutError:
            return f"{listing(place, sorted(found))}\n{_TIMED_OUT}"
    hint = "" if "**" in pattern else " Only `**/` looks into subfolders."
    near = [place.relative(prefix + name) for name in wanted.near]
    nothing = f"No file matches.{hint * (not near)}{_advice(near, skipped)}"
    return listing(place, sorted(found)) or nothing


async def grep(ctx: RunContext[Any], pattern: str, path: str = ".", glob: str = "") -> str:
    """Search a file or folder with an RE2 regex; `(?i)` ignores case. Skips what git ignores.

    Args:
        glob: Search only files like this, such as `*.py`.
    """
    with explaining_errors(path):
        return await grep_place(await locate(ctx, path, may_be_new=False), pattern, glob)


async def grep_place(place: Place, pattern: str, glob: str = "") -> str:
    with _explaining_pattern():
        search = LineSearch(pattern)
        named = PathSearch(f"**/{glob.removeprefix('!').removeprefix('./') or '*'}")

    def wanted(path: str) -> bool:
        return not glob or named.matches(path) != glob.startswith("!")

    lines: list[str] = []
    notes: list[str] = []
    skipped: list[str] = []
    large = 0
    try:
        async with asyncio.timeout(limits.SEARCH_SECONDS):
            async for files in walk(place, skipped):
                chosen = [file for file in files if wanted(place.relative(file.path))]
                paths = [file.path for file in chosen if (file.size or 0) <= limits.FILE_BYTES]
                large += len(chosen) - len(paths)
                await _search_files(place, paths, search, lines)
                if len(lines) > limits.GREP_MATCHES:
                    break
    except TimeoutError:
        notes.append(_TIMED_OUT)
    found = list(map(well_formed, lines))  # a search that was given up may still add to them
    shown = fitting(found, limits.GREP_MATCHES, place.page_bytes)
    if len(shown) < len(found):
        notes.append("[More matches follow. Narrow the search.]")
    if large:
        notes.append(f"[{large} files over {limits.FILE_BYTES:,} bytes were not searched.]")
    return "\n".join([*(shown or [f"No matches.{_advice(named.near, skipped)}"]), *notes])


async def _search_files(
    place: Place, paths: list[str], search: LineSearch, lines: list[str]
) -> None:
    def scan(files: Iterable[tuple[str, bytes]]) -> None:
        found = (
            f"{place.relative(path)}:{excerpt}"
            for path, data in files
            for excerpt in _excerpts(place, search, _as_utf8(place, path, data))
        )
        for line in islice(found, max(0, limits.GREP_MATCHES + 1 - len(lines))):
            lines.append(line)

    if disk := _plain_disk(place):
        # One hop to a thread for the batch; one for each file would take most of the time.
        await _in_own_thread(scan, _read_all(disk, paths))
        return
    for path in paths:
        with suppress(OSError):
            has_room = len(lines) <= limits.GREP_MATCHES
            if has_room and place.contains(await place.tree.realpath(path)):
                await _in_own_thread(scan, [(path, await place.tree.read_bytes(path))])


def _excerpts(place: Place, search: LineSearch, data: bytes) -> Iterable[str]:
    if place.masker is NOTHING:
        return search.excerpts(data)
    # Masked first, or what matches would tell what a secret holds.
    return map(without_filler, search.excerpts(place.masker.mask_in_lines(data.decode()).encode()))


def _advice(near: list[str], skipped: list[str]) -> str:
    """Why a search may have found nothing."""
    if near:
        return well_formed(" These paths nearly match: " + ", ".join(f'"{path}"' for path in near))
    named = well_formed(", ".join(sorted(skipped, key=len)[:_NAMED_PATHS]))
    return named and f" Dependencies and caches are searched only if you name their folder: {named}"


def _plain_disk(place: Place) -> LocalBackend | None:
    """The `LocalBackend` under the place, unless a user's wrapper may change what is read."""
    layer: object = place.tree
    while isinstance(layer, Workspace):
        if not upstream.is_upstream(type(layer)):
            return None
        layer = getattr(layer, "wrapped", None) or layer.backend
    return layer if type(layer) is LocalBackend else None


def _read_all(disk: LocalBackend, paths: list[str]) -> Iterator[tuple[str, bytes]]:
    for path in paths:
        with suppress(OSError):
            yield path, disk.read_sync(path)


def _as_utf8(place: Place, path: str, data: bytes) -> bytes:
    if data.isascii() and b"\0" not in data and not notebooks.is_named(path):
        return data
    file = place.decode(path, data)
    return file.text.encode() if file else b""


@contextmanager
def _explaining_pattern() -> Iterator[None]:
    try:
        yield
    except BadPattern as error:
        raise ToolFailed(
            f"Invalid pattern: {error}. Escape characters that are meant literally. "
            "Lookarounds and backreferences are not supported."
        ) from error
