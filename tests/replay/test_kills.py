"""Real processes, really killed."""

import random
import signal
import time
from collections import Counter

import pytest

from tests.support.helpers import public_data, python, report, wait_until
from tests.support.recorded import Recording


@pytest.fixture
def start(store, tmp_path):
    started = []

    def start(annotation="none", **env):
        worker = ("-m", "tests.support.worker", store.location, tmp_path, annotation)
        started.append(python(*worker, env=env))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def payments(folder):
    return (folder / "log").read_text().split() if (folder / "log").exists() else []


def test_a_tool_cut_off_by_a_kill_is_not_repeated(start, store, tmp_path):
    first = start()
    wait_until(lambda: payments(tmp_path))
    first.kill()
    told, note = start().communicate()[0].strip().split(" | ")
    assert "outcome is unknown" in told
    assert (note, len(payments(tmp_path))) == ("hi", 1)
    kinds = [event["kind"] for event in report("r", store)["events"]]
    assert kinds == ["started", "killed", "resumed", "unknown_outcome", "done"]


@pytest.mark.parametrize("annotation", ["idempotent", "read_only"])
@pytest.mark.slow
def test_a_tool_that_is_safe_to_repeat_runs_again_with_its_key(start, tmp_path, annotation):
    first = start(annotation)
    wait_until(lambda: payments(tmp_path))
    first.kill()
    first.wait()
    (tmp_path / "go").touch()
    assert start(annotation).communicate()[0] == "paid | hi\n"
    one, two = payments(tmp_path)
    assert one == two


@pytest.mark.slow
def test_two_live_processes_cannot_drive_one_run(start, tmp_path):
    first = start()
    wait_until(lambda: payments(tmp_path))
    assert "RunBusy" in start().communicate()[1]
    (tmp_path / "go").touch()
    assert first.communicate()[0] == "paid | hi\n"


@pytest.mark.slow
def test_a_deposed_process_cannot_write(start, store, tmp_path):
    frozen = start(BACKSTAY_LEASE_TIMEOUT="1")
    wait_until(lambda: payments(tmp_path))
    while True:
        frozen.send_signal(signal.SIGSTOP)
        if store.location.startswith("postgres") or is_unlocked(store.location):
            break
        frozen.send_signal(signal.SIGCONT)  # it was in the middle of a heartbeat
        time.sleep(0.05)
    assert "outcome is unknown" in start().communicate()[0]
    before = report("r", store)
    (tmp_path / "go").touch()
    frozen.send_signal(signal.SIGCONT)
    assert "RunDeposed" in frozen.communicate()[1]
    assert report("r", store) == before


def is_unlocked(path):
    import sqlite3

    time.sleep(0.05)
    connection = sqlite3.connect(path, timeout=0)
    try:
        return bool(connection.execute("BEGIN IMMEDIATE"))
    except sqlite3.OperationalError:
        return False
    finally:
        connection.close()


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("turns", "kills"), [(80, 5), pytest.param(1_000, 20, marks=pytest.mark.exhaustive)]
)
def test_a_real_conversation_survives_kills(tmp_path, turns, kills):
    recording = Recording.of(public_data("runs-coding")[0]["turns"][:turns])
    expected = {f"model {index}" for index in range(len(recording.script))}
    expected |= {f"tool {key}" for key in recording.results}
    chance, log = random.Random(2), tmp_path / "log"
    log.touch()
    command = ("-m", "tests.support.recorded_worker", tmp_path / "runs.db", log, turns)

    def lines():
        return log.read_text().splitlines()

    in_flight = []
    for goal in sorted(chance.sample(range(1, len(expected) - 40), kills)):
        goal = max(goal, len(lines()) + 1)
        with python(*command) as process:
            wait_until(lambda: len(lines()) >= goal or process.poll() is not None, 200)  # noqa: B023
            time.sleep(chance.uniform(0, 0.04))
            process.kill()
            assert process.wait() == -signal.SIGKILL, process.stderr.read()
        in_flight.append(lines()[-1])
    with python(*command) as process:
        assert process.wait() == 0, process.stderr.read()

    ran = Counter(lines())
    repeats = ran - Counter(expected)
    assert all(line.startswith("model") for line in repeats)
    assert repeats <= Counter(in_flight)
    # A kill can also fall between the record of a tool's start and the start itself.
    assert all(line.startswith("tool") for line in expected - set(ran))
    assert len(expected - set(ran)) <= 5
