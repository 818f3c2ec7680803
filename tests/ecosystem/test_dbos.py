"""Our defaults under DBOS in place of Durable: real DBOS on SQLite, and real kills."""

import json
import sqlite3
from base64 import b64decode
from contextlib import closing
from dataclasses import replace
from decimal import Decimal

import pytest
from pydantic_ai import Agent
from pydantic_ai.exceptions import UserError

from backstay import (
    Approvals,
    ArtifactWorkspace,
    CostTracking,
    NotReplayable,
    create_deep_agent,
)
from backstay.guards import OutputGuard
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import ROOT, python

SECRET = "hunter2-hunter2"


class Worker:
    def __init__(self, provider, folder):
        self.provider, self.folder, self.files = provider, folder, folder / "files"
        self.files.mkdir()
        self.killed_at = []
        self.sql("app.db", "CREATE TABLE paid (who TEXT)")

    def sql(self, file, statement):
        with closing(sqlite3.connect(self.folder / file)) as database:
            return database.execute(statement).fetchall()

    def dying_before(self, turn):
        """A turn whose first answer finds the worker dead. The answer is paid for all the same."""
        asked = []

        def answer(body):
            asked.append(body)
            if len(asked) == 1:
                self.killed_at.append(asked)
                self.process.kill()
            return turn

        return answer

    def run(self, budget="50"):
        script = ROOT / "tests/support/dbos_worker.py"
        with python(script, self.folder, budget, env=self.provider.env()) as self.process:
            out, err = self.process.communicate()
        assert self.process.returncode in (0, -9), err
        return json.loads(out) if out else None


@pytest.fixture
def worker(provider, tmp_path):
    return Worker(provider, tmp_path)


def results_in(body):
    blocks = [b for message in body["messages"] for b in message["content"]]
    return [json.dumps(b["content"]) for b in blocks if b["type"] == "tool_result"]


@pytest.mark.slow
def test_a_killed_run_is_rebuilt_exactly_and_does_nothing_twice(provider, worker):
    (worker.files / "notes.txt").write_text(f"first {SECRET}\n")
    kept = {}

    def keep(name, then):
        return lambda body: kept.setdefault(name, results_in(body)[-1]) and then

    provider.play(
        [
            Call("write", file_path="notes.txt", content="blind"),
            keep("blind", [Call("read", file_path="notes.txt"), Call("ls")]),
            Call("edit", file_path="notes.txt", old_string="first", new_string="first second"),
            Call("query", sql="INSERT INTO paid VALUES ('ann')"),
            lambda _: Call("execute", command=f"echo x >> log; kill -9 {worker.process.pid}"),
            keep("command", Call("fetch", page=999, words=9_000)),
            *([f"Page {page}. " * 30, Call("fetch", page=page, words=200)] for page in range(12)),
            Call("write", file_path="notes.txt", content="last"),
            worker.dying_before(Call("grep", pattern="^page 999", path=".backstay")),
            keep("archive", "done"),
        ]
    )
    assert (worker.run(), worker.run()) == (None, None)
    outcome = worker.run()

    assert outcome["ending"] == "done"
    assert provider.refusals == []
    last = len(provider.script) - 1
    assert provider.served == [*range(last), last - 1, last]
    [[before, after]] = worker.killed_at
    assert before == after
    assert "Summary of the earlier work" in json.dumps(after)
    assert "exists already" in kept["blind"]
    assert "outcome is unknown" in kept["command"]
    assert "page 999" in kept["archive"]
    assert (worker.files / "log").read_text() == "x\n"
    assert (worker.files / "notes.txt").read_text() == "last"
    assert worker.sql("app.db", "SELECT * FROM paid") == [("ann",)]
    # Every request is in the ledger once. The one that was cut off counts at its worst case.
    assert outcome["requests"] == len(provider.exchanges)
    assert provider.bill <= Decimal(outcome["usd"])
    steps = worker.sql("dbos.db", "SELECT output FROM operation_outputs WHERE output NOT NULL")
    recorded = b"".join(b64decode(output) for (output,) in steps)
    assert b"notes.txt" in recorded
    assert SECRET.encode() not in recorded


@pytest.mark.slow
def test_a_budget_holds_across_a_kill_and_its_notice_is_replayed(provider, worker):
    def turn(page):
        def answer(body):
            if not worker.killed_at and "of the budget is left" in json.dumps(
                body["messages"][:-1]
            ):
                return worker.dying_before("unheard")(body)
            return ["thinking aloud " * 80, Call("fetch", page=page, words=5)]

        return answer

    provider.play(map(turn, range(60)))
    assert worker.run("0.15") is None
    assert worker.run("0.15")["ending"] == "budget_exceeded"
    assert Decimal("0.08") < provider.bill <= Decimal("0.15")
    assert provider.served == sorted(set(provider.served))


@pytest.mark.slow
def test_a_loop_is_counted_through_a_kill_and_a_sub_agent_is_not_run_again(provider, worker):
    def first(body):
        is_child = "Another agent has handed" in json.dumps(body["system"])
        return "the child's answer" if is_child else Call("task", prompt="look around")

    provider.play([first, *[Call("ls")] * 5, worker.dying_before(Call("ls")), *[Call("ls")] * 9])
    assert worker.run() is None
    assert worker.run()["ending"] == "stuck_loop"
    [[before, after]] = worker.killed_at
    assert before == after
    assert json.dumps(after).count("You are repeating yourself") == 2
    assert provider.served == [0, 0, 1, 2, 3, 4, 5, 6, 6, 7]


@pytest.fixture
def dbos(tmp_path):
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    DBOS(config={"name": "test", "system_database_url": f"sqlite:///{tmp_path}/dbos.db"})
    yield DBOS, DBOSDurability
    DBOS.destroy(destroy_registry=True)


def test_what_cannot_be_replayed_is_refused_before_any_request(dbos):
    DBOS, DBOSDurability = dbos
    model = ScriptedModel([Call("write", file_path="a", content="b"), "done"])
    for capability in (Approvals(), ArtifactWorkspace(), OutputGuard(lambda output: True)):
        with pytest.raises(NotReplayable, match=f"{type(capability).__name__}.*use .*Durable"):
            create_deep_agent(model, name="a", capabilities=[capability, DBOSDurability()])
        with pytest.raises(UserError, match="Durable"):
            Agent(model, name="a", capabilities=[capability, DBOSDurability()])

    class Sandboxed(DBOSDurability):  # as Temporal describes itself
        engine_spec = replace(DBOSDurability.engine_spec, thread_wakeable_loop=False)

    with pytest.raises(NotReplayable, match="reaches its store"):
        create_deep_agent(model, name="a", capabilities=[Sandboxed()])

    agent = create_deep_agent(model, name="deep", capabilities=[DBOSDurability()])
    tracking = CostTracking()
    plain = Agent(ScriptedModel(["hi"]), name="plain", capabilities=[tracking, DBOSDurability()])
    in_memory = DBOS.workflow(name="deep")(lambda: agent.run_sync("go").output)
    without_files = DBOS.workflow(name="plain")(lambda: plain.run_sync("go").output)
    DBOS.launch()

    with pytest.raises(NotReplayable, match="LocalBackend"):
        in_memory()
    assert model.played == []
    assert agent.run_sync("go").output == "done"  # outside a workflow nothing is recovered
    assert (without_files(), tracking.spend().requests) == ("hi", 1)
