"""`Redact` in a run: nothing reaches the model, the store, a stream, a log or an error."""

import logging
import traceback
from base64 import b64encode
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, TypeAdapter, computed_field
from pydantic_ai import Agent, BinaryContent, ModelRetry, RunContext, ToolReturn
from pydantic_ai.capabilities import Hooks
from pydantic_ai.messages import CustomEvent, PartDeltaEvent, ThinkingPart

from backstay import (
    ContextManagerCapability,
    DeepAgentDeps,
    Durable,
    RunMismatch,
    StateBackend,
    Store,
    create_deep_agent,
)
from backstay.guards import Redact
from backstay.testing import Call, ScriptedModel
from tests.guards.hiding import CONFIG, HIDDEN, MAIL, guard
from tests.support.helpers import Crash, backstay, crash_once, python, results, wait_until
from tests.support.leaks import (
    SECRET,
    STREAMINGS,
    Spy,
    dripping,
    holds,
    placeholders,
    raw,
    watch,
)
from tests.support.wire import Thought


class Account(BaseModel):
    owner: str
    age: int = 3

    @computed_field
    def token(self) -> str:
        return SECRET


@dataclass
class Row:
    cells: tuple


@dataclass
class Said(CustomEvent):
    text: str = ""


async def everything(ctx: RunContext) -> ToolReturn:
    """Uses the key Zq7/xW+p2 Lm9&Tr4=Vb8kHs1."""
    logging.getLogger("app").warning("using %s", SECRET, exc_info=ValueError(SECRET))
    ctx.enqueue(f"queued {SECRET}")
    await ctx.emit(Said(text=SECRET))
    value = {SECRET: [Account(owner=MAIL), Row((1, {"card": 4111111111111111}))], "id": SECRET}
    attached = BinaryContent(SECRET.encode(), media_type="text/plain")
    return ToolReturn(value, content=[SECRET, attached], metadata={"raw": SECRET})


def refuses():
    raise ModelRetry(f"bad {SECRET}")


def invalid():
    return TypeAdapter(int).validate_python(SECRET * 9)


@pytest.mark.parametrize("build", [Agent, create_deep_agent])
@pytest.mark.parametrize("durable", [False, True])
async def test_nothing_gets_out(build, durable, local, caplog):
    calls = [Call("everything"), Call("refuses"), Call("invalid")]
    model, seen = Spy([[ThinkingPart(SECRET), *calls], f"It is {SECRET}."]), []
    late = Hooks(
        before_model_request=lambda ctx, it: (ctx.run_step == 2 and ctx.enqueue(MAIL), it)[1]
    )
    capabilities = [late, *guard(), *[Durable(local)] * durable]
    agent = build(
        model, tools=[everything, refuses, invalid], instructions=SECRET, capabilities=capabilities
    )
    output = await watch(agent, "events", seen, [f"Use {SECRET}", MAIL])
    assert output == f"It is {HIDDEN}."
    history = seen[-1].result.all_messages()
    conversation = seen[-1].result.conversation.messages
    for place in (model.sent, seen, history, conversation, caplog.text, raw(local)):
        assert [value for value in (SECRET, MAIL, "4111111111111111") if holds(place, value)] == []
    assert f"using {HIDDEN}" in caplog.text
    assert "'age': 3" in repr(results(history)[0][HIDDEN][0])


def test_structure_is_kept_and_the_original_is_not_changed():
    class User(BaseModel):
        mail: str

    given = {"users": [User(mail=MAIL)], "row": Row((1.5, None, b"\xff" + SECRET.encode()))}
    [redact] = guard()
    assert redact.mask(given) == {
        "users": [User(mail=redact.mask(MAIL))],
        "row": Row((1.5, None, b"\xff" + HIDDEN.encode())),
    }
    assert given["users"][0].mail == MAIL
    clean = {"a": [User(mail="none")]}
    assert redact.mask(clean) is clean


