"""`backstay runs` and `backstay show`."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import click

from backstay.cli import costs
from backstay.cli import launch as launches
from backstay.cli.common import (
    command_for,
    json_option,
    print_json,
    print_table,
    run_id_argument,
    say,
    store_option,
)
from backstay.core.money import Spend, format_usd
from backstay.core.text import one_line
from backstay.store import Store, events, journal, ledger, timeline
from backstay.store import runs as stored
from backstay.store.database import Transaction

_MARGIN = " " * 6


@click.command()
@click.option("--limit", type=click.IntRange(1, 10**9), default=20, help="How many, newest first.")
@store_option
@json_option
def runs(limit: int, store: str | None, as_json: bool) -> None:
    """List runs."""
    found = Store(store).read_sync(lambda tx: [_listed(tx, r) for r in stored.recent(tx, limit)])
    if as_json:
        print_json(
            [
                _with_cost(*family[0]) | {"subagents": [_with_cost(*child) for child in family[1:]]}
                for family in found
            ]
        )
    elif not found:
        say('No runs yet. Start one with: backstay run "your task"')
    else:
        rows = []
        for family in found:
            rows += [_row(*each) for each in family[: 1 + costs.SHOWN_SUBAGENTS]]
            if (more := len(family) - 1 - costs.SHOWN_SUBAGENTS) > 0:
                rows.append([f"  ({more:,} more)", *[""] * 5])
        print_table(["ID", "STATUS", "STEPS", "COST", "STARTED", "TASK"], rows)


def _listed(tx: Transaction, run: stored.Run) -> list[tuple[stored.Run, Decimal | None]]:
    """A run, and then its sub-agents. The cost of each includes that of those inside it."""
    return [(each, ledger.run_usd(tx, each.id)) for each in (run, *stored.descendants(tx, run.id))]


def _with_cost(run: stored.Run, usd: Decimal | None) -> dict[str, Any]:
    return {**_summary(run), "usd": usd if usd is None else float(usd)}


def _row(run: stored.Run, usd: Decimal | None) -> list[str]:
    name, title = "  " * bool(run.parent) + run.id, one_line(run.title, 50)
    return [name, run.status, str(run.steps), format_usd(usd), _local(run.created_at), title]


@click.command()
@run_id_argument
@click.option("--last", type=click.IntRange(0), default=100, help="How many steps; 0 shows all.")
@store_option
@json_option
def show(run_id: str, last: int, store: str | None, as_json: bool) -> None:
    """Explain a run: what it did, and how it stands."""
    opened = Store(store)
    report = opened.read_sync(_gather, run_id, last)
    if as_json:
        print_json(report.as_fields())
        return
    facts = report.facts
    for name in ("id", "parent", "status", "task", "folder", "model", "steps", "attempts"):
        if facts[name] is not None:
            say(f"{name.capitalize():9} {one_line(str(facts[name]), 300)}")
    if report.spend.requests:
        say(f"Cost      {costs.describe(report.spend)}")
    say("\n".join(["", *report.lines()]))
    if facts["folder"] and facts["status"] not in ("done", "running"):
        say(f"\nTo go on: {command_for('resume', run_id, opened, name_store=bool(store))}")


@dataclass
class _Report:
    facts: dict[str, Any]
    log: list[events.Event]
    spend: Spend
    """With that of its sub-agents."""
    children: list["_Report"]

    def as_fields(self) -> dict[str, Any]:
        return self.facts | {
            "cost": costs.as_fields(self.spend),
            "events": [{"at": _iso(e.at), "kind": e.kind, **e.data} for e in self.log],
            "subagents": [child.as_fields() for child in self.children],
        }

    def lines(self) -> list[str]:
        steps = self.facts["timeline"]
        placed = [
            (e.data["step"], 1, f"{_MARGIN}{_local(e.at)}  {timeline.describe_event(e)}")
            for e in self.log
        ]
        if steps and (earlier := steps[0]["step"] - 1):
            placed.append((-1, 0, f"{_MARGIN}({earlier:,} earlier steps; --last 0 shows them)"))
        for step in steps:
            text = textwrap.indent("\n".join(self._block(step)), _MARGIN).lstrip()
            placed.append((step["step"], 0, f"{step['step']:>4}  {text}"))
        return [line for *_, line in sorted(placed, key=lambda line: line[:2])]

    def _block(self, step: dict[str, Any]) -> Iterator[str]:
        if said := step["text"].strip():
            yield one_line(said, 200) if step["calls"] else said
        for call in step["calls"]:
            yield f"● {timeline.describe_call(call['tool'], call.get('args'))}"
            place = step["step"], call["id"]
            inside = [
                c
                for c in self.children
                if (c.facts["parent_step"], c.facts["parent_call"]) == place
            ]
            for child in inside:
                facts, usd = child.facts, costs.describe(child.spend)
                yield f"  Sub-agent {facts['id']}: {facts['status']}, {facts['steps']} steps, {usd}"
                yield from child.lines()
            if not inside:
                outcome = "" if call["outcome"] == "ok" else f"({call['outcome']}) "
                yield f"  {outcome}{call.get('summary') or call.get('result', '')}".rstrip()


def _gather(tx: Transaction, run_id: str, last: int) -> _Report:
    run, inside = stored.get(tx, run_id), defaultdict(list)
    for each in stored.descendants(tx, run_id):
        inside[each.parent].append(each)
    spent = ledger.of_run(tx, run.root, run.root, "run")

    def report_on(run: stored.Run) -> _Report:
        launch = launches.load(tx, run.id)
        first = max(0, run.steps - last + 1) if last else 0
        facts = {
            **_summary(run),
            "task": launch.task if launch else stored.task_of(tx, run),
            "folder": launch and launch.folder,
            "model": (stored.detail(tx, run.id, "setup") or {}).get("model"),
            **{"output": None, "error": None, **(stored.detail(tx, run.id, "outcome") or {})},
            "timeline": timeline.steps_of(journal.load(tx, run.id, from_step=first)),
        }
        log = [e for e in events.read(tx, stored.stream(run.id)) if e.data["step"] >= first - 1]
        children = list(map(report_on, inside[run.id]))
        own = [spent[run.id]] if run.id in spent else []
        spends = [*own, *(child.spend for child in children)] if run.parent else spent.values()
        return _Report(facts, log, Spend.total(spends), children)

    return report_on(run)


def _summary(run: stored.Run) -> dict[str, Any]:
    fields = asdict(run)
    times = {"created_at": _iso(run.created_at), "updated_at": _iso(run.updated_at)}
    return {"task": fields.pop("title"), **fields, **times}


def _iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")


def _local(moment: float) -> str:
    return datetime.fromtimestamp(moment).strftime("%Y-%m-%d %H:%M:%S")
