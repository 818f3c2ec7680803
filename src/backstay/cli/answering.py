"""`backstay pending`, `approve`, `deny` and `answer`."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import click

from backstay.cli import keys
from backstay.cli import launch as launches
from backstay.cli.common import (
    UsageError,
    actor_option,
    command_for,
    json_option,
    print_json,
    say,
    store_option,
)
from backstay.cli.prompt import describe, edited
from backstay.core.errors import UnknownRun
from backstay.core.requests import AlreadyDecided, Decision, Kind, Request, UnknownRequest
from backstay.core.text import one_line
from backstay.store import Store, requests, runs
from backstay.store.database import Transaction

id_argument = click.argument("target", metavar="ID")


@click.command()
@click.argument("run_id", metavar="[ID]", required=False)
@store_option
@json_option
def pending(run_id: str | None, store: str | None, as_json: bool) -> None:
    """List what waits for a person: in one run and its sub-agents, or in all."""
    opened = Store(store)
    found = opened.read_sync(requests.pending, run_id)
    if as_json:
        print_json([as_fields(request) for request in found])
    else:
        say(listing(found, opened, name_store=bool(store)) or "Nothing waits for an answer.")


@click.command()
@id_argument
@click.option("--set", "changes", metavar="NAME=VALUE", multiple=True, help="Change an argument.")
@click.option("--args", metavar="JSON", help="Replace all the arguments.")
@actor_option
@store_option
@json_option
def approve(
    target: str, changes: Sequence[str], args: str | None, actor: str, **output: Any
) -> None:
    """Let a call run. ID is a request's, or a run's for all its calls that wait."""
    if changes and args is not None:
        raise UsageError("Give --set or --args, not both.")
    whole = None if args is None else _parsed(args)

    def decision(request: Request) -> Decision:
        return Decision("approved", actor, args=edited(request, changes) if changes else whole)

    _decide(target, "approval", decision, only_one=bool(changes) or args is not None, **output)


@click.command()
@id_argument
@click.argument("reason", default="")
@actor_option
@store_option
@json_option
def deny(target: str, reason: str, actor: str, **output: Any) -> None:
    """Refuse a request, or all of a run's. The model gets REASON."""
    _decide(target, None, lambda _: Decision("denied", actor, reason), only_one=False, **output)


@click.command()
@id_argument
@click.argument("text")
@actor_option
@store_option
@json_option
def answer(target: str, text: str, actor: str, **output: Any) -> None:
    """Answer the model's question. ID is the request's, or the run's."""
    _decide(
        target, "question", lambda _: Decision("answered", actor, text), only_one=True, **output
    )


def listing(found: Sequence[Request], store: Store, *, name_store: bool) -> str:
    """Each request in full, with the commands that answer it."""
    blocks = []
    for request in found:
        yes, no = (
            command_for(verb, request.id, store, name_store=name_store)
            for verb in ("approve" if request.kind == "approval" else "answer", "deny")
        )
        yes += ' "your answer"' * (request.kind == "question")
        facts = f"Request {request.id} of run {request.root_id}, {_local(request.created_at)}"
        expiry = f", expires {_local(request.expires_at)}" if request.expires_at else ""
        blocks.append(f'{facts}{expiry}\n{describe(request)}\n  {yes}\n  {no} "why"')
    return "\n\n".join(blocks)


def as_fields(request: Request) -> dict[str, Any]:
    fields: dict[str, Any] = asdict(request) | {
        "created_at": _iso(request.created_at),
        "expires_at": _iso(request.expires_at),
    }
    if request.decision:
        fields["decision"]["at"] = _iso(request.decision.at)
    return fields


def _decide(
    target: str,
    kind: Kind | None,
    decision: Callable[[Request], Decision],
    *,
    only_one: bool,
    store: str | None,
    as_json: bool,
) -> None:
    def decide_all(tx: Transaction) -> list[Request]:
        meant = _meant(tx, target, kind)
        if only_one and len(meant) > 1:
            ids = ", ".join(request.id for request in meant)
            raise UsageError(f"Run {target!r} has several such requests. Name one: {ids}")
        return [requests.decide(tx, each.id, decision(each), keys.masker()) for each in meant]

    opened = Store(store)
    decided = opened.write_sync(decide_all)
    if as_json:
        print_json([as_fields(request) for request in decided])
        return
    for request in decided:
        assert request.decision is not None
        args = request.args if request.decision.args is None else request.decision.args
        call = one_line(f"{request.tool} {json.dumps(args, ensure_ascii=False)}", 200)
        say(f"{request.decision.verdict.capitalize()} {request.id}: {call}")
    say(what_next(opened, decided[0].root_id, name_store=bool(store)))


def what_next(store: Store, run_id: str, *, name_store: bool) -> str:
    if store.read_sync(runs.get, run_id).status in ("running", "done"):
        return f"Run {run_id} needs no resuming."
    if left := store.read_sync(requests.pending, run_id):
        return (
            f"{len(left)} to answer: {command_for('pending', run_id, store, name_store=name_store)}"
        )
    if store.read_sync(launches.load, run_id) is None:
        return f"To go on, run {run_id} again from the program that started it."
    return f"To go on: {command_for('resume', run_id, store, name_store=name_store)}"


def _meant(tx: Transaction, target: str, kind: Kind | None) -> list[Request]:
    if request := requests.find(tx, target):
        return [request]
    try:
        waiting = requests.pending(tx, target)
    except UnknownRun:
        raise UnknownRequest(f"There is no request or run {target!r}.") from None
    if meant := [request for request in waiting if kind in (None, request.kind)]:
        return meant
    if waiting:
        verb = "answer" if kind == "approval" else "approve"
        raise UsageError(f"Run {target!r} waits for another kind of answer. Use `backstay {verb}`.")
    asked = requests.of_run(tx, target)
    if asked and asked[-1].decision:
        raise AlreadyDecided(asked[-1])
    raise UsageError(f"Nothing in run {target!r} waits for an answer.")


def _parsed(args: str) -> dict[str, Any]:
    try:
        value = json.loads(args)
    except ValueError as error:
        raise UsageError(f"--args is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise UsageError('--args takes a JSON object, such as {"to": "ann"}.')
    return value


def _iso(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment, UTC).isoformat("T", "seconds")


def _local(moment: float) -> str:
    return datetime.fromtimestamp(moment).strftime("%Y-%m-%d %H:%M")
