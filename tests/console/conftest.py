"""Consoles on each database or on one, and a browser to open them in."""

import shutil

import pytest

from backstay import (
    Artifact,
    Store,
)
from backstay.runner.scheduler import Scheduler
from tests.console.support import PLAN
from tests.support.console import Console, now
from tests.support.helpers import missing


class Release(Artifact):
    name: str
    day: str = "Friday"
    owner: str = "nobody"


@pytest.fixture
def console(store):
    with Console(store, types={"releases/*": Release}) as console:
        yield console


@pytest.fixture
def one(tmp_path):
    """For what does not depend on the database."""
    with Console(Store(tmp_path / "runs.db")) as console:
        yield console


@pytest.fixture
def _short_handover(monkeypatch):
    """A console that stops would wait 25 s for a request that the test holds."""
    monkeypatch.setitem(Scheduler.__init__.__kwdefaults__, "handover_seconds", 0.1)


@pytest.fixture(scope="module")  # Playwright keeps the thread's event loop while it runs
def browser():
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        missing("Chromium is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def ws(store):
    ws = store.workspace("launch", actor="bob", types={"releases/*": Release})
    now(ws.write("plan.md", PLAN))
    return ws


@pytest.fixture
def visit(browser, store):
    """Opens a page of a new console. No script may fail, and nothing may come from elsewhere."""
    opened, faults = [], []

    def visit(path, *, phone=False, **options):
        console = Console(store, types={"releases/*": Release}, **options).__enter__()
        screen = {"viewport": {"width": 360, "height": 700}, "has_touch": True} if phone else {}
        context = browser.new_context(reduced_motion="reduce", **screen)
        opened.append((context, console))
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("request", lambda r: console.url in r.url[:40] or faults.append(r.url))
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page.goto(f"{console.url}{path}{'&' if '?' in path else '?'}token={console.token()}")
        page.wait_for_selector("#rail")
        page.console = console
        return page

    yield visit
    for context, console in opened:
        context.close()
        console.__exit__()
    assert faults == []
