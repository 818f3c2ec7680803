"""In real Chromium: a page loses and misdirects nothing that a person reads, types or decides."""

import json
import subprocess

import pytest
from playwright.sync_api import expect
from pydantic_ai import Agent, BinaryContent

from backstay import Approvals, Durable, create_deep_agent
from backstay.core import limits
from backstay.store import events, runs
from backstay.testing import Call, ScriptedModel
from backstay.workspace import Edit
from tests.console.browsing import (
    IN_A_BROWSER,
    WORKSPACE,
    go,
    lose_next_answer,
    press,
    retype,
    update,
)
from tests.console.support import DOT, PLAN, agent_of, pay, run
from tests.support.console import Hold, later, now
from tests.support.helpers import backstay, crash_once, wait_until
from tests.support.provider import Fault

pytestmark = IN_A_BROWSER
WRITER = """
from backstay import create_deep_agent
from backstay.testing import Call, ScriptedModel
writes = [Call("write", file_path=name, content="run") for name in "ab"]
agent = create_deep_agent(ScriptedModel([writes, "Done."]))
"""
LOST = "The server did not answer"


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_cards_hold_their_place_and_their_text(visit, store):
    calls = [*(Call("pay", amount=n) for n in (1, 2, 3)), Call("ask_user", question="Which?")]
    run(store, "r", [calls])
    run(store, "broken", [crash_once("done")])
    asked = now(store.pending())
    page = visit("/")
    page.set_viewport_size({"width": 1000, "height": 1200})
    one, two, three, question = (page.locator(f"#request-{each.id}") for each in asked)

    question.get_by_label("Your answer").fill("First line")
    page.keyboard.press("Enter")
    page.keyboard.type("grand")
    page.reload()
    expect(question.get_by_label("Your answer")).to_have_value("First line\ngrand")

    three.get_by_text("Deny", exact=True).click()
    three.get_by_label("Reason").fill("Too much")
    spots = [centre(card.get_by_role("button", name="Approve", exact=True)) for card in (one, two)]
    page.mouse.move(*spots[0])
    for request in (asked[0], asked[2]):
        now(store.approve(request.id, by="bob"))
    update(page)
    expect(three).to_contain_text("Approved by bob")
    page.keyboard.type(", by far")
    expect(three.get_by_label("Reason")).to_be_focused()
    expect(three.get_by_label("Reason")).to_have_value("Too much, by far")
    page.mouse.click(*spots[0])
    page.mouse.click(*spots[1])
    expect(page.locator("#toast")).to_have_text("Approved: pay 2")
    expect(two).to_contain_text("Approved by alice")
    page.mouse.click(*spots[1])
    assert now(store.pending()) == [asked[3]]

    dismiss = page.get_by_role("button", name="Dismiss").first
    dismiss.hover()
    spot = centre(dismiss)
    run(store, "more", [Call("pay", amount=4)])
    run(store, "newer", [crash_once("done")])
    update(page)
    expect(page.locator("#stalled li")).to_have_count(2)
    page.mouse.click(*spot)
    expect(page.locator("#stalled-broken")).to_contain_class("gone")


def test_a_live_run_keeps_an_open_result_and_a_draft(visit, store, monkeypatch):
    def shot(n: int) -> BinaryContent:
        return BinaryContent(DOT, media_type="image/gif")

    monkeypatch.setattr(limits, "PAGE_ROWS", 2)
    hold = Hold(Call("ls"))
    script = [Call("shot", n=1), hold, Call("shot", n=2), "Done."]
    agent = create_deep_agent(ScriptedModel(script), tools=[shot], durable=Durable(store))
    result = later(agent.run("Look", run_id="r"))
    hold.reached.wait()
    page = visit("/runs/r")
    page.locator("#step-1 summary").click()
    expect(page.locator("#step-1 img")).to_have_js_property("naturalWidth", 1)
    lose_next_answer(page, "runs/r/messages")
    page.get_by_label("Message").fill("Be brief.")
    page.keyboard.press("Enter")
    expect(page.get_by_text(LOST)).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_have_value("")
    page.keyboard.type("Half")
    hold.released.set()
    result()
    expect(page.locator("#heading")).to_contain_text("Done")
    page.keyboard.type(" grown")
    expect(page.get_by_label("Message")).to_have_value("Half grown")
    expect(page.locator("#step-1 img")).to_be_visible()
    assert len(store.read_sync(events.of_kind, runs.stream("r"), "message", after=0)) == 1


