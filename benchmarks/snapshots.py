"""What recording a command's changes costs, beside `git status` and a shadow git.

    python -m benchmarks.snapshots [FILES ...]

Each repository has that many tracked files of about 4 KB, and as many in an ignored folder.
Copies are encrypted and diffs masked, as they are for the command.

A command's figure is the median of seven, and counts both scans and their commits.
"""

import argparse
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from backstay import Store
from backstay.guards import Redact
from backstay.store import runs
from backstay.workspace.recording import Recorder

ROUNDS = 7


def git(*arguments):
    quiet = "-c", "gc.auto=0", "-c", "user.name=a", "-c", "user.email=a@b"
    subprocess.run(["git", *quiet, *map(str, arguments)], check=True, capture_output=True)


def timed(work):
    """Wall and CPU seconds, with those of child processes."""

    def now():
        return time.perf_counter(), time.process_time() + sum(os.times()[2:4])

    began = now()
    work()
    return [end - start for start, end in zip(began, now(), strict=True)]


def make(root, count):
    """Files made of stretches of Python's own library, twenty to a folder."""
    text = b"".join(file.read_bytes() for file in sorted(Path(os.__file__).parent.glob("*.py")))
    chance, files = random.Random(0), []
    for n in range(count):
        at = chance.randrange(len(text) - 8_400)
        for top, data in ("src", text[at : at + chance.randrange(8_400)]), ("node_modules", b""):
            file = Path(root, top, f"p{n // 1000}", f"m{n // 20}", f"f{n}.py")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"# %d\n%s" % (n, data))
            files += [file] * (top == "src")
    (root / ".gitignore").write_text("node_modules/\n*.pyc\n")
    return files


def measure(base, count):
    files = make(root := base / "project", count)
    time.sleep(2)  # or git would take the files for ones that may still be changing
    git("init", root)
    # A shadow git's first snapshot is this same work, with its objects kept elsewhere.
    shadow = timed(lambda: (git("-C", root, "add", "-A"), git("-C", root, "write-tree")))
    git("-C", root, "commit", "-m", "all")
    store, masker = Store(base / "store.db"), Redact().masker
    store.write_sync(runs.claim, "r", "lease", task="", origin="")
    recorder = Recorder(store, "r", str(root), masker.private_key())
    store.write_sync(runs.create, "next")
    first = timed(lambda: recorder.scan(masker))
    size = sum(file.stat().st_size for file in base.glob("store.db*"))
    again = timed(lambda: Recorder(store, "next", str(root), masker.private_key()).scan(masker))

    def command(changes):
        recorder.scan(masker, opening=(watch := recorder.new_watch("command", masker, 60)))
        for file in random.sample(files, changes):
            file.write_bytes(file.read_bytes() + b"# more\n")
        recorder.scan(masker, closing=watch)

    works = {
        "git status": lambda: git("-C", root, "status", "--porcelain"),
        "a command that changes nothing": lambda: command(0),
        "a command that changes ten files": lambda: command(10),
    }
    rounds = [[timed(work) for work in works.values()] for _ in range(ROUNDS)]
    status, *ours = (
        list(map(statistics.median, zip(*times, strict=True)))
        for times in zip(*rounds, strict=True)
    )
    print(f"{count:,} files; the store has {size / 1e6:.0f} MB after the first snapshot")
    rows = [
        ("first snapshot", first, "shadow git", shadow),
        ("a later run's first scan", again, "git status", status),
        *((name, it, "git status", status) for name, it in zip(list(works)[1:], ours, strict=True)),
    ]
    for name, (wall, cpu), peer, (peer_wall, peer_cpu) in rows:
        print(
            f"  {name}: {wall * 1e3:,.0f} ms, {wall / peer_wall:.2f} of {peer}'s "
            f"{peer_wall * 1e3:,.0f}; CPU {cpu * 1e3:,.0f} ms beside {peer_cpu * 1e3:,.0f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("files", type=int, nargs="*", default=[2_000, 50_000])
    os.environ.setdefault("BACKSTAY_REDACT_KEY", "benchmark")
    for files in parser.parse_args().files:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder).resolve(), files)
