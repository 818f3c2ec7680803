"""How long the console's pages take to open in Chromium, on a large store beside a small one.

`python -m benchmarks.console [POSTGRESQL_URL]`. The database must be empty.
"""

import asyncio
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from backstay import CostTracking, Durable, Store, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.console import Console

RUNS, STEPS, OPENINGS = 100_000, 5_000, 7
PAGES = {
    "a run": "/runs/long",
    "its first steps": "/runs/long?last=50",
    "the list of runs": "/runs",
    "a search that finds nothing": "/runs?q=absent",
    "the inbox": "/",
    "spend": "/spend",
}


def fetch(n: int) -> str:
    return f"Result {n}\n" + "A line of a tool's result.\n" * 75


WATCH = """
window.drawn = new Promise(function watch(done) {
  const isShown = document.querySelector("#rail")?.checkVisibility({ visibilityProperty: true });
  isShown ? done(performance.now()) : requestAnimationFrame(() => watch(done));
});
"""


def record(store, steps):
    script = [[f"Fetching **{n}**.", Call("fetch", n=n)] for n in range(steps - 1)]
    agent = create_deep_agent(
        ScriptedModel(
            [*script, "Done."], model="anthropic:claude-sonnet-4-6", context_window=30_000
        ),
        tools=[fetch],
        cost_tracking=CostTracking(budget_usd=1_000),
        durable=Durable(store),
    )
    asyncio.run(agent.run("Fetch everything", run_id="long"))


def add_runs(tx, count):
    """Rows only, since these runs are never opened. One in 50 has failed."""
    numbers = (
        "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?) "
    )
    tx.execute(
        f"{numbers} INSERT INTO backstay_runs "
        "(id, root, title, status, attempts, steps, created_at, updated_at) "
        "SELECT 'run-' || n, 'run-' || n, 'Check the export of customer ' || n, "
        "CASE WHEN n = n / 50 * 50 THEN 'failed' ELSE 'done' END, 1, 1, {now} - n, {now} - n "
        "FROM numbers",
        count,
    )
    tx.execute(
        "INSERT INTO backstay_balances SELECT 'run:' || id, 90000000, 0 FROM backstay_runs "
        "WHERE id <> 'long'"
    )
    tx.execute(
        "INSERT INTO backstay_charges (id, run, root, at, day, model, confirmed, amount, "
        "input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, tenant) "
        "SELECT id, id, id, created_at, ?, 'model', 1, 90000000, 2000, 200, 0, 0, tenant "
        "FROM backstay_runs WHERE id <> 'long'",
        time.strftime("%Y-%m-%d", time.gmtime()),
    )


def open_pages(store):
    """Milliseconds from navigation until the page is shown: the median and the slowest."""
    took = {}
    with Console(store) as console, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.add_init_script(WATCH)
        page.goto(f"{console.url}/workspaces?token={console.token()}")
        page.evaluate("drawn")
        for name, path in PAGES.items():
            times = []
            for _ in range(OPENINGS):
                page.goto(console.url + path)
                times.append(page.evaluate("drawn"))
            took[name] = median(times), max(times)
    return took


def main():
    with tempfile.TemporaryDirectory() as folder:
        small = Store(Path(folder, "small.db"))
        large = Store(sys.argv[1] if sys.argv[1:] else Path(folder, "large.db"))
        for store, steps, runs in ((small, 50, 50), (large, STEPS, RUNS)):
            record(store, steps)
            store.write_sync(add_runs, runs)
        baseline = open_pages(small)
        for name, (usual, slowest) in open_pages(large).items():
            ratio = usual / baseline[name][0]
            print(
                f"{name:30} {usual:5.0f} ms, slowest {slowest:5.0f}  {ratio:4.1f} x a small store"
            )


if __name__ == "__main__":
    main()
