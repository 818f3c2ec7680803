"""The command, run as a user runs it."""

import json
import os
import re
import shlex
import signal

import pytest

from backstay.testing import Call
from tests.cli.support import on_terminal
from tests.support.helpers import backstay, command, python, wait_until
from tests.support.provider import Fault

SCRIPT = [
    ["Saving.", Call("write", file_path="note.txt", content="hi")],
    Call("read", file_path="note.txt"),
    "The note says hi.",
]


@pytest.fixture(autouse=True)
def _scripted(provider):
    provider.script = list(SCRIPT)


def prompt_of(exchange):
    return exchange.body["messages"][0]["content"][0]["text"]


def test_piped_it_prints_only_the_answer(provider, protocol, tmp_path):
    done = backstay("run", "Save a note", env=provider.env(protocol))
    assert (done.returncode, done.stdout, done.stderr) == (0, "The note says hi.\n", "")
    assert os.listdir(tmp_path) == ["note.txt"]


def test_wrong_arguments_are_readable_and_a_done_run_says_how_to_go_on(provider):
    provider.script = [Call("read", path="note.txt"), "Done.", "Again."]
    done = backstay("run", "Read", "--id", "a", "-v", env=provider.env())
    assert "  file_path: Field required; path: Extra inputs" in done.stderr
    [advised] = {backstay(verb, "a", "More.").stderr.split(": ")[1] for verb in ("say", "resume")}
    assert backstay(*shlex.split(advised)[1:], env=provider.env()).stdout == "Again.\n"


@pytest.mark.slow
def test_runs_and_show(provider, tmp_path, monkeypatch):
    assert "No runs yet" in backstay("runs").stdout
    (tmp_path / "sub").mkdir()
    done = backstay("run", "Save a note", "--id", "a", "--dir", "sub", "--json", env=provider.env())
    assert json.loads(done.stdout).items() >= {"id": "a", "output": "The note says hi."}.items()
    [listed] = json.loads(backstay("runs", "--json").stdout)
    assert (
        listed.items() >= {"id": "a", "status": "done", "steps": 3, "task": "Save a note"}.items()
    )
    assert "Save a note" in backstay("runs").stdout
    shown = json.loads(backstay("show", "a", "--json").stdout)
    assert (shown["folder"], shown["output"]) == (str(tmp_path / "sub"), "The note says hi.")
    assert shown["timeline"][1]["calls"][0]["result"] == "hi"
    assert "● write note.txt\n        Wrote 2 bytes to note.txt" in backstay("show", "a").stdout
    assert backstay("resume", "a").stdout == "The note says hi.\n"
    other = backstay("run", "Something else", "--id", "a", "--dir", "sub", env=provider.env())
    assert (other.returncode, "different prompt" in other.stderr) == (2, True)
    again = backstay("run", "Save a note", "--id", "a", "--dir", "sub", env=provider.env())
    assert (again.stdout, "was done already" in again.stderr) == ("The note says hi.\n", True)
    assert provider.served == [0, 1, 2]
    assert json.loads(done.stdout)["cost"]["usd"] == float(provider.bill)
    monkeypatch.chdir("sub")
    assert json.loads(command("show", "--json").stdout)["id"] == "a"
    assert "+hi" in command("diff").stdout
    assert command("resume").stdout == "The note says hi.\n"


@pytest.mark.slow
def test_listing_does_not_import_pydantic_ai():
    with python("-X", "importtime", "-m", "backstay", "runs") as process:
        imported = process.communicate()[1]
    assert "backstay.store" in imported
    assert "pydantic" not in imported


