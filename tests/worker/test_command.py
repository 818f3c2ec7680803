"""`--detach`, `--notify`, `worker`, `signal` and `show --follow`, in real processes."""

import asyncio
import json
import os
import signal
from contextlib import contextmanager, suppress

import pytest
from pydantic_ai import Agent

from backstay import Store, Worker
from backstay.cli import launches
from backstay.cli.background import with_command_driver
from backstay.cli.exits import UsageError
from backstay.store import journal, liveness, run_info, runs, schedule
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import backstay, command, python, wait_until
from tests.worker.support import eventually, receiver

pytestmark = pytest.mark.slow


@pytest.fixture
def store(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    yield (store := Store())
    for pid in live_workers(store):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)


def live_workers(store):
    rows = store.read_sync(lambda tx: tx.rows("SELECT DISTINCT process FROM backstay_workers"))
    return [int(name.split(".")[1]) for (name,) in rows if liveness.has_died(name) is False]


def status(store, run_id="r"):
    return store.read_sync(runs.get, run_id).status


@contextmanager
def worker(*arguments, env=None):
    with python("-m", "backstay", "worker", *arguments, env=env) as process:
        try:
            yield process
        finally:
            process.terminate()
            assert process.wait() == 0, process.stderr.read()


def test_a_detached_run_goes_on_after_each_answer_and_tells_of_it(store, provider):
    provider.play([Call("wait_for_signal", key="go", timeout_seconds=60), "All done."])
    with receiver() as hook:
        options = "--id", "r", "--detach", "--waits", "--notify", hook.url
        started = backstay("run", "Wait for it.", *options, env=provider.env())
        assert (started.returncode, started.stdout) == (0, "r\n")
        assert "no --budget, so it stops at $10.00" in started.stderr
        with python("-m", "backstay", "show", "r", "--follow") as following:
            wait_until(lambda: hook.got)
            [wait] = json.loads(command("pending", "--json").stdout)
            assert (wait["kind"], wait["key"]) == ("signal", "go")
            assert "A worker goes on with it" in command("signal", "go", '{"n": 7}').stdout
            shown = following.stdout.read()
        wait_until(lambda: len(hook.got) == 2 and not live_workers(store))
    assert following.returncode == 0
    assert (shown.count("● wait_for_signal go"), shown.count("All done.")) == (1, 1)
    assert [message["type"] for message in hook.got] == ["run.waiting", "run.done"]
    assert '{\\"n\\":7}' in json.dumps(provider.exchanges[-1].body)
    launch = store.read_sync(launches.load, "r")
    assert (launch.budget, launch.notify) == ("10", [])


def test_a_worker_goes_on_with_a_foreground_run_only_once_it_is_answered(store, provider):
    provider.play([Call("execute", command="echo hi > made.txt"), "Made."])
    with receiver() as hook:
        paused = backstay("run", "Make it.", "--id", "r", "--notify", hook.url, env=provider.env())
        assert paused.returncode == 3
        assert not store.read_sync(schedule.due, [launches.driver()], 9)
        command("approve", "r")
        [answered] = json.loads(command("pending", "--json").stdout)
        assert (answered["kind"], answered["run_id"]) == ("resume", "r")
        with worker(env=provider.env()):
            wait_until(lambda: len(hook.got) == 2)
    assert [message["type"] for message in hook.got] == ["run.waiting", "run.done"]
    assert os.path.exists("made.txt")


def test_a_killed_foreground_run_is_not_revived_unasked(store):
    store.write_sync(launches.register, "r", launches.Launch("Go.", os.getcwd()))
    store.write_sync(runs.claim, "r", "a lease of a dead process", task="Go.", origin="o")
    store.write_sync(schedule.begin, "r", None)
    store.write_sync(lambda tx: tx.execute("DELETE FROM backstay_leases"))
    due = [launches.driver()], 9
    assert (status(store), store.read_sync(schedule.due, *due)) == ("interrupted", [])
    store.write_sync(schedule.resume, "r")
    assert [run.run for run in store.read_sync(schedule.due, *due)] == ["r"]


def test_a_worker_runs_nothing_that_someone_else_put_in_the_store(store, tmp_path, monkeypatch):
    planted = tmp_path / "project" / "planted.py"
    planted.write_text("open('ran', 'w')")
    launch = launches.Launch("Go.", os.getcwd())
    store.write_sync(launches.register, "edited", launch)
    fields = store.read_sync(runs.detail, "edited", "launch") | {"agent": "planted:agent"}
    store.write_sync(runs.set_detail, "edited", "launch", fields)
    with monkeypatch.context() as another_user:
        another_user.setenv("XDG_DATA_HOME", str(tmp_path / "other"))
        store.write_sync(launches.register, "theirs", launch)
    for run_id in ("theirs", "edited"):
        store.write_sync(schedule.resume, run_id)
    with worker():
        wait_until(lambda: status(store, "edited") == "failed")
    assert "not set by this user" in store.read_sync(run_info.get, "edited").error
    assert (status(store, "theirs"), os.path.exists("ran")) == ("new", False)


