"""Handlers, which answer while the run waits."""

import asyncio

import pytest

from backstay import (
    Approvals,
    Decision,
    NobodyToAsk,
)
from backstay.store import requests
from backstay.testing import Call
from tests.approvals.support import TO_BOB, build
from tests.support.helpers import results


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (True, "sent to bob"),
        (False, "Denied by handler"),
        ("Too late.", "Reason: Too late."),
        (Decision("approved", "alice", args={"to": "ann"}), "sent to ann"),
    ],
)
async def test_a_handler_answers_inline(local, mail, durable, answer, told):
    asked = []

    def handler(request):
        asked.append(request.args)
        return answer

    approvals = Approvals(["mail"], handler=handler)
    agent = build(durable and local, [TO_BOB], mail, approvals=approvals)
    for _ in range(2):
        result = await agent.run("go", run_id="r")
        assert told in results(result)[0]
        assert (b"changed the arguments" in result.all_messages_json()) == ("ann" in told)
    assert asked == [{"to": "bob"}] * (1 if durable else 2)


async def test_a_waiting_handler_yields_to_an_answer_from_elsewhere(local, mail):
    async def handler(request):
        await local.approve(request.id, by="alice")
        await asyncio.Event().wait()

    agent = build(local, [TO_BOB], mail, approvals=Approvals(["mail"], handler=handler))
    assert results(await agent.run("go", run_id="r")) == ["sent to bob"]


async def test_a_handler_that_comes_second_loses(local, mail, caplog):
    async def handler(request):
        local.write_sync(requests.decide, request.id, Decision("denied", "alice"))
        return True

    await build(local, [TO_BOB], mail, approvals=Approvals(["mail"], handler=handler)).run("go")
    assert (mail.sent, "was already denied by alice" in caplog.text) == ([], True)


@pytest.mark.parametrize("durable", [False, True])
async def test_a_silent_handler_runs_out_of_time(local, mail, durable):
    async def handler(request):
        await asyncio.Event().wait()

    approvals = Approvals(["mail"], handler=handler, expires_after=0.01)
    result = await build(durable and local, [TO_BOB], mail, approvals=approvals).run("go")
    assert ("in time" in results(result)[0], mail.sent) == (True, [])


async def test_with_nobody_to_ask_the_call_does_not_run(mail):
    with pytest.raises(NobodyToAsk, match="handler"):
        await build(None, [TO_BOB], mail).run("go")
    assert mail.sent == []


async def test_rules_and_handlers_of_several_combine(local, mail):
    agent = build(local, [TO_BOB, Call("ls"), Call("ask_user", question="Sure?")], mail)
    added = Approvals(["ls"], handler=lambda request: "No.")
    result = await agent.run("go", capabilities=[added])
    assert [told.endswith("No.") for told in results(result)] == [True] * 3
