"""What the tests in real Chromium share."""

import pytest

WORKSPACE = "/workspace?name=launch&path=plan.md"
_DATABASES = ["sqlite", pytest.param("postgres", marks=pytest.mark.exhaustive)]
IN_A_BROWSER = [pytest.mark.slow, pytest.mark.parametrize("store", _DATABASES, indirect=True)]


def go(page, path):
    page.goto(page.console.url + path)
    page.wait_for_selector("#rail")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def retype(page, old, new):
    editor = page.get_by_label("Text of")
    editor.fill(editor.input_value().replace(old, new))


def update(page):
    """Bring the next live update forward, as coming back to the tab does."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def lose_next_answer(page, address):
    """The next change to this address reaches the server, but its answer does not come back."""

    def lose(route):
        route.fetch()
        route.abort()

    page.route(f"**/api/{address}*", lose, times=1)
