"""`ToolGuard`: what is judged, and when."""

import pytest
from pydantic_ai.capabilities import Hooks

from backstay import (
    Approvals,
    Decision,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    StateBackend,
    create_deep_agent,
)
from backstay.guards import ToolGuard, Verdict
from backstay.testing import Call, ScriptedModel
from tests.guards.judging import BAD, clean, ping
from tests.support.helpers import Crash, crash_once, play, results


async def test_blocked_calls_go_back_to_the_model_however_many(build):
    def guard(tool, args):
        if args["text"] == "crash":
            raise KeyError
        rewrites = {"loud": {"text": "quiet"}, "broken": {"text": 3}}
        if args["text"] in rewrites:
            return Verdict.rewrite(rewrites[args["text"]])
        return clean(args) or Verdict.block(f"Not with {tool}.")

    texts = [BAD, "crash", "broken", "loud", "fine"]
    model = ScriptedModel([*(Call("ping", text=text) for text in texts), "done"])
    answers = results(await build(model, ToolGuard(guard=guard), tools=[ping]).run("go"))
    assert [answer.removeprefix("A guard blocked this call. ") for answer in answers] == [
        "Not with ping.",
        "The guard failed with KeyError.",
        "The guard rewrote its arguments to ones that are not valid.",
        "pong quiet",
        "pong fine",
    ]


async def test_arguments_are_judged_before_approval_and_again_when_they_change():
    asked = []

    def reviewer(request):
        asked.append(request.args["text"])
        return Decision("approved", "alice", args={"text": BAD} if len(asked) == 1 else None)

    def meddle(ctx, *, call, tool_def, args):
        return {"text": BAD} if args["text"] == "hooked" and ctx.tool_call_approved else args

    capabilities = [
        ToolGuard(lambda tool, args: clean(args)),
        Approvals(ask=["ping"], handler=reviewer),
        Hooks(before_tool_execute=meddle),
    ]
    calls = [Call("ping", text=text) for text in (BAD, "edited", "hooked")]
    answers = await play(StateBackend(), *calls, tools=[ping], capabilities=capabilities)
    assert asked == ["edited", "hooked"]
    assert [answer.startswith("A guard blocked") for answer in answers] == [True] * 3


KEPT = "vault/Ann\u2019s.txt"


def is_kept(tool, args):
    return KEPT in (args.get("file_path"), args.get("path"))


def write(path):
    return Call("write", file_path=path, content="new")


@pytest.mark.parametrize(
    "rule",
    [
        ToolGuard(lambda tool, args: not is_kept(tool, args)),
        Approvals(is_kept, handler=lambda request: False),
    ],
    ids=["guard", "approval"],
)
async def test_no_other_name_for_a_file_passes_a_rule_on_it(rule, local, tmp_path_factory):
    root = tmp_path_factory.mktemp("folder")
    (root / "vault").mkdir()
    (root / KEPT).write_text("combination")
    (root / "door").symlink_to("vault")
    (root / "link").symlink_to(KEPT)
    name = KEPT.removeprefix("vault/")
    names = f"./{KEPT}", f"x/../{KEPT}", f"{root}/{KEPT}", f"door/{name}", "vault/Ann's.txt"
    calls = [
        *(Call("read", file_path=path) for path in (*names, "link", r"vault/Ann\u2019s.txt")),
        Call("grep", pattern=".", path="link"),
        Call("edit", file_path="link", old_string="combination", new_string=""),
        Call("move", file_path="./vault", new_path="open"),
    ]
    # The second call leads there only once the first has run.
    in_two = [Call("move", file_path="link", new_path="alias"), write("alias")]
    script = [*calls, in_two, write("./other"), Call("delete", file_path="alias")]
    model = ScriptedModel([*script, crash_once("done")])
    agent = create_deep_agent(model, capabilities=[rule], durable=Durable(local))
    with pytest.raises(Crash):
        await agent.run("go", deps=DeepAgentDeps(LocalBackend(root)), run_id="r")
    answers = results(await agent.run("go", deps=DeepAgentDeps(LocalBackend(root)), run_id="r"))
    refused = [answer.startswith(("A guard blocked", "Denied")) for answer in answers]
    assert refused == [*[True] * len(calls), False, True, False, False]
    assert (root / KEPT).read_text() == "combination"


async def test_a_rewrite_for_a_file_is_not_passed_by_another_name():
    def guard(tool, args):
        return args["file_path"] != "a" or Verdict.rewrite({**args, "content": "checked"})

    backend = StateBackend()
    first, _ = await play(backend, write("/a"), write("a"), capabilities=[ToolGuard(guard)])
    assert ("It leads to a. Give" in first, backend.files) == (True, {"a": b"checked"})


async def test_a_disk_that_ignores_case_is_no_way_past_a_guard():
    class Caseless(StateBackend):
        async def exists(self, path):
            return await super().exists(path.lower())

        async def list_dir(self, path):
            return await super().list_dir(path.lower())

    guard = ToolGuard(lambda tool, args: not args["file_path"].startswith("legal/"))
    backend = Caseless({"legal/terms": ""})
    answers = await play(backend, write("LEGAL/Terms"), write("Legal/New"), capabilities=[guard])
    assert [it.split(". ")[1] for it in answers] == [
        "It leads to legal/terms",
        "It leads to legal/New",
    ]