@pytest.mark.slow
def test_the_task_from_a_file_or_standard_input(provider, tmp_path):
    provider.script = ["ok"]
    (tmp_path / "task.txt").write_bytes("Café\rtwo\r\n".encode("utf-16"))
    backstay("run", "--file", "task.txt", env=provider.env())
    backstay("run", stdin="Café\ntwo\n", env=provider.env())
    backstay("run", "Review:", "-f", "-", stdin="a diff\n", env=provider.env())
    with open("task.txt") as unread:
        run = python("-m", "backstay", "run", "Review:", stdin=unread, env=provider.env())
        assert "Standard input is not part of the task" in run.communicate()[1]
    prompts = ["Café\ntwo", "Café\ntwo", "Review:\n\na diff", "Review:"]
    assert list(map(prompt_of, provider.exchanges)) == prompts


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "x"], "OPENAI_BASE_URL=http://localhost"),
        (["run"], "Give a task"),
        (["run", "--file", "absent"], "absent: No such file"),
        (["run", "x", "--dir", "absent"], "does not exist"),
        (["run", "x", "--model", "nosuch:model"], "nosuch"),
        (["run", "x", "--model", "anthropic:claude-sonnet-4-6"], "ANTHROPIC_API_KEY"),
        (["run", "x", "--agent", "absent:agent"], "No module named 'absent'"),
        (["run", "x", "--agent", "os:sep"], "not an Agent"),
        (["run", "x", "--spec", "tabs.yaml"], '"tabs.yaml", line 2'),
        (["run", "x", "--spec", "typo.yaml"], "instructons"),
        (["run", "x", "--model", "test", "--id", ""], "printable"),
        (["resume", "absent"], "no run 'absent'"),
        (["show", "absent"], "no run 'absent'"),
    ],
)
@pytest.mark.slow
def test_usage_errors_name_their_cause(arguments, cause, tmp_path):
    (tmp_path / "tabs.yaml").write_text("capabilities:\n\t- Thinking")
    (tmp_path / "typo.yaml").write_text("model: test\ninstructons: Be brief.")
    done = backstay(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_a_bad_key_gets_a_plain_message(provider):
    done = backstay("run", "x", "--json", env=provider.env() | {"ANTHROPIC_API_KEY": "wrong"})
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "failed")
    assert "rejected the API key" in done.stderr
    assert len(provider.exchanges) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_resume_needs_only_the_id_and_the_store(provider, tmp_path, number):
    (tmp_path / "work").mkdir()
    (tmp_path / "agent.yaml").write_text("instructions: Be brief.")
    provider.script[2:] = [Call("execute", command="touch made"), "Finished."]
    provider.delay = 0.3
    options = ["--id", "my run", "--dir", "work", "--spec", "agent.yaml", "--allow", "touch *"]
    line = ["-m", "backstay", "run", "x", *options, "--store", "s.db"]
    with python(*line, env=provider.env()) as process:
        wait_until(lambda: provider.served == [0, 1])
        process.send_signal(number)
        said = process.communicate()[1]
    resume = ["resume", "my run", "--store", str(tmp_path / "s.db")]
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number
        assert said == f"Interrupted.\nTo go on: {shlex.join(['backstay', *resume])}\n"

    (tmp_path / "agent.yaml").unlink()
    done = backstay(
        *resume, cwd="/", env={"ANTHROPIC_API_KEY": provider.env()["ANTHROPIC_API_KEY"]}
    )
    lost = [1] * (number == signal.SIGKILL)  # after any other signal, the request lands first
    assert (done.stdout, provider.served) == ("Finished.\n", [0, 1, *lost, 2, 3])
    assert sorted(os.listdir(tmp_path / "work")) == ["made", "note.txt"]
    assert "Be brief." in str(provider.exchanges[-1].body["system"])


@pytest.mark.parametrize(
    ("options", "made"),
    [
        ([], []),
        (["--spec", "own.yaml"], []),
        (["--allow", "touch *"], ["a"]),
        (["--allow-all"], ["a", "b", "c"]),
    ],
)
@pytest.mark.slow
def test_commands_must_be_allowed(provider, tmp_path, options, made):
    (tmp_path / "own.yaml").write_text("capabilities:\n  - LocalWorkspace: .")
    commands = ["touch a", "touch b; mkdir c"]
    provider.script = [*(Call("execute", command=line) for line in commands), "ok"]
    assert backstay("run", "x", "--no-ask", *options, env=provider.env()).returncode == 0
    assert sorted(os.listdir(tmp_path)) == [*made, "own.yaml"]


