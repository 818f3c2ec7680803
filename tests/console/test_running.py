"""Running everything from the pages, in real Chromium."""

import pytest
from playwright.sync_api import expect

from backstay import Approvals, CostTracking, DeepAgentDeps, LocalBackend, Verify, Waits, Worker
from backstay.testing import Call
from tests.console.browsing import IN_A_BROWSER, WORKSPACE, lose_next_answer, press, update
from tests.console.test_driving import WRITES, echo, named
from tests.support.console import now

pytestmark = IN_A_BROWSER


def test_a_task_is_given_resumed_with_more_money_signalled_and_answered(visit, store):
    script = [Call("wait_for_signal", key="k", timeout_seconds=60), Call("ask_user", question="?")]
    options = {"capabilities": [Waits(), Approvals()], "cost_tracking": CostTracking("0.0001")}
    page = visit("/runs", phone=True, worker=Worker(store, [named([*script, echo], **options)]))
    page.get_by_label("New task").fill("Pick a colour.")
    lose_next_answer(page, "tasks")
    press(page, "Start")
    expect(page.get_by_role("alert")).to_contain_text("did not answer")
    press(page, "Start")

    expect(page.get_by_label("Budget in USD")).to_have_value("1.00")
    page.get_by_label("Budget in USD").fill("2")
    page.get_by_label("Hint").fill("Be brief.")
    press(page, "Resume")
    page.get_by_text("Send the signal").click()
    press(page, "Send this payload")
    expect(page.locator("#advice")).to_have_text("This server goes on with it once it is answered.")
    page.get_by_label("Your answer").fill("Blue.")
    press(page, "Answer")
    expect(page.locator("#heading .status")).to_have_text("Done")
    for shown in ("Be brief.", "Signalled by alice", "left of $2"):
        expect(page.locator("main")).to_contain_text(shown)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert len(now(store.runs())) == 1


@pytest.mark.exhaustive
def test_a_step_is_found_forked_and_compared_and_then_undone_past_a_clash(visit, store, tmp_path):
    def deps(run):
        return DeepAgentDeps(LocalBackend(folder if run.id == "r" else f"{folder}-{run.id}"))

    (folder := tmp_path / "work").mkdir()
    more = Call("write", file_path="c", content="needle\n")
    worker = Worker(store, [named([*WRITES, more, "Done."])], deps=deps)
    now(worker.submit("ops", "Write.", run_id="r"))
    page = visit("/runs/r", worker=worker)
    expect(page.locator("#heading .status")).to_have_text("Done")
    page.get_by_label("Search steps").fill("NEEDLE")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Step 3", exact=True).click()
    page.get_by_role("link", name="Its request").click()
    expect(page.locator("#sent")).to_contain_text("tool-return write")
    page.get_by_label("Go to step").fill("1")
    page.keyboard.press("Enter")
    expect(page.locator("#changed")).to_have_text("This step changed a.")
    page.get_by_text("Fork from here").click()
    page.get_by_label("Hint for the fork").fill("Once more.")
    press(page, "Fork")
    expect(page.locator("#branches")).to_contain_text("Forked at step 1")
    expect(page.locator("#heading .status")).to_have_text("Done")
    page.get_by_role("link", name="Compare").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("They part at step 2")

    page.get_by_role("link", name="Write.").first.click()
    page.get_by_role("link", name="Changes").click()
    expect(page.locator("article").last.get_by_role("link")).to_have_attribute("href", "?step=3")
    (folder / "b").write_text("mine\n")
    page.get_by_label("What to undo").select_option("1")
    press(page, "Undo")
    page.get_by_label("Keep my versions").check()
    press(page, "Undo with this choice")
    expect(page.locator("article").last).to_contain_text("Undone")
    assert {it.name: it.read_text() for it in folder.iterdir()} == {"a": "theirs\n", "b": "mine\n"}
    press(page, "Redo")
    update(page)
    expect(page.locator("article").last).not_to_contain_text("Undone")
    assert (folder / "c").exists()


@pytest.mark.exhaustive
def test_an_unverified_run_is_resumed_from_the_inbox_and_its_sleep_is_ended(visit, store):
    verdicts = iter(["Not yet.", None])
    check = Verify(lambda: next(verdicts), retries=0)
    agent = named([Call("sleep", seconds=600), "Done."], capabilities=[Waits(), check])
    now((worker := Worker(store, [agent])).submit("ops", "Rest.", run_id="r"))
    page = visit("/runs/r", worker=worker)
    expect(page.locator("article", has_text="Asleep")).to_contain_text("Until")
    page.get_by_text("End the wait").click()
    press(page, "End it now")
    expect(page.locator("#check")).to_contain_text("Failed")
    page.get_by_role("link", name="Inbox").click()
    press(page, "Resume")
    expect(page.get_by_text("Nothing needs you")).to_be_visible()
    assert now(worker.wait("r")).status == "done"


@pytest.mark.exhaustive
def test_the_oldest_message_on_show_stays_as_the_chat_grows(visit, ws):
    async def post(numbers):
        for number in numbers:
            await ws.post("main", f"Message {number}.")

    now(post(range(101)))
    page = visit(WORKSPACE, agent=named([]))
    now(post(range(101, 104)))
    expect(page.locator(".said").last).to_contain_text("Message 103.")
    expect(page.locator(".said").first).to_contain_text("Message 1.")
