"""`create_deep_agent`, and users' capabilities on it."""

import asyncio
import json
from dataclasses import dataclass, field, replace

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ModelRetry, UsageLimitExceeded, UsageLimits
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, LocalWorkspace
from pydantic_ai.messages import TextPart
from pydantic_ai.models.test import TestModel
from pydantic_ai.toolsets import FunctionToolset

from backstay import DeepAgentDeps, Durable, LocalBackend, StateBackend, create_deep_agent
from backstay.testing import Call, ScriptedModel, ScriptExhausted
from tests.support.helpers import play, results

SAVE = Call("write", file_path="note.txt", content="hi")
LOAD = Call("read", file_path="note.txt")


@pytest.fixture(params=[False, True], ids=["plain", "durable"])
def durable(request):
    return request.param


@dataclass
class Trace(AbstractCapability):
    name: str
    log: list
    position: str | None = None

    def get_ordering(self):
        return CapabilityOrdering(position=self.position)

    async def wrap_run(self, ctx, *, handler):
        self.log.append(f"enter {self.name}")
        result = await handler()
        self.log.append(f"leave {self.name}")
        return result

    async def before_model_request(self, ctx, request_context):
        self.log.append(f"request {self.name}")
        return request_context

    async def after_model_request(self, ctx, *, request_context, response):
        self.log.append(f"response {self.name}")
        return response

    async def before_tool_execute(self, ctx, *, call, tool_def, args):
        self.log.append(f"call {self.name}")
        return args

    async def after_tool_execute(self, ctx, *, call, tool_def, args, result):
        self.log.append(f"result {self.name}")
        return result


async def test_a_hook_sees_each_result(durable):
    seen = []

    class Watch(AbstractCapability):
        async def after_tool_execute(self, ctx, *, call, tool_def, args, result):
            seen.append((call.tool_name, result))
            return result

    await play(StateBackend(), SAVE, LOAD, capabilities=[Watch()], durable=durable)
    assert seen == [("write", "Wrote 2 bytes to note.txt"), ("read", "hi")]


async def test_the_first_capability_is_outermost(durable):
    log = []
    await play(
        StateBackend(), SAVE, capabilities=[Trace("A", log), Trace("B", log)], durable=durable
    )
    step = "request A,request B,response B,response A"
    tool = "call A,call B,result B,result A"
    assert ",".join(log) == f"enter A,enter B,{step},{tool},{step},leave B,leave A"


async def test_a_declared_position_beats_the_order(durable):
    log = []
    capabilities = [Trace("A", log, "innermost"), Trace("B", log), Trace("C", log, "outermost")]
    await play(StateBackend(), capabilities=capabilities, durable=durable)
    assert log[:3] == ["enter C", "enter B", "enter A"]


async def test_hooks_rewrite_arguments_and_results(durable):
    class Rewrite(AbstractCapability):
        async def before_tool_validate(self, ctx, *, call, tool_def, args):
            return {"file_path": args["path"], "content": args["text"]}

        async def after_tool_validate(self, ctx, *, call, tool_def, args):
            return {**args, "file_path": f"out/{args['file_path']}"}

        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            return {**args, "content": args["content"].upper()}

        async def after_tool_execute(self, ctx, *, call, tool_def, args, result):
            return f"<{result}>"

    backend = StateBackend()
    call = Call("write", path="a", text="hi")
    said = await play(backend, call, capabilities=[Rewrite()], durable=durable)
    assert (said, backend.files) == (["<Wrote 2 bytes to out/a>"], {"out/a": b"HI"})


async def test_hooks_recover_from_errors(durable):
    class Recover(AbstractCapability):
        async def on_tool_validate_error(self, ctx, *, call, tool_def, args, error):
            return {"by": 0}

        async def on_tool_execute_error(self, ctx, *, call, tool_def, args, error):
            return type(error).__name__

    def divide(by: int) -> float:
        return 1 / by

    call = Call("divide", by="nought")
    said = await play(
        StateBackend(), call, tools=[divide], capabilities=[Recover()], durable=durable
    )
    assert said == ["ZeroDivisionError"]


async def test_a_hook_rewrites_the_response(durable):
    class Shout(AbstractCapability):
        async def after_model_request(self, ctx, *, request_context, response):
            return replace(response, parts=[TextPart(response.text.upper())])

    agent = create_deep_agent(ScriptedModel(["hi"]), capabilities=[Shout()], durable=durable)
    assert (await agent.run("go")).output == "HI"


async def test_a_capability_adds_instructions_and_tools_and_hides_ours(provider, durable):
    class Clock(AbstractCapability):
        def get_instructions(self):
            return "Mind the time."

        def get_toolset(self):
            def now() -> str:
                return "noon"

            return FunctionToolset([now])

        async def prepare_tools(self, ctx, tool_defs):
            return [tool for tool in tool_defs if tool.name not in ("write", "edit")]

    provider.script = [Call("now"), "done"]
    agent = create_deep_agent(
        provider.model(), instructions="Be brief.", capabilities=[Clock()], durable=durable
    )
    assert results(await agent.run("go")) == ["noon"]
    body = provider.exchanges[0].body
    offered = {tool["name"] for tool in body["tools"]}
    assert offered == {"now", "ls", "read", "glob", "grep", "todo", "task"}
    for instruction in ("Be brief.", "Mind the time.", "You work unattended"):
        assert instruction in json.dumps(body["system"])


