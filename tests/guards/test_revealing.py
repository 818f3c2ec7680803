"""Which tools get the real value of a placeholder."""

import pytest
from pydantic_ai import Agent
from pydantic_ai.messages import ToolCallPart

from backstay import (
    Approvals,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    RunPaused,
    StateBackend,
    create_deep_agent,
)
from backstay.guards import Redact, ToolGuard
from backstay.testing import Call, ScriptedModel
from tests.guards.hiding import MAIL, URL, guard
from tests.support.helpers import Crash, crash_once, play
from tests.support.leaks import (
    SECRET,
    holds,
    placeholders,
    raw,
)


async def test_only_allowed_tools_get_real_values_also_after_a_pause(store):
    got = []

    def lookup():
        return MAIL

    def send(to: list[str]):
        got.append(to)
        return f"sent to {to}"

    def post(text: str):
        got.append(text)

    script = [
        Call("lookup"),
        lambda messages: Call("post", text=" ".join(placeholders(messages))),
        lambda messages: Call("send", to=placeholders(messages)),
        "done",
    ]

    def run():
        capabilities = [Redact(), *guard(reveal=["send"]), Approvals(ask=["send"]), Durable(store)]
        agent = Agent(ScriptedModel(script), tools=[lookup, send, post], capabilities=capabilities)
        return agent.run(SECRET, run_id="r")

    with pytest.raises(RunPaused) as paused:
        await run()
    await store.approve(paused.value.requests[0].id, by="alice")
    await run()
    assert got == [guard()[0].mask(f"{SECRET} {MAIL}"), [SECRET, MAIL]]
    assert not any(holds(raw(store), value) for value in (SECRET, MAIL))


async def test_a_reviewers_edit_reaches_the_tool_exactly_and_not_the_store(store):
    got = []

    def login(key: str):
        got.append(key)

    agent = Agent(
        ScriptedModel([Call("login", key="?"), crash_once("done")]),
        tools=[login],
        capabilities=[*guard(), Approvals(ask=["login"]), Durable(store)],
    )
    with pytest.raises(RunPaused) as paused:
        await agent.run("go", run_id="r")
    await store.approve(paused.value.requests[0].id, args={"key": SECRET}, by="alice")
    assert not holds(raw(store))
    with pytest.raises(Crash):
        await agent.run("go", run_id="r")
    assert not holds((await agent.run("go", run_id="r")).all_messages())
    assert (got, holds(raw(store))) == ([SECRET], False)


async def test_an_allowed_tool_is_never_given_a_placeholder():
    def send(to: str):
        pytest.fail("it ran")

    unknown = Call("send", to="[REDACTED:email:0123456789]")
    [answer] = await play(
        StateBackend(), unknown, tools=[send], capabilities=guard(reveal=["send"])
    )
    assert "no known value" in answer


async def test_what_the_model_made_up_reaches_its_tool_but_not_the_store(tmp_path, local):
    args = f'{{"file_path": "t.py", "content": "x\\n{MAIL}"}}'
    await play(
        LocalBackend(tmp_path),
        ToolCallPart("write", args, "own"),
        Call("write", file_path="s.py", content=SECRET),
        capabilities=guard(),
        durable=Durable(local),
    )
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"t.py": f"x\n{MAIL}"}
    assert not holds(raw(local))


async def test_what_the_model_made_up_it_can_use_again_and_hand_to_a_child(tmp_path, local):
    shown = Redact().mask(URL)
    [hidden] = placeholders(shown)
    turns = [
        Call("write", file_path="a", content=URL),
        crash_once(Call("write", file_path="b", content=f"password = {hidden}\n")),
        Call("edit", file_path="a", old_string=f"{hidden}@db", new_string=f"{hidden}@host"),
        Call("task", prompt="Copy"),
        "done",
    ]
    model = ScriptedModel(
        turns, tasks={"Copy": [Call("write", file_path="c", content=shown), "ok"]}
    )

    async def attempt():
        agent = create_deep_agent(model, capabilities=[Redact()], durable=Durable(local))
        await agent.run("go", run_id="r", deps=DeepAgentDeps(LocalBackend(tmp_path)))

    with pytest.raises(Crash):
        await attempt()
    await attempt()
    files = [(tmp_path / name).read_text() for name in "abc"]
    assert files == [URL.replace("@db", "@host"), "password = Xk29dj\n", URL]


async def test_what_passes_for_a_secret_cannot_carry_anything_past_a_guard(tmp_path):
    def allowed(tool, args):
        return "touch" not in str(args) and "uv.lock" not in str(args)

    def query(sql: str):
        pytest.fail("it ran")

    answers = await play(
        LocalBackend(tmp_path, commands=True),
        Call("execute", command="echo db://a:$(touch${IFS}made)1@b"),
        Call("write", file_path="Bearer 1234567890/../uv.lock", content=""),
        Call("query", sql="db://a:1;touch@b"),
        Call("execute", command=f"echo {URL.strip()} > plain"),
        tools=[query],
        capabilities=[Redact(), ToolGuard(allowed)],
    )
    assert ["nothing was done" in answer for answer in answers] == [True, True, True, False]
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"plain": URL}


async def test_a_misspelt_name_is_pointed_out(build, caplog):
    def send_mail(to: str) -> str:
        return "sent"

    redact = Redact(reveal=["send_mail", "sendmail"])
    result = await build(ScriptedModel(["done"]), redact, tools=[send_mail]).run("go")
    assert result.output == "done"
    assert caplog.messages == [
        "Secrets are to be revealed to 'sendmail', but no tool has such a name. "
        "Did you mean 'send_mail'?"
    ]
