"""A run, and so its approvals, belongs to the agent that began it."""

import pytest
from pydantic_ai import Agent

from backstay import Approvals, Durable, RunMismatch
from backstay.store import runs
from backstay.testing import Call, ScriptedModel
from tests.approvals.support import TO_BOB, build, paused


@pytest.mark.parametrize("name", ["billing", None])
async def test_another_agent_is_refused_and_the_run_still_waits(store, mail, name):
    [request] = await paused(build(store, [TO_BOB], mail, name="support"))
    await store.approve(request.id, by="alice")
    before = store.read_sync(runs.get, "r")
    with pytest.raises(RunMismatch, match=r"belongs to the agent 'support'.*name='support'"):
        await build(store, [TO_BOB], mail, name=name).run("go", run_id="r")
    assert (store.read_sync(runs.get, "r"), mail.sent) == (before, [])
    await build(store, [TO_BOB], mail, name="support", instructions="New.").run("go", run_id="r")
    assert mail.sent == ["bob"]


async def test_an_inferred_name_binds_nobody(local, mail):
    [request] = await paused(monday := build(local, [TO_BOB], mail))
    assert monday.name == "agent"
    await local.approve(request.id, by="alice")
    for tuesday in (build(local, [TO_BOB], mail, name=name) for name in (None, "support", None)):
        await tuesday.run("go", run_id="r")
    assert mail.sent == ["bob"]


async def test_a_plain_agent_does_not_get_the_result_of_another(local):
    def agent(name, tenant="default"):
        return Agent(ScriptedModel([name]), name=name, capabilities=[Durable(local, tenant=tenant)])

    await agent("support").run("go", run_id="r")
    with pytest.raises(RunMismatch, match="not to 'billing'"):
        await agent("billing").run("go", run_id="r")
    with pytest.raises(RunMismatch, match="another tenant"):
        await agent("billing", "acme").run("go", run_id="r")


async def test_a_paused_sub_agent_resumes_under_its_named_parent_only(local, mail):
    def agent(name):
        child = {"name": "clerk", "description": "Mails.", "model": ScriptedModel([TO_BOB, "ok"])}
        turns = [Call("task", prompt="Mail.", agent="clerk")]
        return build(local, turns, mail, name=name, subagents=[child], approvals=Approvals("mail"))

    [request] = await paused(agent("support"))
    await local.approve(request.id, by="alice")
    with pytest.raises(RunMismatch):
        await agent("billing").run("go", run_id="r")
    assert mail.sent == []
    await agent("support").run("go", run_id="r")
    assert mail.sent == ["bob"]


async def test_a_named_agent_does_not_take_an_unnamed_ones_approvals(local, mail):
    [request] = await paused(build(local, [TO_BOB], mail))
    await local.approve(request.id, by="alice")
    with pytest.raises(RunMismatch, match="name=None"):
        await build(local, [TO_BOB], mail, name="support").run("go", run_id="r")
    assert mail.sent == []
    await build(local, [TO_BOB], mail).run("go", run_id="r")
    assert mail.sent == ["bob"]
