"""The console in real Chromium."""

import pytest
from playwright.sync_api import expect

from backstay import Approvals, Durable, RunPaused, create_deep_agent
from backstay.testing import Call, ScriptedModel
from backstay.workspace import Archive, Edit, Write
from tests.console.browsing import IN_A_BROWSER, WORKSPACE, go, press, retype, update
from tests.console.support import DOT, PLAN
from tests.support.console import Hold, later, now
from tests.support.helpers import results

pytestmark = IN_A_BROWSER


def test_watching_and_steering_a_live_run(visit, store):
    first, second = Hold(["Looking around.", Call("ls")]), Hold("All **done**.")
    agent = create_deep_agent(ScriptedModel([first, second]), durable=Durable(store))
    result = later(agent.run("Tidy up", run_id="dag/tidy"))
    first.reached.wait()
    page = visit("/runs")
    page.get_by_role("link", name="Tidy up").click()
    expect(page.locator("#heading")).to_contain_text("Running")
    page.get_by_label("Message").fill("Be brief.")
    page.keyboard.press("Enter")
    expect(page.locator("#timeline")).to_contain_text("Be brief.")
    page.get_by_label("Message").fill("Half typed")
    first.released.set()
    page.locator(".call.ok summary").click()
    expect(page.get_by_label("Message")).to_have_value("Half typed")
    second.released.set()
    expect(page.locator("#heading")).to_contain_text("Done")
    expect(page.locator("#timeline strong")).to_have_text("done")
    expect(page.locator(".call pre")).to_be_visible()
    assert "Be brief." in str(result().all_messages())


def test_deciding_from_the_inbox(visit, store):
    def pay(amount: int) -> int:
        return amount

    calls = [*(Call("pay", amount=n) for n in (1, 2, 3)), Call("ask_user", question="Which one?")]
    agent = create_deep_agent(
        ScriptedModel([calls, "done"]),
        tools=[pay],
        capabilities=[Approvals(ask=["pay"])],
        durable=Durable(store),
    )
    page = visit("/")
    expect(page.get_by_text("Nothing needs you")).to_be_visible()
    with pytest.raises(RunPaused) as paused:
        now(agent.run("Pay", run_id="r"))
    update(page)
    one, two, three, question = (page.locator(f"#request-{r.id}") for r in paused.value.requests)
    press(one, "Approve")
    two.get_by_text("Edit arguments").click()
    two.get_by_label("Arguments").fill('{"amount": ')
    press(two, "Approve with edits")
    expect(two).to_contain_text("That is not JSON")
    two.get_by_label("Arguments").fill(f'{{"amount": {2**53 + 1}}}')
    press(two, "Approve with edits")
    three.get_by_text("Deny", exact=True).click()
    three.get_by_label("Reason").fill("Too much.")
    press(three, "Send denial")
    question.get_by_label("Your answer").fill("Blue.")
    press(question, "Answer")
    expect(page.get_by_text("Answered, and ready to resume")).to_be_visible()
    told = results(now(agent.run("Pay", run_id="r")))
    assert told[:2] == [1, 2**53 + 1]
    assert "Too much." in told[2]
    assert "Blue." in told[3]
    assert {request.decision.by for request in now(store.requests("r"))} == {"alice"}


def test_editing_while_the_agent_edits(visit, ws):
    edit = Call("edit", file_path="plan.md", old_string="nobody", new_string="Bob")
    last = Hold("Bob owns it now.")
    agent = create_deep_agent(ScriptedModel([["On it.", edit], last]))
    page = visit(f"{WORKSPACE}&view=edit", agent=agent)
    retype(page, "Friday", "Monday")
    page.get_by_label("Message").fill("Give it an owner.")
    page.keyboard.press("Enter")
    expect(page.locator("#typing")).to_have_text("On it.")
    expect(page.locator("#heading")).to_contain_text("changed by agent")
    last.released.set()
    expect(page.locator("#chat")).to_contain_text("Bob owns it now.")
    page.keyboard.press("Control+s")
    expect(page.locator("#toast")).to_contain_text("merged")
    expect(page.locator("#content")).to_contain_text("Ship on Monday Owner: Bob")
    assert [each.actor for each in now(ws.history("plan.md"))] == ["bob", "agent", "alice"]


def test_a_clash_shows_both_sides_and_loses_nothing(visit, ws):
    page = visit(f"{WORKSPACE}&view=edit")
    retype(page, "Friday", "Monday")
    retype(page, "nobody", "Alice")
    now(ws.write("plan.md", PLAN.replace("Friday", "Sunday").replace("none", "$5"), base=1))
    page.reload()  # the draft comes back, with the version that it was made from
    press(page, "Save")
    expect(page.locator(".clash pre")).to_have_text(["Ship on Monday", "Ship on Sunday"])
    assert "Monday" in page.get_by_label("Text of plan.md").input_value()
    assert now(ws.head("plan.md")).version == 2
    page.get_by_label("Yours").check()
    press(page, "Put into the editor")
    press(page, "Save")
    expect(page.locator("#content")).to_contain_text("Ship on Monday Owner: Alice Budget: $5")


