"""`backstay runs` and `backstay show`."""

import textwrap
from dataclasses import asdict
from datetime import UTC, datetime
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


@click.command()
@click.option("--limit", type=click.IntRange(1, 10**9), default=20, help="How many, newest first.")
@store_option
@json_option
def runs(limit: int, store: str | None, as_json: bool) -> None:
    """List runs."""
    found = Store(store).read_sync(
        lambda tx: [(run, ledger.run_usd(tx, run.id)) for run in stored.recent(tx, limit)]
    )
    if as_json:
        print_json(
            [{**_summary(run), "usd": usd if usd is None else float(usd)} for run, usd in found]
        )
    elif not found:
        say('No runs yet. Start one with: backstay run "your task"')
    else:
        rows = [
            [
                r.id,
                r.status,
                str(r.steps),
                format_usd(usd),
                _local(r.created_at),
                one_line(r.title, 50),
            ]
            for r, usd in found
        ]
        print_table(["ID", "STATUS", "STEPS", "COST", "STARTED", "TASK"], rows)


@click.command()
@run_id_argument
@click.option("--last", type=click.IntRange(0), default=100, help="How many steps; 0 shows all.")
@store_option
@json_option
def show(run_id: str, last: int, store: str | None, as_json: bool) -> None:
    """Explain a run: what it did, and how it stands."""
    opened = Store(store)
    report, log = opened.read_sync(_gather, run_id, last)
    spend = Spend.total(opened.read_sync(ledger.of_run, run_id, run_id, "model").values())
    if as_json:
        listed = [{"at": _iso(event.at), "kind": event.kind, **event.data} for event in log]
        print_json({**report, "cost": costs.as_fields(spend), "events": listed})
        return
    for name in ("id", "status", "task", "folder", "model", "steps", "attempts"):
        if report[name] is not None:
            say(f"{name.capitalize():9} {one_line(str(report[name]), 300)}")
    if spend.requests:
        say(f"Cost      {costs.describe(spend)}")
    say("")
    _print_timeline(report["timeline"], log)
    if report["folder"] and report["status"] not in ("done", "running"):
        say(f"\nTo go on: {command_for('resume', run_id, opened, name_store=bool(store))}")


def _gather(tx: Transaction, run_id: str, last: int) -> tuple[dict[str, Any], list[events.Event]]:
    run, launch = stored.get(tx, run_id), launches.load(tx, run_id)
    first = max(0, run.steps - last + 1) if last else 0
    report = {
        **_summary(run),
        "task": launch.task if launch else run.title,
        "folder": launch and launch.folder,
        "model": (stored.detail(tx, run_id, "setup") or {}).get("model"),
        **{"output": None, "error": None, **(stored.detail(tx, run_id, "outcome") or {})},
        "timeline": timeline.steps_of(journal.load(tx, run_id, from_step=first)),
    }
    log = events.read(tx, stored.stream(run_id))
    return report, [event for event in log if event.data["step"] >= first - 1]


def _print_timeline(steps: list[dict[str, Any]], log: list[events.Event]) -> None:
    if steps and steps[0]["step"] > 1:
        say(f"      ({steps[0]['step'] - 1:,} earlier steps; --last 0 shows them)")
    lines = [
        (e.data["step"], 1, f"      {_local(e.at)}  {timeline.describe_event(e)}") for e in log
    ]
    for step in steps:
        said = step["text"].strip()
        block = [one_line(said, 200) if step["calls"] else said] if said else []
        for call in step["calls"]:
            outcome = "" if call["outcome"] == "ok" else f"({call['outcome']}) "
            block.append(f"● {timeline.describe_call(call['tool'], call.get('args'))}")
            block.append(f"  {outcome}{call.get('summary') or call.get('result', '')}".rstrip())
        text = textwrap.indent("\n".join(block), " " * 6).lstrip()
        lines.append((step["step"], 0, f"{step['step']:>4}  {text}"))
    for *_, line in sorted(lines, key=lambda line: line[:2]):
        say(line)


def _summary(run: stored.Run) -> dict[str, Any]:
    fields = asdict(run)
    times = {"created_at": _iso(run.created_at), "updated_at": _iso(run.updated_at)}
    return {"task": fields.pop("title"), **fields, **times}


def _iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")


def _local(moment: float) -> str:
    return datetime.fromtimestamp(moment).strftime("%Y-%m-%d %H:%M:%S")
