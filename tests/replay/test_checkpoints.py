"""A run that leaps to a checkpoint must be the run that full replay gives."""

import random
from dataclasses import dataclass

import pytest
from pydantic_ai import ModelRetry, RunContext, Tool, ToolReturn
from pydantic_ai.capabilities import AbstractCapability, Caching
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelRequest
from pydantic_core import to_jsonable_python

from backstay import (
    Approvals,
    ArtifactWorkspace,
    ContextManagerCapability,
    CostTracking,
    Durable,
    Session,
    SkipOldEvents,
    Store,
    StuckLoopDetection,
    create_deep_agent,
)
from backstay.core import limits
from backstay.guards import InputGuard, OutputGuard, Redact, ToolGuard, Verdict
from backstay.store import checkpoints
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import Crash, command, crash_once, drain
from tests.support.leaks import SECRET, holds, watch

pytestmark = pytest.mark.anyio

KINDS = ["plain", "guarded", "shared", "unprompted"]
CLOCKS = {"timestamp", "request_timestamp", "duration"}


@pytest.fixture(autouse=True)
def _frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(limits, "CHECKPOINT_STEPS", 4)


@dataclass
class Witness(AbstractCapability):
    """Notes the steps that are gone through, and keeps a count of its own."""

    checkpointed = ("count",)

    def __post_init__(self):
        self.steps, self.count = [], 0

    def for_subagent(self, ctx):
        return None

    async def before_model_request(self, ctx, request_context):
        self.steps.append(ctx.run_step)
        self.count += 1
        return request_context


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if key not in CLOCKS}
    return list(map(comparable, value)) if isinstance(value, list) else value


def plain(messages):
    return comparable(ModelMessagesTypeAdapter.dump_python(messages, mode="json"))


def random_turn(chance, n):
    calls = [
        Call("fetch", n=n, size="no number"),
        Call("write", file_path=f"{n}.txt", content=f"text {n}"),
        Call("read", file_path=f"{n - 1}.txt"),
        Call("todo", steps=[{"text": f"step {n}", "status": "doing"}]),
        Call("task", prompt="Help."),
        Call("pay", n=n),
        Call("unknown"),
        *(Call("odd", how=how, n=n) for how in ("retry", "fail", "attach", "enqueue", "mail")),
        f"Psst, {n}.",
    ]
    page = Call("fetch", n=n, size=chance.choice([10, 3_000, 5_000, 5_000, 9_000]))
    return [page, *chance.sample(calls, chance.randint(0, 2))]


def random_script(seed):
    chance = random.Random(seed)
    script = [Call("fetch", n=0, size=10), *(random_turn(chance, n) for n in range(1, 11))]
    at = chance.randrange(1, 9)
    script[1] += ["Psst.", *(Call("odd", how=how, n=1) for how in ("mail", "post", "enqueue"))]
    script[10] += [Call("odd", how="enqueue", n=10)]
    script[at:at] = [Call("odd", how="retry", n=0)] * 4  # a loop, which a checkpoint may cut in two
    return [*script, Call("odd", how="look", n=0), Call("ls"), "Done."], chance.randrange(6, 16)


def guards(asked):
    """What an input guard lets pass is on record, so it is not asked about that again."""

    def on_input(text):
        asked.append(text)
        return Verdict.rewrite(f"{text} Checked.") if "Aside" in text else True

    return [
        InputGuard(on_input),
        OutputGuard(lambda text: "Psst" not in text),
        ToolGuard(lambda tool, args: tool != "write" or "3" not in args["content"]),
        Redact([SECRET], pii=True, reveal=["pay"]),
    ]