def test_an_edit_is_saved_once_and_outlives_a_second_tab(visit, ws):
    page = visit("/workspace?name=launch")
    now(ws.write("a.md", "It sorts first."))
    expect(page.locator("#paths a")).to_have_count(2)
    page.get_by_role("link", name="Edit").click()
    retype(page, "Friday", "Monday")

    other = page.context.new_page()
    other.on("dialog", lambda dialog: dialog.accept())
    other.goto(page.url)
    press(other, "Discard")
    other.wait_for_selector("#content")
    other.close()
    page.evaluate("sessionStorage.clear()")  # as if this tab were closed, and a new one opened
    page.reload()
    expect(page.get_by_label("Text of plan.md")).to_have_value(PLAN.replace("Friday", "Monday"))

    lose_next_answer(page, "artifacts/plan.md")
    press(page, "Save")
    expect(page.get_by_text(LOST)).to_be_in_viewport()
    retype(page, "Monday", "Tuesday")
    now(ws.archive("plan.md"))
    press(page, "Save")
    press(page, "Restore it and save")
    expect(page.locator("#content")).to_contain_text("Ship on Tuesday")
    actions = [each.action for each in now(ws.history("plan.md"))]
    assert actions == ["created", "changed", "archived", "restored", "changed"]


@pytest.mark.exhaustive
def test_a_typed_document_clashes_by_field(visit, ws):
    now(ws.write("releases/1", '{"name": "one"}'))
    page = visit("/workspace?name=launch&path=releases/1&view=edit")
    retype(page, '"one"', '"two"' + "\n" * 80)
    retype(page, '"Friday"', '"Monday", "day": "Never"')
    page.keyboard.press("Control+s")
    expect(page.get_by_text("has the field day twice")).to_be_in_viewport()
    retype(page, ', "day": "Never"', "")
    now(ws.write("releases/1", '{"name": "one", "day": "Sunday", "owner": "Bob"}', base=1))
    press(page, "Save")
    expect(page.locator(".clash :is(code, pre)")).to_have_text(["day", '"Monday"', '"Sunday"'])
    expect(page.get_by_label("Keep both")).to_have_count(0)
    page.get_by_label("Yours").check()
    press(page, "Put into the editor")
    press(page, "Save")
    page.wait_for_selector("#content")
    saved = json.loads(now(ws.read("releases/1")).text)
    assert saved == {"name": "two", "day": "Monday", "owner": "Bob"}


@pytest.mark.exhaustive
def test_a_proposal_is_accepted_with_a_change_of_ones_own(visit, ws):
    now(ws.propose(Edit("plan.md", "Friday", "Monday"), rationale="Safer."))
    page = visit("/")
    page.get_by_role("link", name="Edit", exact=True).click()
    retype(page, "Monday", "Tuesday")
    press(page, "Accept with my changes")
    expect(page.locator("#toast")).to_contain_text("Accepted with your changes")
    expect(page.locator(".diff .added")).to_contain_text("Ship on Tuesday")
    assert now(ws.read("plan.md")).text == PLAN.replace("Friday", "Tuesday")


@pytest.mark.exhaustive
def test_a_worktree_is_accepted_and_undone_but_not_by_a_second_tap(visit, store, tmp_path):
    (repo := tmp_path / "repo").mkdir()
    (repo / "mine.py").write_text(WRITER)
    commit = "git -c user.name=a -c user.email=a@example.org commit -qm x --allow-empty"
    subprocess.run(f"git init -q && git add . && {commit}", shell=True, cwd=repo, check=True)
    options = ["--agent", "mine:agent", "--worktree", "--store", store.location]
    backstay("run", "Write.", "--id", "r", *options, cwd=repo)
    page = visit("/runs/r?view=changes")
    subprocess.run(commit, shell=True, cwd=page.locator("#heading code").inner_text(), check=True)
    undo = page.get_by_role("button", name="Undo", exact=True)
    spot = centre(page.get_by_role("button", name="Accept", exact=True))
    page.mouse.click(*spot)
    expect(page.locator("#caveats")).to_contain_text("commits stay on the branch")
    expect(page.locator("#review")).to_have_text(
        "There is nothing to accept now.", use_inner_text=True
    )
    assert undo.bounding_box()["y"] > spot[1]
    assert (repo / "a").read_text() == "run"

    page.get_by_label("What to undo").select_option(label="All steps")
    undo.click()
    expect(page.locator("#toast")).to_have_text("Undone.")
    expect(page.get_by_label("What to undo")).to_have_value("")
    assert not (repo / "a").exists()


@pytest.mark.exhaustive
def test_the_composer_sends_nothing_to_a_question_that_it_was_not_typed_for(visit, store, ws):
    hold = Hold(Call("ask_user", question="Which day?"))
    page = visit(WORKSPACE, agent=agent_of(store, [hold, Call("ask_user", question="Who?"), "Ok."]))
    composer, problem = page.get_by_label("Message"), page.get_by_role("alert")
    composer.fill("Move it.")
    page.keyboard.press("Enter")
    expect(composer).to_have_value("")
    composer.fill("Be brief.")
    hold.released.set()
    expect(composer).to_have_attribute("placeholder", "Answer: Which day?")
    press(page, "Send")
    expect(problem).to_contain_text("asked a new question")
    expect(problem).to_be_in_viewport()

    composer.fill("Monday")
    page.keyboard.press("Enter")
    page.keyboard.type("at noon")
    now(store.answer(now(store.pending())[0].id, "Friday", by="bob"))
    expect(composer).to_have_attribute("placeholder", "Answer: Who?")
    page.reload()
    press(page, "Send")
    expect(problem).to_contain_text("asked a new question")
    assert [each.question for each in now(store.pending())] == ["Who?"]
    press(page, "Send")
    expect(page.locator("#chat")).to_contain_text("Answered by alice: Monday at noon")


