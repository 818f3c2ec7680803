"""`backstay export`, and `backstay.testing.replay`."""

import json
from contextlib import suppress

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ModelRetry, ToolReturn
from pydantic_ai.capabilities import Hooks

from backstay import (
    Approvals,
    CostTracking,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    RunPaused,
    Store,
    SubAgent,
    Verify,
    WaitFor,
    create_deep_agent,
)
from backstay.guards import OutputGuard, Redact, Verdict
from backstay.testing import Call, InvalidExport, Recording, ReplayMismatch, ScriptedModel, replay
from tests.looking.support import PRICED, build, edit, page, said, write
from tests.store.test_formats import specimen
from tests.support import leaks
from tests.support import specimen as old_runs
from tests.support.helpers import Crash

TOKEN = "ghp_" + "a1B2c3D4e5" * 3 + "f6G7h8"


def today(**options):
    """An agent as an application has it, where no key is set."""
    return create_deep_agent(PRICED, defer_model_check=True, **options)


@pytest.fixture
def export(local, tmp_path):
    def export(run_id="r", store=local):
        said(store, "export", run_id, "--out", tmp_path / "run.jsonl")
        return tmp_path / "run.jsonl"

    return export


async def mismatch(*given, **options):
    with pytest.raises(ReplayMismatch) as caught:
        await replay(*given, **options)
    return caught.value.step, caught.value.recorded, caught.value.now


class Total(BaseModel):
    eur: int


async def test_a_run_replays_with_recorded_or_real_tools(local, export):
    prices, calls = {"tea": 3, "jam": 5}, []

    def price(item: str):
        calls.append(item)
        if item not in prices:
            raise ModelRetry("No such item.")
        return ToolReturn({"eur": prices[item]}, content="From the list.")

    script = [[Call("price", item="tea"), Call("price", item="?")], Call("price", wrong=1)]
    script += [Call("task", prompt="jam", agent="buyer"), Call("final_result", eur=8)]
    tasks = {"jam": [Call("price", item="jam"), "5"]}
    options = {"tools": [price], "output_type": Total}
    kinds = [SubAgent("buyer", "Buys.")]
    await build(local, script, tasks=tasks, subagents=kinds, **options).run("Sum.", run_id="r")
    file, before = export(), leaks.raw(local, without="backstay_commits")
    agent = today(
        subagents=[SubAgent("buyer", "Buys.", model="openai:gpt-4o")],
        durable=Durable(local),
        cost_tracking=CostTracking("0.0001", account="team", store=local),
        **options,
    )
    calls.clear()
    assert ((await replay(agent, file)).output, calls) == (Total(eur=8), [])
    assert (await replay(agent, file, tools="real")).output == Total(eur=8)
    assert sorted(calls) == ["?", "jam", "tea"]
    prices["jam"] = 6
    step, recorded, now = await mismatch(agent, file, tools="real")
    assert (step, recorded[:10], now[:10]) == (1, '{"eur": 5}', '{"eur": 6}')
    assert leaks.raw(local, without="backstay_commits") == before


