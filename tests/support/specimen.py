"""Writes a store with a little of everything: `python -m tests.support.specimen FILE`.

Each store format keeps one in tests/fixtures, which every later release must open.
"""

import asyncio
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from backstay import (
    Approvals,
    ArtifactWorkspace,
    CostTracking,
    Durable,
    RunPaused,
    Session,
    Store,
    create_deep_agent,
)
from backstay.core.masking import NOTHING
from backstay.store import tokens
from backstay.testing import Call, ScriptedModel
from backstay.workspace import Edit
from backstay.workspace.disk import Node
from backstay.workspace.recording import Recorder

SCRIPTS = {
    "finished": [Call("report"), Call("task", prompt="Look around."), "Done."],
    "waiting": [
        [Call("write", file_path="draft.txt", content="Hello"), Call("report")],
        Call("send"),
        [Call("read", file_path="draft.txt"), Call("grep", pattern="needle", path=".backstay")],
        "Sent.",
    ],
    "long": [*(Call("page", number=number) for number in range(45)), Call("send"), "Read."],
    "turn": [Call("edit", file_path="plan.md", old_string="two", new_string="2"), "Edited.", "Ok."],
}


def agent(store, name, calls, *capabilities):
    """`calls` gets the name of each tool that really runs."""

    def report() -> str:
        calls.append("report")
        return "line\n" * 30_000 + "needle\n" + "line\n" * 30_000

    def page(number: int) -> str:
        calls.append("page")
        return f"Page {number}. " * 500

    def send() -> str:
        calls.append("send")
        return "sent"

    def step(reply):
        return lambda messages: "Seen." if "Look" in str(messages[0].parts[-1].content) else reply

    return create_deep_agent(
        ScriptedModel(list(map(step, SCRIPTS[name])), model="anthropic:claude-sonnet-4-6"),
        tools=[report, page, send],
        capabilities=[Approvals(ask=["send"]), *capabilities],
        cost_tracking=CostTracking(budget_usd=50, account="team", store=store),
        durable=Durable(store),
    )


async def fill(store):
    for name in ("finished", "waiting", "long"):
        with suppress(RunPaused):
            await agent(store, name, []).run("go", run_id=name)
    change = Node("file", data=b"old\n"), Node("file", data=b"new\n")
    Recorder(store, "finished", "/project", b"").log({"/project/a.txt": change}, NOTHING)

    alice = store.workspace("launch", actor="alice", tenant="acme")
    await alice.write("plan.md", "one\ntwo\nthree\n")
    await alice.write("logo.png", b"\x89PNG\0")
    session = await Session.start(alice, thread="t1", focus=["plan.md"])
    await agent(store, "turn", [], ArtifactWorkspace()).run("go", deps=session, run_id="turn")
    await session.workspace.propose(Edit("plan.md", "three", "3"), rationale="Shorter.")
    await alice.post("t1", "Unread")
    await store.write(tokens.issue, "alice", tenant="acme")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder, "store.db"))
        asyncio.run(fill(store))
        store.backup(sys.argv[1])