def test_a_refused_command_stays_refused_when_more_is_allowed(provider, tmp_path):
    provider.script = [Call("execute", command="touch a"), "ok"]
    provider.faults.extend([None, Fault(400)])
    options = ["--id", "r", "--allow", "ls", "--no-ask"]
    assert backstay("run", "x", *options, env=provider.env()).returncode == 1
    assert backstay("resume", "r", "--allow-all", env=provider.env()).returncode == 0
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "agent",
    [
        "create_deep_agent(model, tools=[ping])",
        "create_deep_agent(model, tools=[ping], durable=Durable('other.db'))",
        "lambda: Agent(model, tools=[ping])",
    ],
)
def test_your_own_agent_is_durable_too(provider, tmp_path, agent):
    (tmp_path / "mine.py").write_text(
        "from pydantic_ai import Agent\n"
        "from backstay import Durable, create_deep_agent\n"
        "def ping():\n"
        "    print('x', file=open('pings', 'a'))\n"
        f"model = 'anthropic:claude-sonnet-4-6'\nagent = {agent}\n"
    )
    provider.script = [Call("ping"), "ok"]
    provider.faults.extend([None, Fault(400)])
    failed = backstay("run", "x", "--id", "r", "--agent", "mine:agent", env=provider.env())
    assert (failed.returncode, "To go on: backstay resume r" in failed.stderr) == (1, True)
    assert backstay("resume", "r", env=provider.env(), cwd="/").stdout == "ok\n"
    assert ((tmp_path / "pings").read_text(), provider.served) == ("x\n", [0, 1])


def test_a_terminal_shows_progress_as_text(provider, protocol):
    provider.script[-1] = "Title \x1b]0;owned\x07 [bold]kept[/bold]"
    provider.faults.extend([None, None, Fault("cut")])
    code, screen = on_terminal("run", "x", "--id", "r", env=provider.env(protocol))
    assert code == 0
    for text in (
        "Saving.",
        "● write note.txt",
        "Wrote 2 bytes",
        "Asking again",
        "[bold]kept[/bold]",
    ):
        assert text in screen
    for text in ("Asking again", "Changed 1 file: backstay diff r"):
        assert text in screen
    for shown in (
        screen,
        on_terminal("show", "r", env={})[1],
        on_terminal("resume", "r", env={})[1],
    ):
        assert "\x1b]0;" not in shown
        assert "\\x1b]0;owned" in shown


WATCHES_THE_NETWORK = """
import sys
from backstay.cli.main import main

def watch(event, args):
    if event == "socket.connect":
        print("contact", *args[1][:2], file=sys.stderr)
    elif event == "socket.getaddrinfo":
        print("contact", *args[:2], file=sys.stderr)

sys.addaudithook(watch)
main()
"""


@pytest.mark.slow
def test_it_contacts_only_the_model(provider, protocol, monkeypatch):
    monkeypatch.delenv("PYDANTIC_AI_NO_VERSION_CHECK")
    with python("-c", WATCHES_THE_NETWORK, "run", "x", env=provider.env(protocol)) as process:
        contacts = set(process.communicate()[1].splitlines())
    assert contacts == {f"contact 127.0.0.1 {provider.url.rpartition(':')[2]}"}


def test_the_demo(tmp_path):
    done = backstay("demo", env={"TMPDIR": str(tmp_path)})
    assert done.returncode == 0
    story = ["is scripted", "with SIGKILL", "Replayed", "execute mv stats.py averages.py"]
    story += ["The check failed", "The check passed", "change and the person's", "as it was"]
    assert re.search(".*".join(story), done.stdout, re.DOTALL)
    shown = backstay(*shlex.split(done.stdout.rpartition(": backstay")[2]))
    assert "The process was killed." in shown.stdout
    assert re.search(r"read \w*stats.py: \d+ lines", done.stdout)  # of two calls made together
    assert "Cost: $0.00." in done.stdout
    [project] = tmp_path.glob("*/project")
    assert sorted(os.listdir(project)) == ["report.py", "stats.py", "test_report.py"]
    left = (project / "stats.py").read_text()
    assert ("def spread" in left, "middle - 1" in left) == (True, False)


@pytest.mark.slow
def test_the_demo_with_a_real_client(provider, tmp_path):
    provider.script, provider.delay = [*[Call("ls")] * 3, *["I give up."] * 4], 0.3
    environment = {**provider.env(), "TMPDIR": str(tmp_path)}
    done = backstay("demo", "--model", "anthropic:claude-sonnet-4-6", env=environment)
    assert (done.returncode, "scripted" in done.stdout) == (5, False)


@pytest.mark.slow
def test_the_resume_command_names_the_same_store(provider, store):
    provider.faults.append(Fault(400))
    failed = backstay("run", "x", "--store", store.location, "--json", env=provider.env())
    line = shlex.split(json.loads(failed.stdout)["resume"])[1:]
    assert backstay(*line, env=provider.env()).stdout == "The note says hi.\n"


