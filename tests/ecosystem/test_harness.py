"""pydantic-ai-harness beside all our defaults. It needs pydantic-ai 2.81, so none is slow."""

import shutil
import subprocess

import pytest
from pydantic_ai.capabilities import LocalWorkspace

from backstay import (
    ContextManagerCapability,
    CostTracking,
    DeepAgentDeps,
    LocalBackend,
    StateBackend,
    StuckLoopError,
    create_deep_agent,
)
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import Crash, crash_once, missing, results

harness = pytest.importorskip("pydantic_ai_harness", reason="pydantic-ai-harness is optional")

SKILL = "---\nname: review\ndescription: Review a change.\n---\n\nCount the commas first.\n"

pytestmark = pytest.mark.parametrize("durable", [False, True])


def fetch(n: int) -> str:
    return f"page {n} " * 300


FILLER = [Call("fetch", n=n) for n in range(14)]


class Scene:
    """Plays `before` and `after`. A durable run crashes between them, and is built anew."""

    def __init__(self, durable, before, after=(), tasks=None):
        self.durable, self.shown = durable, []
        first, *rest = [*after, self._end]
        self.model = ScriptedModel(
            [*before, crash_once(first) if durable else first, *rest],
            tasks=tasks,
            model="anthropic:claude-sonnet-4-6",
        )

    def _end(self, messages):
        self.shown = messages
        return "done"

    async def run(self, capabilities, backend=None, run_id="r", between=lambda: None):
        def attempt():
            agent = create_deep_agent(
                self.model,
                tools=[fetch],
                capabilities=capabilities(),
                cost_tracking=CostTracking(5),
                context_manager=ContextManagerCapability(6_000),
                durable=self.durable,
            )
            deps = DeepAgentDeps(backend()) if backend else None
            return agent.run("go", run_id=run_id, deps=deps)

        if self.durable:
            with pytest.raises(Crash):
                await attempt()
            between()
        result = await attempt()
        played = self.model.played
        assert (result.output, len(played)) == ("done", len(set(played)) + self.durable)
        return result


@pytest.mark.parametrize("in_memory", [False, True])
async def test_a_loaded_skill_outlasts_folding_and_reaches_sub_agents(durable, in_memory, tmp_path):
    (tmp_path / "skills/review").mkdir(parents=True)
    (tmp_path / "skills/review/SKILL.md").write_text(SKILL)
    load = Call("load_capability", id="review")
    scene = Scene(
        durable,
        [load, *FILLER],
        [Call("task", prompt="help")],
        tasks={"help": [load, lambda messages: f"Has it: {'Count the commas' in str(messages)}"]},
    )
    await scene.run(
        lambda: [harness.Skills("skills")],
        lambda: (
            StateBackend({"skills/review/SKILL.md": SKILL}) if in_memory else LocalBackend(tmp_path)
        ),
    )
    assert "folded_steps" in str(scene.shown)
    assert results(scene.shown)[-1] == "Has it: True"
    assert "Count the commas" in str(scene.shown)


async def test_memory_is_written_once_and_shown_to_the_next_run(durable, tmp_path):
    from pydantic_ai_harness.memory import FileMemoryStore

    def run(scene, run_id):
        memory = lambda: [harness.Memory(FileMemoryStore("memory"))]  # noqa: E731
        return scene.run(memory, lambda: LocalBackend(tmp_path), run_id)

    await run(Scene(durable, [Call("write_memory", content="Ann likes tea.")], [Call("ls")]), "a")
    assert (tmp_path / "memory/main/MEMORY.md").read_text().count("Ann likes tea.") == 1

    later = Scene(durable, [Call("write_memory", content="Bo likes rum."), *FILLER], [Call("ls")])
    await run(later, "b")
    assert "folded_steps" in str(later.shown)
    assert str(later.shown).count("Ann likes tea.") == 1


async def test_code_mode_calls_our_tools_and_its_output_is_evicted(durable, tmp_path):
    writing = """
write(file_path="a.txt", content="one")
edit(file_path="a.txt", old_string="one", new_string="one two")
seen = await read(file_path="a.txt")
answer = await task(prompt="help")
"""
    scene = Scene(
        durable,
        [
            Call("run_code", code=writing),
            Call("run_code", code="[f'many words {n} ' for n in range(20_000)]"),
        ],
        [Call("run_code", code="[seen, answer, await grep(pattern='words 7 ', path='.backstay')]")],
        tasks={"help": [Call("run_code", code="await ls()"), "helped"]},
    )
    await scene.run(lambda: [harness.CodeMode()], lambda: LocalBackend(tmp_path))
    seen, answer, found = results(scene.shown)[-1]
    assert "one two" in seen
    assert (answer, scene.model.tasks["help"].played) == ("helped", [0, 1])
    assert ".backstay/" in found
    assert (tmp_path / "a.txt").read_text() == "one two"


async def test_code_replaces_a_file_only_after_an_earlier_step_has_read_it(durable, tmp_path):
    (tmp_path / "a.txt").write_text("old")
    code = "await read(file_path='a.txt')\nwrite(file_path='a.txt', content='new')"
    scene = Scene(durable, [Call("run_code", code=code)], [Call("run_code", code=code)])
    await scene.run(lambda: [harness.CodeMode()], lambda: LocalBackend(tmp_path))
    assert "exists already" in str(results(scene.shown)[0])
    assert (tmp_path / "a.txt").read_text() == "new"


async def test_a_loop_in_code_mode_is_stopped(durable):
    model = ScriptedModel([Call("run_code", code="await ls()")] * 9)
    agent = create_deep_agent(model, capabilities=[harness.CodeMode()], durable=durable)
    with pytest.raises(StuckLoopError):
        await agent.run("go")


async def test_files_and_commands_stay_in_a_bubblewrap_sandbox(durable, tmp_path):
    if not shutil.which("bwrap"):
        missing("bubblewrap is not installed")
    if subprocess.run(["bwrap", "--ro-bind", "/", "/", "--unshare-all", "true"]).returncode:
        pytest.skip("this machine allows no user namespaces")
    (inside := tmp_path / "inside").mkdir()
    scene = Scene(
        durable,
        [
            Call("write", file_path="a.txt", content="one\n"),
            Call("execute", command="echo two >> a.txt; touch ../outside"),
            Call("task", prompt="help"),
        ],
        [
            Call("edit", file_path="a.txt", old_string="two", new_string="2"),
            [
                Call("grep", pattern="three"),
                Call("glob", pattern="*"),
                Call("read", file_path="a.txt"),
            ],
        ],
        tasks={"help": [Call("execute", command="echo three >> a.txt; touch ../childs"), "ok"]},
    )
    await scene.run(lambda: [harness.BubblewrappedWorkspace(LocalWorkspace(inside))])
    assert (inside / "a.txt").read_text() == "one\n2\nthree\n"
    assert [path.name for path in tmp_path.iterdir()] == ["inside"]
    found, listed, read = results(scene.shown)[-3:]
    assert "three" in found
    assert "a.txt" in listed
    assert "three" in read