async def test_changes_in_the_agents_code_are_found_without_running_a_tool(local, export):
    def pay(amount: int) -> str:
        return f"paid {amount}"

    script = [Call("page", n=1), Call("pay", amount=5), Call("pay", amount=500), "Paid."]
    asks = Approvals(ask=lambda _, args: args.get("amount", 0) > 100, handler=lambda _: "Too much.")
    await build(local, script, tools=[page, pay], capabilities=[asks]).run("go", run_id="r")
    file = export()

    def changed(*capabilities, tools=(page, pay)):
        return today(tools=list(tools), capabilities=list(capabilities))

    assert (await replay(changed(asks), file)).output == "Paid."
    step, recorded, now = await mismatch(changed(), file, tools="real")
    assert (step, "Too much." in recorded, now) == (3, True, "it is run")
    assert (await mismatch(changed(Approvals(ask=["pay"])), file))[:2] == (2, "it did not wait")
    step, recorded, now = await mismatch(changed(asks, tools=[page]), file)
    assert (step, recorded, "is not run" in now) == (2, "paid 5", True)
    shouts = Hooks(after_tool_execute=lambda ctx, *, result, **_: result.replace("paid", "PAID"))
    assert await mismatch(changed(asks, shouts), file) == (2, "paid 5", "PAID 5")
    strict = changed(asks)

    @strict.output_validator
    def refuse(text):
        raise ModelRetry("Give the amount.")

    step, recorded, now = await mismatch(strict, file)
    assert (step, recorded, "Give the amount." in now) == (4, "it is done", True)
    polite = changed(asks)
    polite.output_validator(lambda text: f"{text} Thanks.")
    assert await mismatch(polite, file) == (4, "Paid.", "Paid. Thanks.")


async def test_file_tools_replay_in_another_folder_and_a_check_from_the_file(
    local, export, tmp_path
):
    def folder(name, text):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(text)
        return DeepAgentDeps(LocalBackend(tmp_path / name))

    async def is_fixed(ctx):
        return await ctx.workspace.exists("b.txt")

    script = [Call("read", file_path=f"{tmp_path}/then/a.txt"), edit("a.txt", "two", "2"), "Early."]
    agent = build(local, [*script, write("b.txt", "x"), "Done."], capabilities=[Verify(is_fixed)])
    await agent.run("go", run_id="r", deps=folder("then", "one\ntwo\n"))
    file, agent = export(), today(capabilities=[Verify(is_fixed)])
    assert Recording.load(file).check["passed"]
    assert (await replay(agent, file)).output == "Done."
    await replay(agent, file, tools="real", deps=folder("now", "one\ntwo\n"))
    assert (tmp_path / "now" / "a.txt").read_text() == "one\n2\n"
    with pytest.raises(
        ReplayMismatch, match=r"(?s)step 1, in the result of `read .*\n-.*one\n\+.*uno"
    ):
        await replay(agent, file, tools="real", deps=folder("other", "uno\ntwo\n"))


async def test_an_export_is_masked_and_replays_under_another_key(local, export, monkeypatch):
    def login() -> dict:
        return {"note": f"use {TOKEN} or {leaks.SECRET}", "password": "hunter2-Xq9!z"}

    def agent(**options):
        return build(local, [Call("login"), f"Used {TOKEN}"], tools=[login], **options)

    monkeypatch.setenv("SOME_API_KEY", leaks.SECRET)
    await agent().run(f"Log in with {TOKEN}", run_id="bare")
    await agent(capabilities=[Redact([leaks.SECRET])]).run("Log in", run_id="masked")
    for run_id in ("bare", "masked"):
        text = (file := export(run_id)).read_text()
        assert not any(
            leaks.holds(text, secret) for secret in (TOKEN, leaks.SECRET, "hunter2-Xq9!z")
        )
        for capabilities in ([], [Redact([leaks.SECRET], key="another")]):
            assert await replay(today(tools=[login], capabilities=capabilities), file, tools="real")


async def test_a_long_run_with_a_message_replays_on_a_plain_agent_too(local, export):
    async def late(_):
        await local.say("r", "One more thing.", by="ann")
        return "First."

    script = [*(Call("page", n=n) for n in range(12)), late, "Second."]
    await build(local, script, tools=[page], window=4_000).run("go", run_id="r")
    assert "Folded" in said(local, "show", "r")
    for agent in (today(tools=[page]), Agent(tools=[page])):
        assert (await replay(agent, export(), tools="real")).output == "Second."


