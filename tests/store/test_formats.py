"""A store that any release wrote opens whole. See tests/support/specimen.py."""

import gzip
import json
import sqlite3
from contextlib import closing

import pytest

from backstay import ArtifactWorkspace, Session, Store
from backstay.store import schema
from tests.support.helpers import ROOT, command, results
from tests.support.sessions import told
from tests.support.specimen import agent

FORMATS = range(1, len(schema.MIGRATIONS) + 1)
TABLES = "SELECT name, sql FROM sqlite_master WHERE type = 'table'"


def specimen(version, folder):
    packed = ROOT / "tests" / "fixtures" / f"format-{version}.db.gz"
    (folder / "specimen.db").write_bytes(gzip.decompress(packed.read_bytes()))
    return folder / "specimen.db"


@pytest.fixture(params=FORMATS)
def old(request, new_store, tmp_path, monkeypatch):
    """The specimen itself, or its rows in PostgreSQL's tables of that format."""
    file = specimen(request.param, tmp_path)
    if not new_store.name.startswith("postgresql"):
        return Store(file)

    def copy(tx):
        for table, _ in source.execute(TABLES).fetchall():
            tx.execute(f"DELETE FROM {table}")
            for row in source.execute(f"SELECT * FROM {table}"):
                tx.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", *row)

    with closing(sqlite3.connect(file)) as source, monkeypatch.context() as then:
        then.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[: request.param])
        new_store.read_sync(lambda tx: tx.database).attempt(copy, "migrate")
    return Store(new_store.location)


@pytest.mark.parametrize("version", FORMATS)
def test_each_format_migrates_to_the_layout_of_a_new_store(version, tmp_path):
    def layout(file):
        return Store(file).read_sync(
            lambda tx: sorted(tx.rows("SELECT name, sql FROM sqlite_master"))
        )

    assert layout(specimen(version, tmp_path)) == layout(tmp_path / "new.db")


async def test_its_runs_replay_and_go_on(old):
    calls = []
    assert (await agent(old, "finished", calls).run("go", run_id="finished")).output == "Done."
    assert calls == []
    for request in await old.pending():
        await old.approve(request.id, by="alice")
    assert (await agent(old, "long", calls).run("go", run_id="long")).output == "Read."
    *_, draft, found = results(await agent(old, "waiting", calls).run("go", run_id="waiting"))
    assert (calls, draft) == (["send", "send"], "Hello")
    assert "needle" in found


def test_its_records_are_shown(old):
    def shown(*arguments):
        return command(*arguments, "--store", old.name).stdout

    listed = {run["id"]: run["status"] for run in json.loads(shown("runs", "--json"))}
    assert listed == {"finished": "done", "waiting": "waiting", "long": "waiting", "turn": "done"}
    assert "Seen." in shown("show", "finished")
    assert "-old\n+new\n" in shown("diff", "finished")
    assert "team" in shown("cost", "--by", "account")
    assert "alice" in shown("token", "list")


async def test_its_workspace_goes_on(old):
    alice = old.workspace("launch", actor="alice", tenant="acme")
    assert (await alice.read("plan.md", version=1)).text == "one\ntwo\nthree\n"
    assert (await alice.read("logo.png")).data == b"\x89PNG\0"
    await alice.accept(1)
    assert (await alice.read("plan.md")).text == "one\n2\n3\n"
    session = await Session.start(alice, thread="t1")
    result = await agent(old, "turn", [], ArtifactWorkspace()).run("more", deps=session)
    assert result.output == "Ok."
    assert "Unread" in told(result)[-1]
