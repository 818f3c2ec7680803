"""The `AGENTS.md` files of a repository, as the command gives them to the model."""

import re
from pathlib import Path

import pytest

from backstay import create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import command, crash_once

SCRIPT, REQUESTS = [], []


def agent():
    def noting(turn):
        def play(messages):
            REQUESTS.append(messages)
            return turn(messages) if callable(turn) else turn

        return play

    return create_deep_agent(ScriptedModel(list(map(noting, [*SCRIPT, "done"]))))


def run(files, *script, folder="."):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    SCRIPT[:], REQUESTS[:] = script, []
    given = "--id", "r", "--dir", folder, "--allow", "ls *", "--agent", f"{__name__}:agent"
    return command("run", "go", *given)


def rules_in(messages):
    text = "\n".join(str(part.content) for m in messages[::2] for part in m.parts)
    return re.findall(r"RULE-(\w+)", f"{messages[-1].instructions}\n{text}")


def test_those_above_apply_up_to_the_top_of_the_repository():
    files = {
        "AGENTS.md": "RULE-outside",
        "repo/.git": "gitdir: elsewhere",
        "repo/AGENTS.md": "RULE-top",
        "repo/CLAUDE.md": "RULE-shadowed",
        "repo/apps/CLAUDE.md": "RULE-apps",
        "repo/apps/web/AGENTS.md": "RULE-web",
        "repo/apps/api/AGENTS.md": "RULE-api",
    }
    run(files, folder="repo/apps/web")
    assert rules_in(REQUESTS[0]) == ["top", "apps", "web"]


def test_without_a_repository_only_the_folders_own_applies():
    run({"AGENTS.md": "RULE-outside", "web/CLAUDE.md": "RULE-web"}, folder="web")
    assert rules_in(REQUESTS[0]) == ["web"]


def test_one_above_that_cannot_be_used_is_named_and_left_out():
    ran = run({".git/HEAD": "", "AGENTS.md": "x" * 100_001, "web/a": ""}, folder="web")
    assert (ran.exit_code, "AGENTS.md is over the limit" in ran.stderr) == (0, True)


@pytest.mark.parametrize(
    "call",
    [
        Call("read", file_path="pkg/api/src/a.py"),
        Call("write", file_path="./pkg/api/new/b.py", content=""),
        Call("ls", path="pkg/api"),
        Call("execute", command="ls -l 'pkg/api/src'"),
    ],
)
def test_those_below_come_once_with_the_first_call_that_goes_there(call):
    files = {f"{name}/AGENTS.md": f"RULE-{Path(name).name}" for name in ("pkg/api", "pkg/web")}
    files |= {"pkg/CLAUDE.md": "RULE-pkg", "pkg/api/src/a.py": ""}
    run(files, call, Call("ls", path="pkg/api/src"))
    assert list(map(rules_in, REQUESTS)) == [[], ["pkg", "api"], ["pkg", "api"]]


def test_those_of_dependencies_and_links_that_lead_out_are_not_followed():
    Path("repo/linked").mkdir(parents=True)
    Path("repo/linked/AGENTS.md").symlink_to("../../private.md")
    files = {f"repo/{name}/AGENTS.md": "RULE-foreign" for name in ("node_modules/m", "vendor")}
    files |= {"repo/.gitignore": "vendor", "private.md": "RULE-private"}
    paths = "node_modules/m", "vendor", "linked", "..", "x" * 900, "a\0"
    assert run(files, [Call("ls", path=path) for path in paths], folder="repo").exit_code == 0
    assert rules_in(REQUESTS[-1]) == []


def test_a_resumed_run_has_the_text_that_was_sent():
    assert (
        run(
            {"pkg/AGENTS.md": "RULE-old"}, Call("ls", path="pkg"), Call("ls"), crash_once("done")
        ).exit_code
        == 1
    )
    Path("pkg/AGENTS.md").write_text("RULE-new")
    assert command("resume", "r").exit_code == 0
    assert rules_in(REQUESTS[-1]) == ["old"]
