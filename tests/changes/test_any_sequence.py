"""Any sequence of changes, and then an undo, gives the folder back exactly."""

import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from backstay import Store
from backstay.core.masking import NOTHING
from backstay.core.rejections import NotFound
from backstay.guards import Redact
from backstay.store import folder_log, runs
from backstay.store.database import Transaction
from backstay.workspace import recording
from backstay.workspace.folders import redo, undo, write_as_of
from backstay.workspace.recording import Recorder
from tests.changes.support import state

NAMES = ["a", "b", "c d", "é\n", os.fsdecode(b"\xff"), ".env", "-"]
CONTENTS = [b"", b"x\n", b"y\n", b"a\r\nb", b"\0\1", b"PASSWORD=hunter2hunter\n", b"line\n" * 2000]


def change(root, pick):
    """One thing that a command might do. Whatever fails leaves the folder as it was."""

    def anywhere():
        return root.joinpath(*(pick(NAMES) for _ in range(pick([1, 1, 2, 3]))))

    def remove():
        shutil.rmtree(old) if old.is_dir() and not old.is_symlink() else old.unlink()

    def rewrite_keeping_the_time():
        was = old.stat()
        old.write_bytes(old.read_bytes()[::-1])
        os.utime(old, ns=(was.st_atime_ns, was.st_mtime_ns))

    def make_private():
        old.chmod(pick([0o700, 0o755, 0o1777] if old.is_dir() else [0o600, 0o755, 0o444]))

    new = anywhere()
    old = root / pick(sorted(state(root)) or ["a"])
    content = pick(CONTENTS) + pick([b"", b"", b"more\n"])
    with suppress(OSError):
        pick(
            [
                lambda: new.write_bytes(content),
                lambda: (new.parent.mkdir(parents=True, exist_ok=True), new.write_bytes(content)),
                lambda: old.write_bytes(content),
                lambda: new.mkdir(parents=True),
                lambda: new.symlink_to(pick(NAMES)),
                lambda: new.hardlink_to(old),
                lambda: old.rename(new),
                lambda: (remove(), old.mkdir(), (old / "a").write_bytes(content)),
                lambda: (remove(), old.write_bytes(content)),
                lambda: (remove(), old.symlink_to(pick(NAMES))),
                *(remove, rewrite_keeping_the_time, make_private),
            ]
        )()


def check(seed, base):
    pick, store, run = random.Random(seed).choice, Store(), f"r{seed}"
    (root := Path(base, run)).mkdir()
    masker = Redact().masker if seed % 2 else NOTHING
    for _ in range(15):
        change(root, pick)
    states, recorder = [state(root)], Recorder(store, run, str(root), masker.private_key())
    store.write_sync(runs.claim, run, run, task="", origin="")
    for step in range(1, 5):
        store.write_sync(runs.check_lease, run, run, steps=step)
        recorder.scan(masker, opening=(watch := recorder.new_watch("command", masker, 60)))
        for _ in range(pick([1, 3, 8])):
            change(root, pick)
        if step < 4 or seed % 3:  # or else a kill cuts the last one off
            recorder.scan(masker, closing=watch)
        states.append(state(root))
    store.write_sync(Transaction.execute, "DELETE FROM backstay_leases")

    middle = pick([1, 2, 3])
    write_as_of(store, run, middle, str(root), f"{root}-fork")
    assert state(f"{root}-fork") == states[middle]
    assert bool(store.read_sync(folder_log.diffs, run)) == (states[0] != states[-1])
    undone = 0
    for to in (middle, 0):
        with suppress(NotFound):
            undo(store, run, to=to)
            undone += 1
        assert state(root) == states[to]
    for _ in range(undone):
        redo(store, run)
    assert state(root) == states[-1]
    if undone:
        undo(store, run)
    assert state(root) == states[0]


@pytest.mark.parametrize(
    "seeds", [range(20, 40), pytest.param(range(400), marks=pytest.mark.exhaustive)], ids=str
)
def test_undo_redo_and_fork_give_each_state_back_exactly(tmp_path, seeds, monkeypatch):
    monkeypatch.setattr(recording, "_PATHS_A_COMMIT", 4)
    for seed in seeds:
        check(seed, tmp_path)
