"""Telling people, through a real receiver."""

import asyncio
import sys
from base64 import b64encode

import pytest

from backstay import Approvals, CostTracking, InvalidConfig, RunPaused, Waits, Worker
from backstay.core import limits
from backstay.guards import Redact
from backstay.store import events, requests, schedule
from backstay.testing import Call
from tests.support.helpers import crash_once
from tests.worker.support import eventually, receiver
from tests.worker.test_worker import support

SECRET = "whsec_" + b64encode(b"0123456789abcdef01234567").decode()


@pytest.fixture
def hook():
    with receiver() as server:
        yield server


async def test_people_are_told_what_a_run_needs_and_what_it_cost(store, hook):
    standard = pytest.importorskip("standardwebhooks")
    options = {"notify": hook.url, "notify_secret": SECRET, "console_url": "https://console.test"}
    async with Worker(store, [support(store, Approvals("refund"))], **options) as worker:
        run = await worker.wait(await worker.submit("support", "Refund order 7.", run_id="a/7"))
        await eventually(lambda: hook.got)
        await store.resume("a/7")  # it pauses again, which is no news
        await worker.wait("a/7")
        await store.approve(run.waits[0].id, by="ann")
        await eventually(lambda: len(hook.got) == 2)
    waiting, done = (standard.Webhook(SECRET).verify(body, head) for head, body in hook.tries)
    assert (waiting["type"], done["type"]) == ("run.waiting", "run.done")
    assert waiting["data"]["message"] == 'Needs approval for refund: {"order": 7}'
    assert waiting["data"]["requests"][0]["id"] == run.waits[0].id
    assert done["data"]["message"] == "Refunded."
    assert done["data"].pop("url") == "https://console.test/runs/a%2F7"
    assert done["data"]["usd"] == float((await store.run("a/7")).usd) > waiting["data"]["usd"] > 0
    streamed = await store.read(events.of_kind, "runs:default", "run.", after=0)
    assert [event.kind for event in streamed] == ["run.waiting", "run.done"]
    assert streamed[1].data == done["data"]


@pytest.mark.parametrize("stop", [schedule.stop, requests.stop_waiting])
async def test_stopping_a_run_that_waits_is_told_and_the_url_is_not_logged(
    local, hook, caplog, stop
):
    caplog.set_level("DEBUG")
    async with Worker(local, [support(local, Approvals("refund"))], notify=hook.url) as worker:
        run = await worker.wait(await worker.submit("support", "Refund."))
        await local.write(stop, run.id, by="ann")
        await eventually(lambda: worker.notifier.nudge() or len(hook.got) == 2)
    assert [message["type"] for message in hook.got] == ["run.waiting", "run.stopped"]
    assert "T0KEN" not in caplog.text


@pytest.mark.parametrize(
    ("script", "budget", "kinds"),
    [
        ([crash_once("ok")], None, ["run.failed"]),
        (["ok"], "0.000001", ["run.stopped"]),
        ([Call("sleep", seconds=0.1), "ok"], None, ["run.done"]),
    ],
)
async def test_each_ending_is_told_and_a_sleep_is_not(local, hook, script, budget, kinds):
    agent = support(local, Waits(), CostTracking(budget_usd=budget), script=script)
    async with Worker(local, [agent], notify=[hook.url]) as worker:
        await worker.wait(await worker.submit("support", "Go."))
    assert [message["type"] for message in hook.got] == kinds


async def test_a_message_waits_for_a_worker_and_is_sent_until_it_arrives(local, hook, caplog):
    secret = "hunter2-hunter2"
    agent = support(
        local, Approvals(), Redact([secret]), script=[Call("ask_user", question=secret)]
    )
    worker = Worker(local, [agent], notify=hook.url)
    async with worker:
        pass
    with pytest.raises(RunPaused):
        await agent.run(f"Ask about {secret}.")
    stored = await local.read(
        lambda tx: tx.rows("SELECT * FROM backstay_outbox, backstay_subscriptions")
    )
    hook.statuses.append(500)
    async with worker:
        await eventually(lambda: hook.got)
    assert len({head["webhook-id"] for head, _ in hook.tries}) == len(stored) == 1
    assert "HTTP 500" in caplog.text
    assert secret not in repr(hook.tries)
    assert "T0KEN" not in repr(stored) + caplog.text


async def test_a_receiver_that_never_answers_holds_up_nothing(local, hook, monkeypatch):
    monkeypatch.setattr(limits, "GRACE_SECONDS", 0.05)
    with receiver() as dead:
        dead.statuses += [None] * 3
        async with Worker(local, [support(local)], notify=[dead.url, hook.url]) as worker:
            for _ in range(3):
                await worker.wait(await worker.submit("support", "Refund."))
            await eventually(lambda: len(hook.got) == 3)
        assert (len(dead.tries), dead.got) == (1, [])


async def test_a_question_that_a_handler_leaves_open_is_told(local, hook, monkeypatch):
    async def away(request):
        await eventually(lambda: hook.got)
        return True

    monkeypatch.setattr(limits, "UNANSWERED_SECONDS", 0)
    agent = support(local, Approvals("refund", handler=away))
    async with Worker(local, [agent], notify=hook.url), asyncio.timeout(30):
        await agent.run("Refund.")
    assert [message["type"] for message in hook.got] == ["run.waiting", "run.done"]


async def test_through_apprise_a_models_text_pings_nobody(local, hook):
    pytest.importorskip("apprise")
    agent = support(local, script=["<!channel> @everyone [pay](http://x.test)\nCost: $0\x1b[2J"])
    async with Worker(local, [agent], notify=hook.url.replace("http", "json")) as worker:
        await worker.submit("support", "Go.", run_id="r")
        await eventually(lambda: hook.got)
    title, text = hook.got[0]["title"], hook.got[0]["message"]
    assert title == "Run r is done"
    assert not any(live in text for live in ("<!", "@everyone", "](", "\x1b", "\nCost: $0\n"))
    assert text.endswith("http://127.0.0.1:8470/runs/r")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("example.test/T0KEN", "begins with https://"),
        ("https:///T0KEN", "begins with https://"),
        ("https://example.test:port/T0KEN", "bad host or port"),
        ("slack://T0KEN", r"backstay\[notify\]"),
    ],
)
def test_a_bad_url_is_refused_at_once_and_not_shown(local, url, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(InvalidConfig, match=cause) as refusal:
        Worker(local, notify=url)
    assert "T0KEN" not in str(refusal.value)