def test_a_worker_drives_the_agent_that_it_is_given_in_that_agents_store(store, tmp_path):
    (tmp_path / "project" / "app.py").write_text(
        "from pydantic_ai import Agent\n"
        "from backstay import Durable\n"
        "from backstay.testing import ScriptedModel\n"
        "agent = Agent(ScriptedModel(['Hi.']), name='a', capabilities=[Durable('own.db')])\n"
        "def deps(run): open(run.context['file'], 'w')\n"
    )
    own = Store("own.db")
    submitting = Worker(own, [Agent(name="a")]).submit(
        "a", "Go.", run_id="r", context={"file": "x"}
    )
    asyncio.run(submitting)
    with worker("--agent", "app:agent", "--deps", "app:deps"):
        wait_until(lambda: status(own) == "done")
    assert os.path.exists("x")


@pytest.mark.exhaustive
def test_a_detached_run_outlives_a_kill_and_stays_stopped(store, provider):
    provider.play([Call("execute", command="sleep 1"), Call("ask_user", question="More?"), "No."])
    backstay("run", "Go.", "--id", "r", "--detach", "--allow-all", env=provider.env())
    wait_until(lambda: provider.served)
    [dedicated] = live_workers(store)
    with open(f"/proc/{dedicated}/task/{dedicated}/children") as children:
        os.kill(int(children.read()), signal.SIGKILL)
    wait_until(lambda: status(store) == "waiting")
    assert command("stop", "r").stdout.startswith("Stopped.")
    wait_until(lambda: not live_workers(store))
    command("answer", "r", "No.")
    assert status(store) == "stopped"
    assert backstay("resume", "r", "--detach", env=provider.env()).returncode == 0
    wait_until(lambda: status(store) == "done")


@pytest.mark.exhaustive
def test_a_worker_outlives_the_step_of_a_commands_run_that_gets_sigterm_twice(store, tmp_path):
    script = (
        "import os, signal, time\n"
        "from pydantic_ai import Agent\n"
        "from backstay.testing import Call, ScriptedModel\n"
        "def work():\n"
        "    os.kill(os.getpid(), signal.SIGTERM)\n"  # as systemd does, before the worker's
        "    open('began', 'w')\n"
        "    time.sleep(0.6)\n"
        "    return 'worked'\n"
        "agent = Agent(ScriptedModel([Call('work'), 'Done.']), tools=[work])\n"
    )
    (tmp_path / "project" / "app.py").write_text(script)
    store.write_sync(launches.register, "r", launches.Launch("Go.", os.getcwd(), agent="app:agent"))
    store.write_sync(schedule.resume, "r")

    async def deploy():
        async with with_command_driver(Worker(store)) as old:
            await eventually(lambda: os.path.exists("began"))
            old._drain.requests = 1  # an agent's, which ends first
            asyncio.get_running_loop().call_later(0.2, setattr, old._drain, "requests", 0)

    asyncio.run(deploy())
    run = store.read_sync(run_info.get, "r")
    assert (run.status, run.due_at is not None) == ("interrupted", True)
    assert [e.state for e in store.read_sync(journal.load, "r") if e.kind == "tool"] == ["done"]


def test_a_refused_detach_leaves_no_run(store, provider, monkeypatch):
    for name, value in provider.env().items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match="--price"):
        command("run", "Go.", "--detach", "--model", "anthropic:unheard-of")
    assert store.read_sync(runs.recent, 9) == []


def test_a_payload_that_is_not_json_is_refused(store):
    refused = backstay("signal", "go", "yes")
    assert (refused.returncode, "not JSON" in refused.stderr) == (2, True)


async def test_the_advised_command_hands_a_failed_run_back_to_its_worker(store):
    model = ScriptedModel([lambda messages: f"Told: {'politely' in str(messages)}"])
    failures = [OSError("No such customer.")]

    def deps(run):
        if failures:
            raise failures.pop()

    async with Worker(store, [Agent(model, name="clerk")], deps=deps) as own:
        await own.submit("clerk", "Go.", run_id="r")
        assert (await own.wait("r")).status == "failed"
        assert command("show", "r").output.endswith("hand it to a worker: backstay resume r\n")
        with pytest.raises(UsageError, match="options from its program"):
            command("resume", "r", "--budget", "5")
        command("resume", "r", "Answer politely.")
        assert (await own.wait("r")).output == "Told: True"
