"""Redact in a run: nothing reaches the model, the store, a stream, a log or an error."""

import logging
import traceback
from base64 import b64encode
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, TypeAdapter, computed_field
from pydantic_ai import Agent, BinaryContent, ModelRetry, RunContext, ToolReturn
from pydantic_ai.capabilities import Hooks
from pydantic_ai.messages import CustomEvent, PartDeltaEvent, ThinkingPart, ToolCallPart

from backstay import (
    Approvals,
    ArtifactWorkspace,
    ContextManagerCapability,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    RunMismatch,
    RunPaused,
    Session,
    StateBackend,
    Store,
    create_deep_agent,
)
from backstay.guards import Redact, ToolGuard
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import Crash, backstay, crash_once, play, python, results, wait_until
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

MAIL = "carol.danvers@example.org"
CONFIG = f"host = db\npassword = {SECRET}\nport = 1\n"
HIDDEN = Redact([SECRET]).mask(SECRET)


@pytest.fixture
def local(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("local") / "runs.db")


@pytest.fixture(params=[Agent, create_deep_agent])
def build(request):
    return request.param


def guard(**options):
    return [Redact([SECRET], pii=True, **options)]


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "change",
    [
        Call("write", file_path="c.ini", content=f"host = db\npassword = {HIDDEN}\nport = 2\n"),
        Call(
            "edit",
            file_path="c.ini",
            old_string=f"{HIDDEN}\nport = 1",
            new_string=f"{HIDDEN}\nport = 2",
        ),
    ],
    ids=["write", "edit"],
)
async def test_a_rewritten_file_keeps_its_secret(tmp_path, change, encoding):
    def saved(text):
        return text.replace("\n", "\r\n").encode(encoding)

    (tmp_path / "c.ini").write_bytes(saved(CONFIG))
    read = Call("read", file_path="c.ini")
    assert not holds(await play(LocalBackend(tmp_path), read, change, capabilities=guard()))
    assert (tmp_path / "c.ini").read_bytes() == saved(CONFIG.replace("port = 1", "port = 2"))


async def test_another_tool_cannot_write_a_placeholder_over_a_secret():
    def save(path: str, text: str):
        pytest.fail("it ran")

    call = Call("save", path="c.ini", text=HIDDEN)
    [answer] = await play(StateBackend(), call, tools=[save], capabilities=guard())
    assert "may not be given" in answer


async def test_file_tools_neither_move_nor_show_nor_damage_a_secret(tmp_path):
    (tmp_path / "c.ini").write_text(CONFIG)
    (tmp_path / "other.ini").write_text("a")
    answers = await play(
        LocalBackend(tmp_path, commands=True),
        Call("read", file_path="c.ini", offset=2, column=15),
        Call("grep", pattern="password = Zq7"),
        Call("grep", pattern="password = [^Z]"),
        Call("edit", file_path="c.ini", old_string="Zq7", new_string="Zq7 "),
        Call("edit", file_path="c.ini", old_string="secret", new_string="x y"),
        Call("edit", file_path="other.ini", old_string="a", new_string=HIDDEN),
        Call("write", file_path="new.ini", content=HIDDEN),
        Call("execute", command=f"echo '{HIDDEN}' > c.ini"),
        Call("execute", command="base64 c.ini"),
        capabilities=guard(),
    )
    assert not holds(answers)
    assert answers[1:3] == ["No matches.", f"c.ini:2: password = {HIDDEN}"]
    assert "[REDACTED:secret:" in answers[-1]
    files = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert files == {"c.ini": CONFIG, "other.ini": "a"}


async def test_an_artifact_keeps_its_secret(local):
    ws = local.workspace("w", actor="alice")
    await ws.write("c.ini", CONFIG)
    model = Spy(
        [
            Call("edit", file_path="c.ini", old_string=f"= {HIDDEN}", new_string=f": {HIDDEN}"),
            Call("read", file_path="c.ini"),
            Call("write", file_path="c.ini", content=f"key: {HIDDEN}\n"),
            "done",
        ]
    )
    agent = Agent(model, capabilities=[ArtifactWorkspace(), *guard()])
    await agent.run("go", deps=await Session.start(ws, thread="t", focus=["c.ini"]))
    assert f"password : {SECRET}" in (await ws.read("c.ini", version=2)).text
    assert (await ws.read("c.ini")).text == f"key: {SECRET}\n"
    assert not holds(model.sent)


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


async def test_a_sub_agent_knows_the_same_placeholders(tmp_path, local):
    (tmp_path / "c.ini").write_text(CONFIG)
    rewrite = Call("write", file_path="c.ini", content=HIDDEN)
    child = Spy([Call("read", file_path="c.ini"), rewrite, f"Kept {SECRET}"])
    answers = await play(
        LocalBackend(tmp_path),
        Call("task", prompt=f"Keep only {HIDDEN}", agent="tidy"),
        subagents=[{"name": "tidy", "description": "Tidies.", "model": child}],
        capabilities=guard(),
        durable=Durable(local),
    )
    assert (answers, (tmp_path / "c.ini").read_text()) == ([f"Kept {HIDDEN}"], SECRET)
    assert not holds(child.sent)
    assert not holds(raw(local, without="backstay_folder"))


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


URL = "url = postgres://app:Xk29dj@db/app\n"


async def test_no_change_may_take_a_secret_out_of_what_it_is_known_by(tmp_path):
    (tmp_path / ".env").write_text(URL)
    [hidden] = placeholders(Redact().mask(URL))
    answers = await play(
        LocalBackend(tmp_path),
        Call("read", file_path=".env"),
        Call("write", file_path=".env", content=f"password = {hidden}\n"),
        Call("edit", file_path=".env", old_string="postgres://", new_string=""),
        Call("edit", file_path=".env", old_string="postgres:", new_string="mysql:"),
        Call("read", file_path=".env"),
        capabilities=[Redact()],
    )
    assert not holds(answers, "Xk29dj")
    assert (tmp_path / ".env").read_text() == URL.replace("postgres", "mysql")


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


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
async def test_a_key_of_many_lines_moves_no_line_and_survives_a_rewrite(tmp_path, ending):
    body = "Qm4x8Lz1Tb7Rk2Vw9Hd5Np3Jc6Fy0Sg1\n" * 3
    text = f"-----BEGIN PRIVATE KEY-----\n{body}-----END PRIVATE KEY-----\nsix\n"
    (tmp_path / "k").write_text(text, newline=ending)

    def rewrite(messages):
        shown = messages[-1].parts[0].content
        return Call("write", file_path="k", content=shown.replace("six", "6"))

    answers = await play(
        LocalBackend(tmp_path),
        Call("grep", pattern="six"),
        Call("read", file_path="k", offset=6),
        Call("read", file_path="k"),
        rewrite,
        capabilities=[Redact()],
    )
    assert [answer.strip() for answer in answers[:2]] == ["k:6: six", "six"]
    assert not holds(answers, body)
    assert (tmp_path / "k").read_bytes().decode() == text.replace("six", "6").replace("\n", ending)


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
