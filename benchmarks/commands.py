"""The time that a command takes at each level of confinement, beside pydantic-ai's own backend.

python -m benchmarks.commands
"""

import asyncio
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from pydantic_ai.workspaces import LocalWorkspaceBackend

from backstay import LocalBackend
from backstay.capabilities.shell.sandbox import level_for

ROUNDS, COMMANDS, FOLDERS, FILES = 5, 20, 200, 10


def make_project(root):
    for folder in range(FOLDERS):
        (root / f"package{folder}").mkdir(parents=True)
        for file in range(FILES):
            (root / f"package{folder}" / f"module{file}.py").write_text(f"a = {file}\n")
    subprocess.run(["git", "init", "-q", root], check=True)


async def milliseconds(backend):
    started = time.perf_counter()
    assert (await backend.run("true", shell=True)).exit_code == 0
    return 1000 * (time.perf_counter() - started)


async def main(scratch):
    make_project(root := scratch / "project")
    for name in ("home/.ssh", "programs"):
        (scratch / name).mkdir(parents=True)
    os.environ["HOME"], usual = str(scratch / "home"), os.environ["PATH"]
    (scratch / "programs/bwrap").symlink_to("/bin/false")
    kinds = {
        "pydantic-ai, unconfined": (usual, lambda: LocalWorkspaceBackend(root)),
        "sandbox=False": (usual, lambda: LocalBackend(root, commands=True, sandbox=False)),
        "bubblewrap": (usual, lambda: LocalBackend(root, commands=True)),
        "landlock": (f"{scratch}/programs:{usual}", lambda: LocalBackend(root, commands=True)),
    }
    times = {name: [] for name in kinds}
    for _ in range(ROUNDS):
        for name, (os.environ["PATH"], build) in kinds.items():
            assert name not in ("bubblewrap", "landlock") or level_for(str(root)) == name
            backend = build()
            times[name].append([await milliseconds(backend) for _ in range(1 + COMMANDS)])
    later = {name: median(t for row in rows for t in row[1:]) for name, rows in times.items()}
    for name, rows in times.items():
        ratio, first = later[name] / next(iter(later.values())), median(row[0] for row in rows)
        print(f"{name}: {later[name]:.1f} ms ({ratio:.1f}x); a run's first takes {first:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
