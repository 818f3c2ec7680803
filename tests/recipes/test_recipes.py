"""The programs in `examples/`, against the loopback provider."""

import json
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml
from fastapi.testclient import TestClient

from backstay import Store
from backstay.testing import Call
from tests.support.helpers import ROOT, backstay, command, python, wait_until
from tests.support.provider import Fault
from tests.worker.support import receiver
from tests.worker.test_command import live_workers

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
SOMETIMES = [False, pytest.param(True, marks=pytest.mark.exhaustive)]
FIX = [
    Call("read", file_path="add.sh"),
    Call("edit", file_path="add.sh", old_string="-", new_string="+"),
]


@pytest.fixture(autouse=True)
def _a_machine(provider, tmp_path, monkeypatch):
    variables = {
        **provider.env(),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "XDG_DATA_HOME": str(tmp_path / "data"),
        "XDG_CONFIG_HOME": str(tmp_path / "config"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def shell(script, **options):
    return subprocess.run(["bash", "-ec", script], capture_output=True, text=True, **options)


def arguments_from(script, folder):
    """What a script gives `backstay`. A forked command starts seconds sooner than its own would."""
    (folder / "backstay").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"")
    (folder / "backstay").chmod(0o755)
    env = os.environ | {"PATH": str(folder)}
    return subprocess.check_output(script, env=env, text=True).splitlines()


@pytest.fixture
def repository(tmp_path):
    """Its last commit brings a bug."""
    made = shell("""
        git init -q project; cd project; git config user.name a; git config user.email a@example.com
        git commit -q --allow-empty -m Begin; git update-ref refs/remotes/origin/main HEAD
        echo 'echo $(($1 - $2))' >add.sh; git add .; git commit -qm 'Add numbers'
    """)
    made.check_returncode()
    return tmp_path / "project"


@pytest.mark.parametrize("has_reboot", SOMETIMES)
def test_an_overnight_run_is_checked_and_told_of(provider, repository, tmp_path, has_reboot):
    is_asked, is_down = threading.Event(), threading.Event()

    def last_before_the_reboot(body):
        is_asked.set()
        is_down.wait(30)
        return "It adds now."

    provider.play([*FIX, last_before_the_reboot])
    unit = (EXAMPLES / "overnight/backstay-worker.service").read_text()
    _, *arguments = shlex.split(re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1])
    with receiver() as hook:
        (tmp_path / "config/backstay").mkdir(parents=True)
        (tmp_path / "config/backstay/backstay.toml").write_text(f'notify = ["{hook.url}"]')
        start = EXAMPLES / "overnight/start.sh", repository, "Fix it.", "[ $(sh add.sh 1 2) = 3 ]"
        started = backstay(*arguments_from(start, tmp_path))
        assert started.returncode == 0, started.stderr
        assert is_asked.wait(60)
        for worker in live_workers(Store()) * has_reboot:
            for pid in (worker, *shell(f"ps -o pid= --ppid {worker}").stdout.split()):
                os.kill(int(pid), signal.SIGKILL)
        is_down.set()
        with python("-m", "backstay", *arguments) as worker:
            try:
                assert "Working on" in worker.stderr.readline()
                wait_until(lambda: hook.got)
            finally:
                worker.terminate()
        wait_until(lambda: not live_workers(Store()))
    assert [message["type"] for message in hook.got] == ["run.done"]
    assert provider.served == [0, 1, 2] + [2] * has_reboot
    assert "-" in (repository / "add.sh").read_text()
    assert command("accept", started.stdout.strip()).exit_code == 0
    assert "+" in (repository / "add.sh").read_text()


def test_the_service_refunds_once_a_person_has_approved(provider, monkeypatch, capsys):
    provider.play([Call("refund", order=7, usd=20), "You have your $20 back."])
    with receiver() as hook:
        monkeypatch.setenv("STAFF_PASSWORD", "open sesame")
        monkeypatch.setenv("NOTIFY_URL", hook.url)

        def deploy():
            client = TestClient(runpy.run_path(str(EXAMPLES / "service.py"))["app"])
            client.auth = "ann", "open sesame"
            return client

        with deploy() as client:
            assert client.get("/tickets/1", auth=("ann", "guess")).status_code == 401
            assert client.get("/tickets/1").status_code == 404
            for _ in range(2):
                sent = client.put("/tickets/1", json={"customer": 12, "text": "Order 7 is broken."})
                assert sent.status_code == 202
            wait_until(lambda: hook.got)
            assert "refund" in client.get(hook.got[0]["data"]["url"]).text
        assert capsys.readouterr().out == ""
        with deploy() as client:
            [request] = client.get("/tickets/1").json()["waits"]
            assert client.post(f"/agents/api/requests/{request}/approve", json={}).is_success
            wait_until(lambda: hook.got[-1]["type"] == "run.done")
            ticket = client.get("/tickets/1").json()
    assert ticket == {"status": "done", "reply": "You have your $20 back.", "waits": []}
    assert capsys.readouterr().out.count("for order 7 of customer 12") == 1
    assert provider.served == [0, 1]


def test_the_batch_goes_on_with_the_rows_that_failed(provider, capsys):
    def label(body):
        topic = "quality" if "Lamp" in str(body["messages"]) else "delivery"
        answer = {"topic": topic, "needs_reply": True}
        return Call("final_result", **answer) if body.get("tools") else json.dumps(answer)

    provider.play([label])
    classify = runpy.run_path(str(EXAMPLES / "batch/classify.py"))["classify"]
    files = str(EXAMPLES / "batch/reviews.csv"), "labels.jsonl"
    provider.fault_for = lambda body: "Lamp" in str(body["messages"]) and Fault(400)
    assert not classify(*files)
    provider.fault_for = lambda body: None
    assert classify(*files)
    assert capsys.readouterr().out.endswith("     2 delivery\n     1 quality\n")
    rows = map(json.loads, Path("labels.jsonl").read_text().splitlines())
    assert [row["result"]["topic"] for row in rows] == ["delivery", "quality", "delivery"]
    assert len(provider.served) == 3


@pytest.mark.parametrize("is_run_again", SOMETIMES)
def test_a_ci_job_gives_a_review_and_a_patch(provider, repository, tmp_path, is_run_again):
    steps = yaml.safe_load((EXAMPLES / "ci/review.yml").read_text())["jobs"]["review"]["steps"]
    [step] = [step for step in steps if step.get("name") == "Review"]
    (repository / ".github").mkdir()
    shutil.copy(EXAMPLES / "ci/review.sh", repository / ".github")

    def job(runner):
        env = {name: value for name, value in step["env"].items() if "secrets." not in value}
        env |= {"RUNNER_TEMP": str(runner), "XDG_DATA_HOME": str(runner / "data")}
        env |= {"GITHUB_BASE_REF": "main", "GITHUB_STEP_SUMMARY": str(runner / "summary")}
        return shell(step["run"], cwd=repository, env=os.environ | env)

    provider.play([*FIX, "It subtracted."])
    if is_run_again:  # on a new runner, which has only the store
        provider.faults.extend([None, None, Fault(401)])
        first = job(tmp_path / "first")
        assert first.returncode == 1, first.stderr
        shutil.copytree(tmp_path / "first/store", tmp_path / "second/store")
    second = job(tmp_path / "second")
    assert second.returncode == 0, second.stderr
    assert (tmp_path / "second/summary").read_text() == "It subtracted.\n"
    assert provider.served == [0, 1, 2]
    applied = shell("git apply ../second/review/fixes.patch; sh add.sh 1 2", cwd=repository)
    assert applied.stdout == "3\n"
