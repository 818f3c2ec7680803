"""Running scripted agents in the current folder, and looking at all of it."""

import os
import stat
import subprocess
from pathlib import Path

from backstay import DeepAgentDeps, Durable, LocalBackend, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import results
from tests.support.sessions import then


def sh(script):
    done = subprocess.run(["bash", "-ec", script], check=True, capture_output=True, text=True)
    return done.stdout


def execute(command):
    return Call("execute", command=command)


def person(script, before):
    """A turn before which someone else runs a script."""

    async def meanwhile():
        sh(script)

    return then(meanwhile, before)


async def run(*script, store=None, run_id="r", **options):
    agent = create_deep_agent(ScriptedModel([*script, "done"]), durable=Durable(store), **options)
    deps = DeepAgentDeps(LocalBackend(".", commands=True))
    return results(await agent.run("go", deps=deps, run_id=run_id))


def state(root="."):
    """Each path's type and mode, with its content or target. Git's own files are left out."""
    found = {}
    for folder, folders, files in os.walk(root):
        folders[:] = set(folders) - {".git"}
        for path in (Path(folder, name) for name in (*folders, *files)):
            mode = path.lstat().st_mode
            data = path.read_bytes() if stat.S_ISREG(mode) else None
            found[os.path.relpath(path, root)] = (
                mode,
                os.readlink(path) if path.is_symlink() else data,
            )
    return found


def count(store, table):
    return store.read_sync(lambda tx: tx.value(f"SELECT count(*) FROM backstay_{table}"))