class Stubborn(Exception):
    def __str__(self):
        return f"always {SECRET}"


@pytest.mark.parametrize(
    "error", [KeyError(SECRET), OSError(2, "gone", SECRET), Stubborn()], ids=lambda e: type(e)
)
async def test_errors_are_masked_with_their_causes(error, local):
    def fail():
        raise ValueError(f"outer {SECRET}") from error

    capabilities = [*guard(), Durable(local)]
    agent = Agent(ScriptedModel([Call("fail")]), tools=[fail], capabilities=capabilities)
    with pytest.raises(ValueError, match="outer") as raised:
        await agent.run("go")
    assert not holds("".join(traceback.format_exception(raised.value)))
    assert not holds(raw(local))


@pytest.mark.parametrize("how", STREAMINGS)
async def test_a_value_split_across_chunks_is_caught(how, local):
    filler, seen = "word " * 80, []
    text = f"{filler}{SECRET} and 4111 1111 1111 1111 {filler}{MAIL}"
    agent = create_deep_agent(dripping(text, 7), capabilities=guard(), durable=Durable(local))
    assert await watch(agent, how, seen) == guard()[0].mask(text)
    deltas = "".join(e.delta.content_delta for e in seen if isinstance(e, PartDeltaEvent))
    assert not any(holds((seen, deltas, raw(local)), v) for v in (SECRET, MAIL, "4111 1111"))
    assert len(seen) > 5, "it still streams"


@pytest.mark.parametrize("late", [0, 1])
async def test_either_redact_or_durable_may_be_given_to_the_run(late, local):
    both = [*guard(), Durable(local)]
    for_run, model = both.pop(late), Spy([Call("refuses"), SECRET])
    await Agent(model, tools=[refuses], capabilities=both).run(SECRET, capabilities=[for_run])
    assert not holds((model.sent, raw(local)))


async def test_a_cancelled_stream_keeps_back_half_a_secret():
    text = "word " * 40 + f"{SECRET} " * 40
    async with Agent(dripping(text), capabilities=guard()).run_stream("go") as result:
        async for so_far in result.stream_text(debounce_by=None):
            if HIDDEN in so_far:
                await result.cancel()
                break
    assert 0 < result.response.text.count(HIDDEN) < 40
    assert "Zq" not in repr((result.response, result.all_messages()))


async def test_real_clients_accept_a_masked_stream_and_it_is_billed(provider, protocol, local):
    def echo(text: str):
        return SECRET

    thought = [Thought("Let me see.")] * (protocol == "anthropic")
    provider.script = [[*thought, f"Trying {SECRET}", Call("echo", text=SECRET)], "Done."]
    agent = create_deep_agent(
        provider.model(protocol), tools=[echo], capabilities=guard(), durable=Durable(local)
    )
    seen = []
    assert await watch(agent, "events", seen, SECRET) == "Done."
    assert (provider.refusals, seen[-1].result.usage.cost > 0) == ([], True)
    assert not holds(([exchange.body for exchange in provider.exchanges], seen, raw(local)))


async def test_placeholders_survive_a_resume_and_the_archive_is_masked(store):
    def dump(page: int):
        return f"{page} {MAIL} {SECRET}\n" + "line of a log\n" * 2500

    script = [*(Call("dump", page=page) for page in range(4)), crash_once("done")]

    def agent():
        return create_deep_agent(
            Spy(script),
            tools=[dump],
            capabilities=guard(),
            durable=Durable(store),
            eviction_token_limit=3000,
            context_manager=ContextManagerCapability(context_window=12_000),
        )

    first, second = agent(), agent()
    with pytest.raises(Crash):
        await first.run(f"{MAIL} {SECRET}", run_id="r")
    await store.say("r", f"also {SECRET}", by="alice")
    await second.run(f"{MAIL} {SECRET}", run_id="r")
    assert placeholders(first.model.sent) == placeholders(second.model.sent)
    assert f"also {HIDDEN}" in second.model.sent
    stored = raw(store)
    assert ".backstay/" in second.model.sent
    assert not holds((stored, first.model.sent, second.model.sent))
    assert MAIL not in stored