async def test_a_run_that_did_not_finish_replays_as_far_as_it_got(local, export):
    is_broken = [True]

    def send() -> str:
        if is_broken:
            raise Crash("down")
        return "sent"

    asks, script = [Approvals(ask=["send"])], [Call("page", n=1), Call("send")]
    for run_id, capabilities in [("waits", asks), ("failed", [])]:
        options = {"tools": [page, send], "capabilities": capabilities}
        with suppress(Crash, RunPaused):
            await build(local, script, **options).run("go", run_id=run_id)
        for tools in ("recorded", "real"):
            assert await replay(today(**options), export(run_id), tools=tools) is None
    is_broken.clear()
    found = await mismatch(today(**options), export("failed"), tools="real")
    assert found == (2, "(raised) down", "sent")


@pytest.mark.parametrize("output_type", [str, Total])
async def test_answers_that_a_guard_withheld_replay_without_their_text(local, export, output_type):
    guard = OutputGuard(lambda it: Verdict.retry("No.") if "666" in str(it) else Verdict.allow())
    script = ["666", "8"] if output_type is str else [Call("final_result", eur=n) for n in (666, 8)]
    options = {"capabilities": [guard], "output_type": output_type}
    result = await build(local, script, **options).run("go", run_id="r")
    assert "666" not in str([(step.calls, step.text) for step in Recording.load(export()).steps])
    assert (await replay(today(**options), export())).output == result.output


async def test_a_signal_is_part_of_a_replay_and_of_a_fork(local, export):
    def wait():
        raise WaitFor("paid")

    agent = build(local, [Call("wait"), "Done."], tools=[wait])
    await local.signal("paid", {"eur": 8})
    await agent.run("go", run_id="r")
    assert Recording.load(export()).steps[0].calls[0].result == '{"eur": 8}'
    assert await replay(agent, export(), tools="real")
    await local.fork("r", at=1, id="b")
    assert (await agent.run("go", run_id="b")).output == "Done."


async def test_a_run_of_format_1_is_exported(export, tmp_path):
    file = export("finished", Store(specimen(1, tmp_path)))
    assert (
        await replay(old_runs.agent(Store(), "finished", []), file, tools="real")
    ).output == "Done."


async def test_a_file_is_read_as_people_save_it_and_a_bad_one_is_refused(local, export):
    model = ScriptedModel([Call("page", n=1), "Done é."])
    await create_deep_agent(model, tools=[page], durable=Durable(local)).run("go", run_id="r")
    file = export()
    text, good = file.read_text(), Recording.load(file)
    assert (good.prompt, good.output, good.steps[0].calls[0].result) == ("go", "Done é.", page(1))
    for newline, encoding in [("\r\n", "utf-8-sig"), ("\r", "utf-16")]:
        file.write_text(text, encoding, newline=newline)
        assert Recording.load(file) == good
    head, first, second, end = text.splitlines()

    def with_(line, **changes):
        return json.dumps(json.loads(line) | changes)

    for lines, cause in [
        ([], "is empty"),
        (["\0\1\2"], "not text|not JSON"),
        (['{"messages": []}'], "first line lacks"),
        (["[" * 100_000], "Line 1 is not JSON"),
        ([with_(head, version=2)], "version is 2"),
        ([head, first, second], "cut short"),
        ([head, first, second[:50]], "Line 3 is not JSON"),
        ([head, first, end], "should have 4 lines"),
        ([head, second, first, end], "Step 1 of run 'r' is not in place"),
        ([head, first, head, end], "out of order"),
        ([with_(head, history=[{"kind": "x"}]), first, second, end], "Line 1 is damaged"),
        ([head, with_(first, responses=[{"parts": 3}]), second, end], "Line 2 is damaged"),
        (
            [head, first.replace('"records": []', '"records": [{}]'), second, end],
            "Line 2 is damaged",
        ),
    ]:
        file.write_text("\n".join(lines))
        with pytest.raises(InvalidExport, match=cause):
            await replay(today(), file)
    with pytest.raises(InvalidExport, match="No such file"):
        Recording.load(file.parent / "none")
