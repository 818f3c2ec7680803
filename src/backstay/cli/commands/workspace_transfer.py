"""Copying between a folder and a workspace. Both directions check everything before they write."""

import os
from collections.abc import Iterator
from pathlib import Path

from backstay.cli.exits import UsageError
from backstay.core import limits
from backstay.core.names import folders_of
from backstay.core.rejections import Rejected
from backstay.store.sqlite import is_store_file
from backstay.workspace import Workspace, Write, disk, git_files
from backstay.workspace.ignores import IgnoreRules

Report = dict[str, list[str]]

_NAMED_PATHS = 10


async def import_folder(ws: Workspace, folder: Path, *, overwrite: bool) -> Report:
    report: Report = {"written": [], "unchanged": [], "skipped": []}
    held = {revision.path: revision.version for revision in await ws.list()}
    root, changes, size = folder.resolve(), [], 0
    try:
        for file in _walk(root, IgnoreRules.above(str(root))):
            path = file.relative_to(root).as_posix()
            if not _is_plain_file(file):
                report["skipped"].append(path)
                continue
            if file.stat().st_size > limits.ARTIFACT_BYTES:
                raise UsageError(f"{path} is over the limit of {limits.ARTIFACT_BYTES:,} bytes.")
            data = file.read_bytes()
            if path in held and data == (await ws.read(path, version=held[path])).data:
                report["unchanged"].append(path)
            else:
                changes.append(Write(path, data, base=held.get(path)))
                if (size := size + len(data)) > limits.IMPORT_BYTES:
                    raise UsageError(
                        f"Nothing was imported: the limit is {limits.IMPORT_BYTES:,} bytes at a "
                        "time. Name what you do not need in a .gitignore file."
                    )
    except OSError as error:
        raise Rejected(f"Nothing was imported: {error}") from None
    if not overwrite:
        _refuse_to_replace([change.path for change in changes if change.base], "the workspace")
    for made in await ws.commit(changes):
        report["unchanged" if made.action == "unchanged" else "written"].append(made.path)
    return report


async def export_folder(ws: Workspace, folder: Path, *, overwrite: bool) -> Report:
    report: Report = {"written": [], "unchanged": [], "skipped": []}
    root, versions = folder.resolve(), {found.path: found.version for found in await ws.list()}
    own = git_files.among(str(root), [str(root / path) for path in versions])
    try:
        for path, version in versions.items():
            if str(root / path) in own:
                report["skipped"].append(path)
                continue
            _check_target(root, path)
            file = root / path
            same = (
                file.exists() and file.read_bytes() == (await ws.read(path, version=version)).data
            )
            report["unchanged" if same else "written"].append(path)
        if not overwrite:
            _refuse_to_replace([p for p in report["written"] if (root / p).exists()], "the folder")
        for path in report["written"]:
            data = (await ws.read(path, version=versions[path])).data
            disk.replace(str(root / path), data)
    except OSError as error:
        raise Rejected(f"The export stopped: {error}") from None
    return report


def _walk(folder: Path, rules: IgnoreRules) -> Iterator[Path]:
    """Yield the files that git does not ignore, and each folder of dependencies as a whole."""
    rules = rules.entering(str(folder))
    for entry in sorted(folder.iterdir()):
        is_folder = entry.is_dir() and not entry.is_symlink()
        if entry.name == ".git" or rules.verdict(str(entry), is_dir=is_folder):
            continue
        if is_folder and not rules.is_dependency(str(entry), os.listdir(entry)):
            yield from _walk(entry, rules)
        else:
            yield entry


def _is_plain_file(file: Path) -> bool:
    return file.is_file() and not file.is_symlink() and not is_store_file(str(file))


def _check_target(root: Path, path: str) -> None:
    for name in folders_of(path):
        if (root / name).is_symlink() or ((root / name).exists() and not (root / name).is_dir()):
            raise Rejected(
                f"Nothing was exported: {root / name} is a link or a file, not a folder."
            )
    if os.path.lexists(root / path) and not _is_plain_file(root / path):
        raise Rejected(f"Nothing was exported: {root / path} is not an ordinary file.")


def _refuse_to_replace(paths: list[str], where: str) -> None:
    if paths:
        named = ", ".join(paths[:_NAMED_PATHS]) + ", …" * (len(paths) > _NAMED_PATHS)
        raise Rejected(
            f"Nothing was copied, because {where} has other content for {named}. "
            "Add --overwrite to replace it."
        )