async def test_what_must_be_recorded_exactly_is_encrypted(local):
    read = []

    async def peek(ctx):
        read.append(await ctx.workspace.read_bytes("/c.ini"))

    script = [Call("edit", file_path="c.ini", old_string="1\n", new_string="2\n"), crash_once("ok")]

    async def attempt(**options):
        backend = StateBackend()
        await backend.write_bytes("/c.ini", CONFIG.encode())
        capabilities = [Hooks(before_run=peek), *guard(**options)]
        agent = create_deep_agent(
            ScriptedModel(script), capabilities=capabilities, durable=Durable(local)
        )
        await agent.run("go", run_id="r", deps=DeepAgentDeps(backend))
        return await backend.read_bytes("/c.ini")

    with pytest.raises(Crash):
        await attempt()
    with pytest.raises(RunMismatch, match="BACKSTAY_REDACT_KEY"):
        await attempt(key="another")
    assert await attempt() == CONFIG.replace("port = 1", "port = 2").encode()
    assert read == [CONFIG.encode()] * 2
    assert not holds(raw(local))
    assert not holds(raw(local), b64encode(CONFIG.encode()).decode())


@pytest.mark.slow
def test_the_command_masks_its_keys(provider, tmp_path, monkeypatch):
    key = "a1b2c3d4e5f6g7h8i9j0-not-of-a-known-format"
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text(f"OTHER_API_KEY={key}\nuses ollama\n")
    (tmp_path / "spec.yaml").write_text(f"instructions: Never say {key}\n")
    provider.script = [Call("grep", pattern="API_KEY|ollama", path=".env"), "Done."]
    env = provider.env() | {"OTHER_API_KEY": key, "LOCAL_API_KEY": "ollama"}
    done = backstay("run", f"Find {key}", "--spec", "spec.yaml", "-v", env=env)
    assert (done.returncode, done.stdout) == (0, "Done.\n")
    sent = repr([exchange.body for exchange in provider.exchanges])
    assert "OTHER_API_KEY=[REDACTED:secret:" in sent
    assert "uses ollama" in sent
    assert not holds((sent, done.stderr, raw(Store())), key)


@pytest.mark.slow
def test_a_killed_command_resumes_and_shows_a_masked_diff(provider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.ini").write_text(CONFIG)
    provider.script = [
        Call("read", file_path="c.ini"),
        Call("execute", command="touch busy; while [ -e busy ]; do sleep 0.05; done"),
        Call("write", file_path="c.ini", content=f"key = {HIDDEN}\n"),
        "Done.",
    ]
    env = provider.env() | {"OTHER_API_KEY": SECRET}
    arguments = ("run", f"Keep {SECRET}", "--id", "r", "--allow-all")
    with python("-m", "backstay", *arguments, env=env) as process:
        wait_until((tmp_path / "busy").exists)
        process.kill()
        process.wait()
        (tmp_path / "busy").unlink()
    assert backstay("resume", "r", f"Only {SECRET}", env=env).stdout == "Done.\n"
    assert (tmp_path / "c.ini").read_text() == f"key = {SECRET}\n"
    assert f"-password = {HIDDEN}" in (diff := backstay("diff", "r").stdout)
    sent = [exchange.body for exchange in provider.exchanges]
    assert not holds((diff, sent, raw(Store(), without="backstay_folder")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_an_attachment_is_masked_however_it_was_saved(encoding):
    attached = BinaryContent(f"é {SECRET}\r\n".encode(encoding), media_type="text/plain")
    assert Redact([SECRET]).mask(attached).data.decode(encoding) == f"é {HIDDEN}\r\n"
