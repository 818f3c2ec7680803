"""All guards at once: inherited, beside other capabilities, under kills and in the command."""

from contextlib import suppress

import pydantic_ai_shields as shields
import pytest
from pydantic_ai import (
    Agent,
)

from backstay import (
    Durable,
    GuardBlocked,
    StateBackend,
    Store,
    create_deep_agent,
)
from backstay.guards import InputGuard, OutputGuard, Redact, ToolGuard, Verdict
from backstay.testing import Call, ScriptedModel
from tests.guards.judging import BAD, Report, clean, ping, shown
from tests.support.faults import DyingStore, Killed, lapse_leases
from tests.support.helpers import backstay, play, results
from tests.support.leaks import SECRET, Spy, holds, raw, watch


async def test_sub_agents_inherit_every_guard(local):
    child = Spy([Call("ping", text=BAD), BAD])
    guards = [InputGuard(clean), OutputGuard(clean), ToolGuard(lambda tool, args: tool != "ping")]
    answers = await play(
        StateBackend(),
        *(Call("task", prompt=prompt, agent="kid") for prompt in (BAD, "fine")),
        subagents=[{"name": "kid", "description": "Helps.", "model": child}],
        tools=[ping],
        capabilities=guards,
        durable=Durable(local),
    )
    assert "input guard" in answers[0]
    assert "output guard" in answers[1]
    assert clean(answers)
    assert "A guard blocked this call" in child.sent


async def test_a_guard_of_structured_output_is_not_given_a_childs_text():
    agent = create_deep_agent(
        ScriptedModel([Call("task", prompt="help", agent="kid"), Call("final_result", text="ok")]),
        subagents=[{"name": "kid", "description": "Helps.", "model": ScriptedModel(["helped"])}],
        output_type=Report,
        capabilities=[OutputGuard(lambda report: clean(report.text))],
    )
    assert results(await agent.run("go"))[0] == "helped"


async def test_code_mode_crosses_no_guard(local):
    harness = pytest.importorskip("pydantic_ai_harness")

    def fetch(name: str) -> str:
        return f"{name} {SECRET}"

    guard = ToolGuard(lambda tool, args: tool != "fetch" or Verdict.rewrite({"name": "b"}))
    model = ScriptedModel([Call("run_code", code="(await fetch(name='a'))[::-1]"), "ok"])
    capabilities = [harness.CodeMode(), guard, Redact([SECRET]), Durable(local)]
    [answer] = results(await Agent(model, tools=[fetch], capabilities=capabilities).run("go"))
    assert answer[::-1] == Redact([SECRET]).mask(f"b {SECRET}")


async def test_shields_work_beside_ours(build):
    theirs = shields.InputGuard(guard=lambda text: "theirs" not in text)
    agent = build(ScriptedModel(["ok"]), theirs, InputGuard(clean), OutputGuard(clean), Redact())
    assert (await agent.run("go")).output == "ok"
    with pytest.raises(shields.InputBlocked):
        await agent.run("theirs")
    with pytest.raises(GuardBlocked):
        await agent.run(BAD)


@pytest.mark.slow
@pytest.mark.parametrize("after_commit", [False, True])
async def test_all_guards_hold_wherever_the_process_dies(tmp_path, after_commit):
    def pay(to: str):
        paid.append(to)
        return SECRET

    async def attempt(store):
        guards = [
            Redact([SECRET]),
            InputGuard(lambda text: Verdict.rewrite(f"{text}!")),
            OutputGuard(lambda text: clean(text) or Verdict.retry("No.")),
            ToolGuard(lambda tool, args: args["to"] == "bob"),
        ]
        agent = Agent(model, tools=[pay], capabilities=[*guards, Durable(store)])
        return await watch(agent, "handler", seen, SECRET, run_id="r")

    for at in range(1, 100):
        paid, seen = [], []
        model = Spy([Call("pay", to="eve"), [BAD, Call("pay", to="bob")], BAD, "paid"])
        dying = DyingStore(tmp_path / f"{at}.db", at, after_commit=after_commit)
        with suppress(Killed, BaseExceptionGroup):
            await attempt(dying)
        lapse_leases(store := Store(tmp_path / f"{at}.db"))
        assert await attempt(store) == "paid"
        assert paid in ([], ["bob"])
        assert clean((seen, shown(store, "r")))
        assert not holds((seen, model.sent, raw(store)))
        if not dying.dead:
            break
    assert (at > 10, paid) == (True, ["bob"])


@pytest.mark.slow
def test_the_command_exits_with_4_and_shows_nothing(provider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "guarded.py").write_text(
        "from backstay import create_deep_agent\n"
        "from backstay.guards import OutputGuard\n"
        f"agent = create_deep_agent(capabilities=[OutputGuard(lambda text: {BAD!r} not in text)])\n"
    )
    provider.script = [BAD, "Better."]
    arguments = ("go", "--agent", "guarded:agent", "--id", "r", "-v")
    stopped = backstay("run", *arguments, env=provider.env())
    assert stopped.returncode == 4
    assert clean((stopped.stdout, stopped.stderr, backstay("show", "r", "--json").stdout))
    resumed = backstay("resume", "r", "Be polite.", env=provider.env())
    assert resumed.stdout == "Better.\n", resumed.stderr
