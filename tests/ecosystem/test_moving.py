"""Coming from pydantic-deep and artifactr. The tests of the harness skip where it is missing."""

import json
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest
from pydantic_ai.capabilities import Thinking

from backstay import (
    Artifact,
    ArtifactWorkspace,
    DeepAgentDeps,
    Planning,
    StateBackend,
    create_deep_agent,
)
from backstay.cli.exits import UsageError
from backstay.runtime.run import capabilities_of_type
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import command, crash_once

HAS_HARNESS = find_spec("pydantic_ai_harness") is not None
with_harness = pytest.mark.skipif(not HAS_HARNESS, reason="pydantic-ai-harness is optional")

SCRIPT, REQUESTS = [], []


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (lambda: create_deep_agent(interrupt_on={"execute": True}), "interrupt_on: Add `Approvals"),
        (lambda: create_deep_agent(thinking="low", include_skills=True), r"(?s)Thinking.*Skills"),
        (lambda: create_deep_agent(spec={}, cost_budget_usd=5), "CostTracking"),
        (lambda: create_deep_agent(subagents=[{"preferred_mode": "async"}]), "in parallel"),
        (lambda: DeepAgentDeps(ask_user=input), r"Approvals\(handler="),
        (lambda: ArtifactWorkspace(types=[Artifact]), r"(?s)artifactr.*store\.workspace"),
        (lambda: ArtifactWorkspace([Artifact]), "types: "),
        (lambda: create_deep_agent(tool=[]), "unexpected keyword argument 'tool'"),
    ],
)
def test_an_option_of_theirs_gets_the_name_of_what_does_its_job(build, advice):
    with pytest.raises(TypeError, match=advice):
        build()


def test_your_own_deps_may_have_a_field_of_such_a_name():
    @dataclass
    class Deps(DeepAgentDeps):
        todos: tuple = ()

    assert deepcopy(Deps(backend=None, todos=("a",))).todos == ("a",)


def skill(name, body, description="Does a thing."):
    return f"---\nname: {name}\ndescription: {description}\n---\n\n{body}\n"


def agent(**options):
    def noting(turn):
        def play(messages):
            REQUESTS.append(str(messages))
            return turn(messages) if callable(turn) else turn

        return play

    return create_deep_agent(ScriptedModel(list(map(noting, [*SCRIPT, "done"]))), **options)


def agent_with_skills():
    return agent(spec={"capabilities": [{"Skills": "own"}]})


def run(files, *script, options=(), agent="agent"):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    SCRIPT[:], REQUESTS[:] = script, []
    return command("run", "go", "--id", "r", "--agent", f"{__name__}:{agent}", *options)


def load(name):
    return Call("load_capability", id=name)


@with_harness
def test_a_spec_names_the_harness_beside_ours_and_pydantic_ais():
    memory = {"Memory": {"max_lines": "50"}}
    named = [{"Skills": "skills"}, {"PrefixTools": {"prefix": "my", "capability": memory}}]
    SCRIPT[:] = load("review"), Call("my_write_memory", content="Tea.")
    built = agent(spec={"capabilities": [*named, "Planning", "Thinking"]})
    files = StateBackend({"skills/review/SKILL.md": skill("review", "Count the commas.")})
    result = built.run_sync("go", deps=DeepAgentDeps(files))
    assert "Count the commas." in REQUESTS[-1]
    assert "Unknown tool" not in str(result.all_messages())
    for kind in (Planning, Thinking):
        assert len(capabilities_of_type(built.root_capability, kind)) == 1


@with_harness
@pytest.mark.parametrize("name", ["GuardrailError", "DEFAULT_CONTEXT_WINDOW", "Skils"])
def test_a_name_that_is_no_capability_is_refused(name):
    Path("agent.json").write_text(json.dumps({"capabilities": [name]}))
    with pytest.raises(UsageError, match=f"Capability '{name}'"):
        command("run", "go", "--spec", "agent.json")


@with_harness
def test_a_sandbox_of_the_harness_cannot_be_reviewed():
    Path("agent.yaml").write_text("capabilities: [{SSHWorkspace: 127.0.0.1}]")
    with pytest.raises(UsageError, match="its own workspace"):
        command("run", "go", "--spec", "agent.yaml", "--review")


@with_harness
@pytest.mark.parametrize("options", [(), ("--review",)])
def test_the_command_finds_skills_up_to_the_top_of_the_repository(options):
    files = {
        ".git/HEAD": "",
        ".claude/skills/lint/SKILL.md": skill("lint", "Run ${CLAUDE_SKILL_DIR}/go.sh"),
        ".claude/skills/review/SKILL.md": skill("review", "The far one."),
        "app/.agents/skills/review/SKILL.md": skill("review", "The near one.")
        .replace("\n", "\r\n")
        .encode("utf-16"),
    }
    script = load("review"), crash_once(load("lint"))
    assert run(files, *script, options=("--dir", "app", *options)).exit_code == 1
    assert "Does a thing." in REQUESTS[0]
    assert "The near one." not in REQUESTS[0]
    assert command("resume", "r").exit_code == 0
    assert len(REQUESTS) == 4
    assert "The near one." in REQUESTS[-1]
    assert "The far one." not in REQUESTS[-1]
    assert "Run ../.claude/skills/lint/go.sh" in REQUESTS[-1]


@with_harness
@pytest.mark.filterwarnings("default")
def test_a_skill_that_cannot_be_used_is_named_and_left_out():
    Path("outside.md").write_text(skill("linked", "Private.", "Private."))
    Path("app/.claude/skills/linked").mkdir(parents=True)
    Path("app/.claude/skills/linked/SKILL.md").symlink_to(Path("outside.md").resolve())
    names = "good", "thinking", "skills", "durable"
    files = {f"app/.claude/skills/{name}/SKILL.md": skill(name, "Fine.") for name in names}
    files["app/.claude/skills/bare/SKILL.md"] = "No heading."
    done = run(files, load("good"), options=("--dir", "app"))
    assert (done.exit_code, "Fine." in REQUESTS[-1], "Private." in REQUESTS[-1]) == (0, True, False)
    assert "linked/SKILL.md is a link" in done.stderr
    assert "bare/SKILL.md must start with" in done.stderr


@with_harness
def test_an_agents_own_skills_take_the_place_of_the_projects():
    files = {
        ".claude/skills/a/SKILL.md": skill("a", "", "The project's."),
        "own/b/SKILL.md": skill("b", "", "Its own."),
    }
    run(files, agent="agent_with_skills")
    assert ("Its own." in REQUESTS[0], "The project" in REQUESTS[0]) == (True, False)


@pytest.mark.skipif(HAS_HARNESS, reason="the harness is installed")
def test_without_the_harness_skills_are_passed_over():
    done = run({".claude/skills/a/SKILL.md": skill("a", "")})
    assert (done.exit_code, "Does a thing." in REQUESTS[0]) == (0, False)