@pytest.mark.exhaustive
def test_a_step_is_shown_among_the_others(visit, store):
    run(store, "r", [*(Call("write", file_path=f"{n}", content="") for n in range(24)), "Done."])
    page = visit("/runs/r?step=20", phone=True)
    page.get_by_text("Show it among the other steps").click()
    expect(page.locator("#step-1")).to_be_attached()
    expect(page.locator("#step-20")).to_be_in_viewport()


@pytest.mark.exhaustive
def test_a_clash_with_the_folder_offers_a_way_on(visit, store, tmp_path):
    (tmp_path / "mine.py").write_text(WRITER)
    options = ["--agent", "mine:agent", "--review", "--store", store.location]
    backstay("run", "Write.", "--id", "r", *options, cwd=tmp_path)
    (tmp_path / "a").write_text("person")
    page = visit("/runs/r?view=changes")
    press(page, "Accept")
    page.get_by_label("Keep my versions").check()
    press(page, "Accept with this choice")
    expect(page.locator("#toast")).to_have_text("Merged into the folder.")
    assert [(tmp_path / name).read_text() for name in "ab"] == ["person", "run"]


def test_chat_on_a_phone_with_a_plain_agent(visit, store, ws):
    now(ws.write("plan.md", PLAN * 30, base=1))
    heard = []
    script = [
        ["Let me ask.", Call("ask_user", question="Which day?")],
        lambda sent: heard.append(str(sent)) or ["Paying.", Call("pay", amount=1)],
    ]
    agent = Agent(ScriptedModel(script), tools=[pay], capabilities=[Approvals("pay")])
    page = visit(WORKSPACE, agent=agent, phone=True)
    composer, chat = page.get_by_label("Message"), page.locator("#chat")
    expect(composer).to_be_in_viewport()
    composer.fill("Move it")
    page.keyboard.press("Enter")
    page.keyboard.type("please")
    lose_next_answer(page, "threads/main/messages")
    press(page, "Send")
    expect(chat.get_by_text("Which day?", exact=True)).to_be_visible()
    page.reload()
    press(page, "Send")  # it is still the message, and not an answer
    expect(composer).to_have_value("")
    composer.fill("Monday")
    press(page, "Send")
    expect(chat.get_by_role("button", name="Approve", exact=True)).to_be_visible()
    expect(chat.locator(".prose")).to_have_text(["Let me ask.", "Paying."])
    assert [heard[0].count(text) for text in ("please", "Monday")] == [1, 1]
    press(chat, "Stop")
    expect(chat).to_contain_text("alice stopped the run.")
    expect(chat).to_contain_text("Denied by alice")


@pytest.mark.exhaustive
def test_a_message_during_an_answer_leaves_that_answer_and_a_draft(visit, store, ws):
    hold = Hold("The first answer.")
    page = visit(f"{WORKSPACE}&view=edit", agent=agent_of(store, [hold, "The second."]))
    for text in ("One.", "Two."):
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")
        expect(page.get_by_label("Message")).to_have_value("")
        hold.reached.wait()
    hold.released.set()
    expect(page.locator("#chat .prose")).to_have_text(["The first answer.", "The second."])
    page.get_by_label("Message").fill("Half typed")
    retype(page, "Friday", "Monday")
    press(page, "Save")
    page.wait_for_selector("#content")
    expect(page.get_by_label("Message")).to_have_value("Half typed")


@pytest.mark.exhaustive
def test_a_providers_errors_are_shown_as_they_come(visit, store, ws, provider, protocol):
    provider.play(["Here."])
    provider.faults.extend([Fault(429, {"retry-after": "3"}), Fault(401)])
    page = visit(WORKSPACE, agent=create_deep_agent(provider.model(protocol)))
    page.get_by_label("Message").fill("Hello?")
    page.keyboard.press("Enter")
    wait_until(lambda: provider.exchanges)
    update(page)
    expect(page.locator("#chat")).to_contain_text("Attempt 1 of 10 failed")
    expect(page.locator("#chat")).to_contain_text("rejected the API key")
    expect(page.locator(".tab .badge")).to_have_text("1")
    go(page, page.locator(".turn .facts a").get_attribute("href"))
    expect(page.locator(".retrying")).to_contain_text("429")