@pytest.mark.slow
def test_a_refused_resume_changes_nothing(provider, tmp_path):
    provider.script, provider.delay = [Call("execute", command="touch a"), "ok"], 60
    with python("-m", "backstay", "run", "x", "--id", "r", env=provider.env()) as first:
        wait_until(lambda: provider.served)
        rival = backstay("resume", "r", "--allow-all", "--json", env=provider.env())
        first.kill()
    assert (rival.returncode, json.loads(rival.stdout)["code"]) == (1, "run_busy")
    assert "backstay stop r" in rival.stderr
    provider.delay = 0
    assert backstay("resume", "r", env=provider.env()).returncode == 3
    assert os.listdir(tmp_path) == []


def test_a_run_that_waits_for_a_person_exits_with_3(provider, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from pydantic_ai import Agent, DeferredToolRequests, Tool\n"
        "def pay(): ...\n"
        "tools = [Tool(pay, requires_approval=True)]\n"
        "agent = Agent(tools=tools, output_type=[str, DeferredToolRequests])\n"
    )
    provider.script = [Call("pay")]
    done = backstay("run", "x", "--agent", "mine.py:agent", env=provider.env())
    assert (done.returncode, "waits for an answer to: pay" in done.stderr) == (3, True)


@pytest.mark.slow
@pytest.mark.parametrize("own", ["", ", CostTracking: {budget_usd: 0.001}"])
def test_a_budget_is_the_runs_and_leaves_an_accounts_cap_alone(provider, tmp_path, own):
    team = "CostTracking: {budget_usd: 0.08, account: team}"
    (tmp_path / "agent.yaml").write_text(f"capabilities: [{team}{own}]")
    provider.script = [*(["word " * 800, Call("ls", path=f"{n}")] for n in range(8)), "Finished."]
    stopped = backstay("run", "x", "--spec", "agent.yaml", "--budget", "5", env=provider.env())
    assert (stopped.returncode, "--budget" in stopped.stderr) == (4, False)
    assert "of $0.0800 for the account 'team'" in stopped.stderr
    assert 0 < float(provider.bill) <= 0.08


def test_a_budget_stops_a_run_and_a_higher_one_resumes_it(provider):
    provider.script = [*(["word " * 800, Call("ls", path=f"{n}")] for n in range(8)), "Finished."]
    stopped = backstay("run", "x", "--id", "r", "--budget", "0.08", env=provider.env())
    assert (stopped.returncode, "resume r --budget MORE" in stopped.stderr) == (4, True)
    assert backstay("run", "x", "--id", "r", env=provider.env()).returncode == 4  # still capped
    assert 0 < float(provider.bill) <= 0.08
    code, screen = on_terminal("resume", "r", "--budget", "5", env=provider.env())
    assert (code, "Finished." in screen, "of $5.00 · context" in screen) == (0, True, True)

    spent = json.loads(backstay("cost", "--json").stdout)
    assert spent["total"]["usd"] == float(provider.bill)
    assert [row["usd"] for by in ("run", "model", "day") for row in spent[f"by_{by}"]] == [
        float(provider.bill)
    ] * 3
    for line in (["cost"], ["runs"], ["show", "r"]):
        assert f"${provider.bill:.4f}" in backstay(*line).stdout


@pytest.mark.slow
def test_a_local_models_price_is_unknown_until_declared(provider):
    run = ["run", "x", "--model", "openai-chat:my-own"]
    assert backstay(*run, env=provider.env("openai")).returncode == 0
    assert "Total: unknown" in backstay("cost").stdout
    refused = backstay(*run, "--id", "r", "--budget", "1", env=provider.env("openai"))
    assert (refused.returncode, "--price IN,OUT" in refused.stderr) == (2, True)
    assert backstay("resume", "r", "--price", "0.1,0.4", env=provider.env("openai")).returncode == 0


def test_a_hint_gets_a_stuck_run_going(provider):
    def turn(body):
        return "Thanks." if "Try the other door" in json.dumps(body) else Call("ls")

    provider.script = [turn] * 20
    stuck = backstay("run", "x", "--id", "r", env=provider.env())
    assert (stuck.returncode, 'resume r "a hint"' in stuck.stderr) == (4, True)
    assert backstay("resume", "r", env=provider.env()).returncode == 4
    assert backstay("resume", "r", "Try the other door", env=provider.env()).stdout == "Thanks.\n"
    assert provider.served == list(range(8))
    assert ": Try the other door" in backstay("show", "r").stdout