async def test_for_run_keeps_concurrent_runs_apart(durable):
    @dataclass
    class Count(AbstractCapability):
        calls: list = field(default_factory=list)

        async def for_run(self, ctx):
            return Count()

        async def after_tool_execute(self, ctx, *, call, tool_def, args, result):
            self.calls.append(call)
            return len(self.calls)

    model = ScriptedModel([SAVE, LOAD, "done"])
    agent = create_deep_agent(model, capabilities=[Count()], durable=durable)
    runs = await asyncio.gather(*(agent.run("go", deps=DeepAgentDeps()) for _ in range(5)))
    assert [results(run) for run in runs] == [[1, 2]] * 5


async def test_five_refusals_in_a_row_do_not_end_the_run(durable):
    class Refuse(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            raise ModelRetry("Not now.")

    backend = StateBackend()
    said = await play(backend, *[SAVE] * 5, capabilities=[Refuse()], durable=durable)
    assert (said, backend.files) == (["Not now."] * 5, {})


async def test_unknown_tools_and_bad_arguments_go_back_to_the_model():
    said = await play(StateBackend(), *[Call("fly")] * 3, *[Call("read", offset=0)] * 3, SAVE)
    assert said[-1] == "Wrote 2 bytes to note.txt"


async def test_only_the_caller_limits_requests():
    script = [*(Call("write", file_path=f"{n}.txt", content="x") for n in range(55)), "done"]
    agent = create_deep_agent(ScriptedModel(script))
    assert (await agent.run("go")).usage.requests == 56
    with pytest.raises(UsageLimitExceeded):
        await agent.run("go", usage_limits=UsageLimits(request_limit=3))


async def test_agent_options_pass_through():
    class Verdict(BaseModel):
        ok: bool

    agent = create_deep_agent(TestModel(call_tools=[]), output_type=Verdict, name="judge")
    assert isinstance(agent, Agent)
    assert (agent.name, (await agent.run("go")).output) == ("judge", Verdict(ok=False))
    with pytest.raises(TypeError, match="no_such_option"):
        create_deep_agent("test", no_such_option=1)


async def test_a_users_tool_replaces_ours_of_the_same_name():
    def write(path: str) -> str:
        return f"mine: {path}"

    assert await play(StateBackend(), Call("write", path="a"), tools=[write]) == ["mine: a"]


@pytest.mark.parametrize("way", ["capability", "argument"])
async def test_a_workspace_can_come_from_pydantic_ai(tmp_path, durable, way):
    capabilities = [LocalWorkspace(tmp_path)] if way == "capability" else []
    options = {"workspace": LocalBackend(tmp_path)} if way == "argument" else {}
    agent = create_deep_agent(
        ScriptedModel([SAVE, "ok"]), capabilities=capabilities, durable=durable
    )
    await agent.run("go", **options)
    assert (tmp_path / "note.txt").read_text() == "hi"


async def test_instructions_and_tools_leave_room_under_2000_tokens(provider, tmp_path):
    provider.script = ["done"]
    deps = DeepAgentDeps(backend=LocalBackend(tmp_path, commands=True))
    await create_deep_agent(provider.model()).run("go", deps=deps)
    assert len(provider.exchanges[0].body["tools"]) == 11
    assert provider.exchanges[0].usage.input < 1_600


async def test_a_script_that_is_too_short_says_so():
    with pytest.raises(ScriptExhausted, match="has 1 turns"):
        await create_deep_agent(ScriptedModel([SAVE])).run("go")


async def test_a_tool_that_ends_just_after_its_run_is_cancelled_is_recorded(store):
    async def pay() -> str:
        run.cancel()
        await asyncio.sleep(0.2)
        return "receipt 7"

    model = ScriptedModel([Call("pay"), "done"])
    agent = create_deep_agent(model, tools=[pay], durable=Durable(store))
    run = asyncio.create_task(agent.run("go", run_id="r"))
    with pytest.raises(asyncio.CancelledError):
        await run
    assert results(await agent.run("go", run_id="r")) == ["receipt 7"]


async def test_a_folder_given_in_another_way_is_not_swapped_for_memory(tmp_path, durable):
    agent = create_deep_agent(ScriptedModel([SAVE, "done"]), durable=durable)
    await agent.run("go", deps=LocalBackend(tmp_path))
    assert (tmp_path / "note.txt").read_text() == "hi"
    with pytest.raises(TypeError, match="Give LocalBackend"):
        DeepAgentDeps(backend=tmp_path)
