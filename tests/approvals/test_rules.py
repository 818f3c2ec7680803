"""Which calls need approval."""

import pytest
from pydantic_ai import Tool
from pydantic_ai.exceptions import UserError
from pydantic_ai.toolsets import FunctionToolset

from backstay import (
    Approvals,
    Durable,
    SubAgent,
    create_deep_agent,
)
from backstay.testing import Call, ScriptedModel
from tests.approvals.support import TO_BOB, build, paused
from tests.support.helpers import Crash, crash_once, results


async def test_an_approval_is_for_one_call(local, mail):
    agent = build(local, [[TO_BOB, TO_BOB], TO_BOB], mail)
    first, second = await paused(agent)
    await local.approve(first.id, by="alice")
    assert (await paused(agent), mail.sent) == ([second], [])
    await local.approve(second.id, by="alice")
    [third] = await paused(agent)
    assert (third.step, mail.sent) == (2, ["bob", "bob"])


async def test_a_rule_sees_validated_arguments(local, mail):
    async def rule(tool, args):
        return args["copies"] > 5

    turns = [TO_BOB, Call("mail", to="all", copies="9")]
    [request] = await paused(build(local, turns, mail, approvals=Approvals(rule)))
    assert (request.args["to"], mail.sent) == ("all", ["bob"])


@pytest.mark.parametrize("later", [[Approvals()], []])
async def test_a_denial_stands_though_the_rule_is_gone(local, mail, later):
    [request] = await paused(build(local, [TO_BOB], mail))
    await local.deny(request.id, by="alice")
    model = ScriptedModel([TO_BOB, "done"])
    agent = create_deep_agent(model, tools=[mail], capabilities=later, durable=Durable(local))
    assert "Denied by alice" in results(await agent.run("go", run_id="r"))[0]
    assert mail.sent == []


async def test_a_new_rule_does_not_ask_about_the_past(local, mail):
    turns = [TO_BOB, Call("ls"), crash_once("done")]
    with pytest.raises(Crash):
        await build(local, turns, mail, approvals=Approvals()).run("go", run_id="r")
    assert (await build(local, turns, mail).run("go", run_id="r")).output == "done"
    assert (mail.sent, await local.requests("r")) == (["bob"], [])


@pytest.mark.parametrize("options", [{"ask": [print]}, {"expires_after": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Approvals(**options)


@pytest.mark.parametrize(
    ("name", "said"), [("email", "mean 'mail'"), ("bash", "'bash'"), ("db_*", "no tool")]
)
async def test_a_name_that_fits_no_tool_stops_the_run_before_any_call(mail, name, said):
    with pytest.raises(UserError, match=said):
        await build(None, [TO_BOB], mail, approvals=Approvals([name])).run("go")
    assert not mail.sent


async def test_a_name_is_the_one_that_the_model_sees(mail):
    with pytest.raises(UserError, match="mean 'my_mail'"):
        await build(None, [], toolsets=[FunctionToolset([mail]).prefixed("my")]).run("go")


async def test_a_name_may_be_that_of_a_hidden_tool_or_of_a_childs(mail):
    later = Tool(lambda: "", name="later", prepare=lambda ctx, tool: None)
    turns = [[Call("task", prompt="Mail", agent="post"), Call("task", prompt="Idle")], "done"]
    agent = create_deep_agent(
        ScriptedModel(turns, tasks={"Mail": [TO_BOB, "no"], "Idle": ["ok"]}),
        tools=[later],
        subagents=[SubAgent("post", "Mails.", tools=[mail])],
        capabilities=[Approvals(["mail", "later", "execute", "ls*"], handler=lambda _: False)],
    )
    assert (results(await agent.run("go")), mail.sent) == (["no", "ok"], [])