def test_accepting_proposals_and_reverting(visit, ws):
    bot = ws.as_actor("bot", agent=True)
    for day in ("Monday", "Sunday"):
        now(bot.propose(Edit("plan.md", "Friday", day), rationale=f"{day} is safer."))
    page = visit("/")
    first, second = (page.locator("article", has_text=f"{day} is") for day in ("Monday", "Sunday"))
    expect(first.locator(".added")).to_contain_text("Ship on Monday")
    press(first, "Accept")
    expect(first).to_contain_text("Accepted by alice")
    press(second, "Accept")
    second.get_by_label("Keep both").check()
    press(second, "Accept with these choices")
    expect(page.get_by_text("Nothing needs you")).to_be_visible()
    expect(second.locator(".diff .added, .diff .removed")).to_have_text("3Ship on Sunday")
    assert "Ship on Sunday\nShip on Monday\n" in now(ws.read("plan.md")).text
    go(page, f"{WORKSPACE}&view=history&version=1")
    press(page, "Revert to this")
    expect(page.locator("#versions li").first).to_contain_text("alice reverted it")
    assert now(ws.read("plan.md")).text == PLAN


@pytest.mark.usefixtures("_short_handover")
def test_reconnecting_after_a_restart(visit, ws):
    hold = Hold("Back again.")
    page = visit(WORKSPACE, agent=create_deep_agent(ScriptedModel([hold])))
    page.get_by_label("Message").fill("Are you there?")
    page.keyboard.press("Enter")
    expect(page.locator("#chat")).to_contain_text("Running")
    with page.console.down():
        expect(page.get_by_text("Reconnecting")).to_be_visible()
        now(ws.edit("plan.md", "Friday", "Monday"))
        hold.released.set()
    expect(page.locator("#content")).to_contain_text("Monday")
    expect(page.get_by_text("Back again.")).to_have_count(1)
    expect(page.get_by_text("Reconnecting")).to_be_hidden()


def test_what_models_and_artifacts_say_stays_text(visit, store, ws):
    markup = "</textarea><script>document.title = 'ran'</script><img src=/x onerror=x()>"
    said = f"{markup}\n\n![a](/picture.png) [b](javascript:x())\n\n```html\n{markup}\n```\n"
    said += "\n| a |\n|--:|\n| 1 |\n"
    agent = create_deep_agent(
        ScriptedModel([[said, Call("ls", path=markup)], Call("ask_user", question=markup)]),
        capabilities=[Approvals()],
        durable=Durable(store),
    )
    with pytest.raises(RunPaused):
        now(agent.run(markup, run_id="r"))
    now(ws.write("plan.md", said, base=1))
    page = visit("/")
    views = [f"{WORKSPACE}&view={view}" for view in ("read", "history", "edit")]
    for path in ("/", "/runs", "/runs/r", *views):
        go(page, path)
        assert "<script>document.title" in page.locator("main").text_content()
        assert page.locator("main :is(script, img, [href^=javascript])").count() == 0
    assert page.get_by_label("Text of plan.md").input_value() == said


def test_the_keyboard_and_a_phone(visit, store, ws):
    agent = create_deep_agent(ScriptedModel(["w" * 300]), durable=Durable(store))
    for task in ("Apples", "Pears " * 40):
        now(agent.run(task, run_id=task[:5]))
    page = visit("/")
    page.set_viewport_size({"width": 360, "height": 700})
    page.keyboard.type("gr")
    page.wait_for_selector("#runs")
    page.keyboard.type("/appl")
    expect(page.locator("#runs tbody tr")).to_have_count(1)
    for key in ("Escape", "j", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("heading", name="Apples")).to_be_visible()
    for path in ("/runs", "/runs/Pears", "/spend", WORKSPACE):
        go(page, path)
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_signing_in_and_out_with_no_cookie(visit, ws):
    now(ws.write("dot.gif", DOT))
    now(ws.write("data.bin", b"\0\1"))
    page = visit("/workspace?name=launch&path=dot.gif")
    assert (page.context.cookies(), "token" in page.url) == ([], False)
    expect(page.locator(".picture")).to_have_js_property("naturalWidth", 1)

    other = page.context.new_page()
    other.goto(f"{page.console.url}/?token=wrong")
    link = f"{page.console.url}/?token={page.console.token('carol', tenant='acme')}"
    other.get_by_label("Token").fill(link)
    press(other, "Sign in")
    expect(other.locator(".who")).to_contain_text("acme")

    page.get_by_role("link", name="data.bin").click()  # this tab is still alice's
    with page.expect_download() as download:
        page.get_by_text("Download").click()
    assert download.value.path().read_bytes() == b"\0\1"
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Sign out")
    for tab in (page, other):
        expect(tab.get_by_text("Sign in with a token")).to_be_visible()
    other.goto(link)
    expect(other.get_by_text("unknown, revoked or expired")).to_be_visible()


def test_an_image_is_reviewed_by_its_pictures(visit, ws):
    now(ws.write("dot.gif", DOT))
    now(ws.propose(Write("dot.gif", DOT + b"\0", base=1), rationale="Sharper."))
    now(ws.propose(Archive("dot.gif", base=1), rationale="Unused."))
    page = visit("/")
    change, removal = page.locator("#proposal-1-launch"), page.locator("#proposal-2-launch")
    for label in ("Before", "Proposed"):
        expect(change.get_by_alt_text(label)).to_have_js_property("naturalWidth", 1)
    expect(removal).to_contain_text("Accepting archives this artifact.")
    expect(removal.get_by_alt_text("Proposed")).to_have_count(0)
