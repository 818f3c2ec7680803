"""`backstay show`."""

import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import click

from backstay.cli import launches
from backstay.cli.commands import options
from backstay.cli.commands.runs import run_fields
from backstay.cli.exits import UsageError, by_signal
from backstay.cli.terminal import advice, step_view
from backstay.cli.terminal.follow import MARGIN, event_line, print_until_ended
from backstay.cli.terminal.output import (
    format_spend,
    iso_time,
    print_json,
    say,
    spend_fields,
)
from backstay.core.money import Spend
from backstay.core.text import counted, one_line
from backstay.store import SqlStore, checks, events, ledger, runs, sent, timeline
from backstay.store.database import Transaction


@click.command()
@options.optional_run_id
@options.number("--last", 0, 10**9, 100, "How many steps; 0 shows all.")
@click.option("--step", type=int, metavar="N", help="Only this step, with its results whole.")
@click.option("--request", is_flag=True, help="With --step: what the model was sent for it.")
@click.option("--grep", metavar="TEXT", help="Find the steps that mention this, or changed it.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing until the run has ended.")
@options.store_and_json
def show(
    run_id: str | None,
    last: int,
    step: int | None,
    request: bool,
    grep: str | None,
    follow: bool,
    store: SqlStore,
    as_json: bool,
) -> None:
    """Explain a run: what it did, and how it stands.

    With no ID it is this folder's latest run.
    """
    if request and step is None:
        raise UsageError("--request needs --step N.")
    if grep is not None and (step is not None or not grep):
        raise UsageError("--grep takes some text, and searches all steps, so give no --step.")
    run_id = store.read_sync(launches.find_run, run_id).id
    if follow:
        if as_json or step is not None or grep:
            raise UsageError("--follow goes with none of --json, --step and --grep.")
        with suppress(KeyboardInterrupt):
            sys.exit(print_until_ended(store, run_id, last))
        sys.exit(by_signal())
    if step is None and grep is None:
        _print_run(store, run_id, last, as_json)
        return
    from backstay.workspace import looking_back

    if step is None:
        matches = store.read_sync(looking_back.search, run_id, grep or "")
        step_view.print_matches(matches, run_id, as_json)
    elif request:
        step_view.print_request(store.read_sync(sent.request, run_id, step), as_json)
    else:
        step_view.print_step(store.read_sync(looking_back.step, run_id, step), as_json)


def _print_run(store: SqlStore, run_id: str, last: int, as_json: bool) -> None:
    report = store.read_sync(_gather, run_id, last)
    if as_json:
        print_json(report.as_fields())
        return
    facts = report.facts
    for name in ("id", "parent", "status", "task", "folder", "model", "steps", "attempts"):
        if facts[name] is not None:
            say(f"{name.capitalize():9} {one_line(str(facts[name]), 300)}")
    if sandbox := facts["sandbox"]:
        say(f"Sandbox   {one_line(sandbox['text'], 1_000)}")
        if sandbox["level"] not in ("off", "none"):
            say("          One that a person approves runs outside.")
    if facts["check"]:
        say(f"Check     {one_line(checks.Check(**facts['check']).describe(), 1_000)}")
    if report.spend.requests:
        say(f"Cost      {format_spend(report.spend)}")
    say("\n".join(["", *report.lines()]))
    if facts["parent"] is None and facts["status"] not in ("done", "running"):
        say(f"\n{advice.how_to_resume(facts['id'], store)}")


@dataclass
class _Report:
    """What `show` prints of a run and its sub-agents."""

    facts: dict[str, Any]
    log: list[events.Event]
    spend: Spend
    """What it spent, including its sub-agents."""
    children: list["_Report"]
    started_by: tuple[int | None, str | None]
    """For a sub-agent, its parent's step and call."""

    def as_fields(self) -> dict[str, Any]:
        return self.facts | {
            "cost": spend_fields(self.spend),
            "events": [{"at": iso_time(e.at), "kind": e.kind, **e.data} for e in self.log],
            "subagents": [child.as_fields() for child in self.children],
        }

    def lines(self) -> list[str]:
        steps = self.facts["timeline"]
        placed = list(map(event_line, self.log))
        if steps and (earlier := steps[0]["step"] - 1):
            left_out = f"({counted(earlier, 'earlier step')}; --last 0 shows them)"
            placed.append((-1, 0, MARGIN + left_out))
        for step in steps:
            text = textwrap.indent("\n".join(self._block(step)), MARGIN).lstrip()
            placed.append((step["step"], 0, f"{step['step']:>4}  {text}"))
        return [line for *_, line in sorted(placed, key=lambda line: line[:2])]

    def _block(self, step: dict[str, Any]) -> Iterator[str]:
        if said := step["text"].strip():
            yield one_line(said, 200) if step["calls"] else said
        for call in step["calls"]:
            yield f"● {timeline.describe_call(call['tool'], call.get('args'))}"
            inside = [it for it in self.children if it.started_by == (step["step"], call["id"])]
            for child in inside:
                facts, usd = child.facts, format_spend(child.spend)
                steps = counted(facts["steps"], "step")
                yield f"  Sub-agent {facts['id']}: {facts['status']}, {steps}, {usd}"
                yield from child.lines()
            if not inside:
                outcome = "" if call["outcome"] == "ok" else f"({call['outcome']}) "
                summary = call.get("summary") or one_line(call.get("result", ""), 300)
                yield f"  {outcome}{summary}".rstrip()


def _gather(tx: Transaction, run_id: str, last: int) -> _Report:
    run, inside = runs.get(tx, run_id), defaultdict(list)
    for each in runs.descendants(tx, run.id):
        inside[each.parent].append(each)
    spent = ledger.of_run(tx, run.root, run.root, "run")

    def report_on(run: runs.RunRow) -> _Report:
        launch, outcome = launches.load(tx, run.id), runs.detail(tx, run.id, "outcome") or {}
        first = max(0, run.steps - last + 1) if last else 0
        facts = {
            **run_fields(run, checks.latest(tx, run.id)),
            "task": launch.task if launch else runs.task_of(tx, run),
            "folder": launch and launch.folder,
            "sandbox": runs.sandbox_of(tx, run.id),
            "model": (runs.detail(tx, run.id, "setup") or {}).get("model"),
            **{name: outcome.get(name) for name in ("output", "error")},
            "timeline": timeline.load(tx, run.id, from_step=first, whole=True),
        }
        log = [e for e in events.read(tx, runs.stream(run.id)) if e.data["step"] >= first - 1]
        children = list(map(report_on, inside[run.id]))
        own = [spent[run.id]] if run.id in spent else []
        spends = [*own, *(child.spend for child in children)] if run.parent else spent.values()
        return _Report(
            facts, log, Spend.total(spends), children, (run.parent_step, run.parent_call)
        )

    return report_on(run)
