"""A task's files, folder, commands and skills."""

import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from pydantic_ai import FunctionToolset

from backstay import Sandbox
from backstay.cli.main import app
from backstay.testing import Call
from tests.airflow.local import agent_dag
from tests.airflow.test_toolsets import answers


def test_without_files_plans_and_children_only_the_prompt_is_sent(airflow, provider):
    airflow.agent(["Hi."], files=False, agent_params={"planning": False, "subagents": False})
    [body] = [exchange.body for exchange in provider.exchanges]
    assert [name for name in ("system", "tools") if body.get(name)] == []
    assert [part["text"] for turn in body["messages"] for part in turn["content"]] == ["Go."]


def test_the_files_that_are_discarded_are_logged(airflow, log):
    airflow.agent([[Call("write", file_path=n, content="x") for n in ("a.md", "b/c.md")], "Done."])
    [line] = [line for line in log if "discarded" in line]
    assert line.startswith("2 files in memory will be discarded with the task: a.md, b/c.md.")


def test_a_templated_folder_has_confined_commands_and_skills(airflow, provider, tmp_path, log):
    for team in ("agent", "shared"):
        (skill := tmp_path / "skills" / team / f"{team}-style").mkdir(parents=True)
        head = f"---\nname: {team}-style\ndescription: How to write.\n---\n"
        (skill / "SKILL.md").write_text(f"{head}Write as {team} does.")
    settings = Path(os.environ["AIRFLOW_HOME"], "webserver_config.py")
    settings.write_text("KEY = 'hidden'")
    script = [
        [Call("load_capability", id=f"{team}-style") for team in ("agent", "shared")],
        Call("execute", command=f"echo hi > out.txt; echo hi > ../out.txt; cat {settings}"),
        "Done.",
    ]
    run = airflow.agent(
        script,
        folder=f"{tmp_path}/work/{{{{ task.task_id }}}}",
        commands=Sandbox(required=True),
        skills=[f"{tmp_path}/skills/{{{{ task.task_id }}}}", tmp_path / "skills/shared"],
    )
    sent = str(provider.exchanges[-1].body)
    assert (run.xcom(), "as agent does" in sent, "as shared does" in sent) == ("Done.", True, True)
    assert list(tmp_path.rglob("out.txt")) == [tmp_path / "work/agent/out.txt"]
    assert "hidden'" not in answers(provider)[-1]
    assert [line for line in log if "discarded" in line] == []


def test_the_command_finds_skills_with_the_harness_of_this_environment(provider, tmp_path):
    for name, text in {
        "tidy": "---\nname: tidy\ndescription: D.\n---\nSort it.",
        "bad": "",
    }.items():
        (skill := tmp_path / ".claude/skills" / name).mkdir(parents=True)
        (skill / "SKILL.md").write_text(text)
    provider.play([Call("load_capability", id="tidy"), "Done."])
    done = CliRunner().invoke(app, ["run", "Go.", "--dir", str(tmp_path)], env=provider.env())
    assert (done.stdout, "bad/SKILL.md" in done.stderr) == ("Done.\n", True)
    assert "Sort it." in str(provider.exchanges[-1].body)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"files": "false"}, "True or False"),
        ({"commands": True}, "Give folder="),
        ({"commands": "false", "folder": "/w"}, "True, False or a Sandbox"),
        ({"files": False, "folder": "/w"}, "files=False"),
        ({"folder": "/w", "workspace": "w", "store_conn_id": "s"}, "not both"),
        ({"skills": "/skills"}, "list of folders"),
    ],
)
def test_a_mistake_fails_the_parse(options, said):
    with pytest.raises(ValueError, match=said):
        agent_dag(**options)


class SandboxToolset(FunctionToolset):
    """As that of apache-airflow-providers-common-ai, when it makes its own sandbox."""

    attach_to = None


@pytest.mark.parametrize(
    "options",
    [
        {"folder": "{{ '' }}"},
        {"toolsets": [SandboxToolset()], "durable": True},
        {"toolsets": [SandboxToolset([os.getcwd]).approval_required()]},
    ],
)
def test_a_task_that_would_work_in_the_wrong_place_fails_at_once(airflow, options):
    run = airflow.agent([Call("getcwd"), "Done."], retries=1, **options)
    assert (run.outcome(), run.asked) == (("failed", 1), [])