async def attempt(store, script, history, kind):
    ran, sent, witness = [], [], Witness()
    alice = store.workspace("w", actor="alice")
    stack, options = [], {"message_history": history}
    prompt, aside = "Go.", "Aside."
    if kind == "guarded":
        stack, prompt, aside = [*guards(ran), SkipOldEvents()], f"Use {SECRET}", f"Aside {SECRET}"
        options |= {"event_stream_handler": drain, "instructions": f"Know {SECRET}"}
    elif kind == "shared":
        stack, options = [ArtifactWorkspace()], {"deps": await Session.start(alice, thread="t")}
    elif kind == "unprompted":
        asking = ModelRequest.user_text_prompt(prompt)
        prompt, options = None, {"message_history": [*(history or ()), asking]}

    def fetch(n: int, size: int) -> str:
        ran.append(n)
        return random.Random(n).randbytes(size // 2).hex()

    def pay(n: int) -> dict:
        ran.append(n)
        return {"paid": n}

    async def odd(ctx: RunContext, how: str, n: int):
        ran.append(how)
        if how == "retry":
            raise ModelRetry("Again.")
        if how == "fail":
            raise ToolFailed("No.")
        if how == "enqueue":
            ctx.enqueue(aside)
        if how == "mail":
            await store.say("run", f"Mail {n} for ann{n}@example.org.", by="ann")
        if how == "post":
            await alice.post("t", f"Post {n}.")
            await alice.write("plan.md", f"Plan {n}.")
        said = f"{ctx.run_step} {ctx.retries} {ctx.usage.requests}"
        return ToolReturn(said, content="Attached. " * n**2 if how == "attach" else None)

    def noting(turn):
        return lambda messages: (
            sent.append(plain(messages)) or (turn(messages) if callable(turn) else turn)
        )

    tasks = {"Help.": ["Helped."]}
    agent = create_deep_agent(
        ScriptedModel(list(map(noting, script)), tasks=tasks, model="anthropic:claude-sonnet-4-6"),
        system_prompt="Be brief.",
        tools=[fetch, pay, odd],
        capabilities=[witness, *stack, Approvals("pay", handler=lambda it: it.args["n"] % 2 == 0)],
        context_manager=ContextManagerCapability(
            6_000, keep_steps=2, summary_model=ScriptedModel(["Summary."])
        ),
        eviction_token_limit=1_500,
        stuck_loop_detection=StuckLoopDetection(warn_after=2),
        cost_tracking=CostTracking(5),
        durable=Durable(store),
    )
    result = await agent.run(prompt, run_id="run", **options)
    thread = await alice.thread("t")
    return witness.steps, {
        "ran": sorted(map(str, ran)),
        "sent": sent,
        "count": witness.count,
        "output": result.output,
        "usage": result.usage,
        "history": plain(result.all_messages()),
        "new": plain(result.new_messages()),
        "conversation": plain(result.conversation.messages),
        "folds": comparable(to_jsonable_python(result.compactions)),
        "thread": (thread.seen, thread.history and plain(await options["deps"].messages())),
    }


def forget_checkpoints(store):
    store.write_sync(lambda tx: tx.execute("DELETE FROM backstay_checkpoints"))


def checkpoint_of(store):
    key = store.read_sync(lambda tx: tx.value("SELECT key FROM backstay_checkpoints"))
    return store.read_sync(checkpoints.load, "run", key)


@pytest.mark.parametrize(
    ("seed", "kind"),
    [
        pytest.param(
            n, KINDS[n // 2 % 4], marks=() if n in (0, 3, 4, 7) else pytest.mark.exhaustive
        )
        for n in range(64)
    ],
)
async def test_a_leap_gives_what_full_replay_gives(tmp_path, seed, kind):
    script, crash = random_script(seed)
    earlier = await create_deep_agent(ScriptedModel(["Hello."])).run("Hi.")
    earlier.response.provider_response_id = None
    history = earlier.all_messages() if seed % 2 else None
    store, twin = Store(tmp_path / "runs.db"), Store(tmp_path / "twin.db")
    await store.workspace("w", actor="alice").focus("t", ["plan.md"])
    with pytest.raises(Crash):
        await attempt(store, [*script[:crash], crash_once(None)], history, kind)
    store.backup(tmp_path / "twin.db")
    forget_checkpoints(twin)

    steps, leapt = await attempt(store, script, history, kind)
    all_steps, replayed = await attempt(twin, script, history, kind)
    assert leapt == replayed
    assert all_steps == list(range(1, len(script) + 1))
    assert steps[1] > 4
    assert leapt["folds"] or seed > 7  # a few of the other scripts stay too small to fold
    assert not holds((checkpoint_of(store), leapt))

    # Those that the second attempt added hold too, whether it leapt or not.
    steps, finished = await attempt(twin if seed % 2 else store, script, history, kind)
    assert finished == {**replayed, "ran": [], "sent": []}
    assert steps[1] > 12


def look(n: int) -> str:
    return f"page {n}"


async def resumed_steps(store, first=None, second=None, tool=look, **run_options):
    """The steps that a finished run of ten goes through when it is run again."""
    for options in (first or {}, second or first or {}):
        model = ScriptedModel([*(Call("look", n=n) for n in range(9)), "Done."])
        stack = [witness := Witness(), *options.get("capabilities", ())]
        agent = create_deep_agent(
            model, tools=[tool], durable=Durable(store), **{**options, "capabilities": stack}
        )
        assert (await agent.run("Go.", run_id="run", **run_options)).output == "Done."
    assert model.played == []
    return witness.steps


async def test_a_resumed_run_leaps_to_its_latest_checkpoint(store):
    assert await resumed_steps(store) == [1, 9, 10]


async def test_a_call_denied_just_before_a_checkpoint_gets_its_result_in_the_log(tmp_path):
    store = Store(tmp_path / "runs.db")
    alice = store.workspace("w", actor="alice")

    class Dying(Witness):
        checkpointed = ()

        async def before_node_run(self, ctx, *, node):
            if store.read_sync(lambda tx: tx.row("SELECT 1 FROM backstay_checkpoints")) and dies:
                raise dies.pop()
            return node

    dies = [Crash()]
    asking = Approvals("look", handler=lambda request: request.args["n"] < 3)
    agent = create_deep_agent(
        ScriptedModel([*(Call("look", n=n) for n in range(4)), "Done."]),
        tools=[look],
        capabilities=[witness := Dying(), ArtifactWorkspace(), asking],
        durable=Durable(store),
    )
    with pytest.raises(Crash):
        await agent.run("Go.", run_id="run", deps=await Session.start(alice, thread="t"))
    await agent.run("Go.", run_id="run", deps=await Session.start(alice, thread="t"))
    assert witness.steps == [1, 2, 3, 4, 1, 5]
    returned = [event.data["ok"] for event in await alice.events() if event.kind == "tool.returned"]
    assert returned == [True, True, True, False]


async def test_a_busy_first_step_only_delays_the_leap(tmp_path):
    def busy(ctx: RunContext, n: int) -> None:
        if n == 0:
            ctx.enqueue("Aside.")

    steps = await resumed_steps(Store(tmp_path / "runs.db"), tool=Tool(busy, name="look"))
    assert steps == [1, 2, 9, 10]


@pytest.mark.parametrize("how", ["events", "text", "iter"])
async def test_a_stream_may_do_without_old_events(tmp_path, how):
    for _ in range(2):
        model = ScriptedModel([*(Call("look", n=n) for n in range(9)), "Done."])
        stack = [witness := Witness(), SkipOldEvents()]
        agent = create_deep_agent(model, tools=[look], durable=Durable(tmp_path / "runs.db"))
        assert await watch(agent, how, [], run_id="run", capabilities=stack) == "Done."
    assert (witness.steps, model.played) == ([1, 9, 10], [])


_COMMANDED = []


def commanded():
    """It fails once, at its last step."""
    last = "Done." if _COMMANDED else crash_once(None)
    _COMMANDED.append(witness := Witness())
    writes = (Call("write", file_path=f"{n}.txt", content="hi") for n in range(9))
    return create_deep_agent(ScriptedModel([*writes, last]), capabilities=[witness])


@pytest.mark.parametrize(("first", "second"), [(["-v"], []), (["--review"], ["-v"])])
def test_the_command_leaps_whether_it_shows_progress_or_not(tmp_path, first, second):
    _COMMANDED.clear()
    (tmp_path / "AGENTS.md").write_text("Be brief.")
    given = "--id", "a", "--dir", str(tmp_path), "--agent", f"{__name__}:commanded"
    assert command("run", "Go.", *given, *first).exit_code == 1
    assert command("resume", "a", *second).stdout.startswith("Done.")
    assert _COMMANDED[1].steps == [1, 9, 10]


class Unknown(AbstractCapability):
    pass


class Subclass(StuckLoopDetection):
    pass


@pytest.mark.parametrize(
    "options",
    [
        {"first": {"capabilities": [Unknown()]}},
        {"first": {"capabilities": [Subclass()]}},
        {"second": {"capabilities": [Unknown()]}},
        {"second": {"instructions": "Be brief."}},
        {
            "first": {"capabilities": [Redact()]},
            "second": {"capabilities": [Redact(["page 2"])]},
        },
        {"tool": Tool(look, durable=False)},
        {"tool": Tool(look, args_validator=lambda ctx, n: None)},
        {"tool": Tool(look, prepare=lambda ctx, tool: None if ctx.run_step == 3 else tool)},
        {"event_stream_handler": drain},
    ],
    ids=lambda options: next(iter(options)),
)
async def test_a_run_that_might_come_out_otherwise_is_replayed_in_full(tmp_path, options):
    assert await resumed_steps(Store(tmp_path / "runs.db"), **options) == list(range(1, 11))


async def test_caching_is_no_reason_to_replay_in_full(local):
    assert await resumed_steps(local, {"capabilities": [Caching()]}) == [1, 9, 10]


async def test_the_log_says_once_why_a_run_has_no_checkpoints(local, caplog):
    await resumed_steps(local, {"capabilities": [Unknown()]})
    assert caplog.text.count("the capability Unknown has no `checkpointed`") == 2  # two attempts


@pytest.mark.parametrize("protocol", ["anthropic", "openai", "responses"])
@pytest.mark.parametrize("how", ["plainly", "streaming"])
async def test_what_real_clients_return_can_be_checkpointed(provider, protocol, local, how):
    provider.script = [*(["Next.", Call("look", n=n)] for n in range(4)), "Done."]
    for _ in range(2):
        stack = [witness := Witness(), SkipOldEvents(), Redact(pii=True)]
        agent = create_deep_agent(
            provider.model(protocol), tools=[look], capabilities=stack, durable=Durable(local)
        )
        handler = drain if how == "streaming" else None
        await agent.run("Go.", run_id="run", event_stream_handler=handler)
    assert witness.steps == [1, 5]
