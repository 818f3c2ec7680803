"""`backstay pending`, `approve`, `deny` and `answer`."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import click

from backstay.cli import providers
from backstay.cli.commands import options
from backstay.cli.exits import UsageError
from backstay.cli.terminal import advice, request_view
from backstay.cli.terminal.output import print_json, say
from backstay.core.errors import UnknownRun
from backstay.core.requests import AlreadyDecided, Decision, Kind, Request, UnknownRequest
from backstay.core.text import one_line
from backstay.store import SqlStore, folder_log, requests, runs
from backstay.store.database import Transaction

_PAUSED_RUNS = 100

id_argument = click.argument("target", metavar="ID")


@click.command()
@options.optional_run_id
@options.store_and_json
def pending(run_id: str | None, store: SqlStore, as_json: bool) -> None:
    """List what waits: for a person, a signal or a time.

    That is in run ID and its sub-agents, or else in all runs.
    """
    found = store.read_sync(requests.pending, run_id, of_people=False)
    staged = [id for id in store.read_sync(folder_log.staging) if run_id in (None, id)]
    paused = {run.id for run in store.read_sync(runs.recent, _PAUSED_RUNS, status="waiting")}
    others = [("review", id, advice.how_to_review(id, store)) for id in staged]
    for id in sorted(paused - {request.root_id for request in found}):
        if run_id in (None, id) and store.read_sync(requests.of_run, id):
            said = f"Run {id} has its answers. {advice.how_to_resume(id, store)}"
            others.append(("resume", id, said))
    if as_json:
        rest = [
            {"id": id, "run_id": id, "root_id": id, "kind": k, "advice": it} for k, id, it in others
        ]
        print_json([*map(request_view.as_fields, found), *rest])
        return
    blocks = [request_view.listing(found, store)] * bool(found) + [said for *_, said in others]
    say("\n\n".join(blocks) or "Nothing waits for an answer.")


@click.command()
@id_argument
@click.option("--set", "changes", metavar="NAME=VALUE", multiple=True, help="Change an argument.")
@click.option("--args", metavar="JSON", help="Replace all the arguments.")
@options.actor
@options.store_and_json
def approve(
    target: str, changes: Sequence[str], args: str | None, actor: str, **output: Any
) -> None:
    """Let a call run. ID is a request's, or a run's for all its calls that wait."""
    if changes and args is not None:
        raise UsageError("Give --set or --args, not both.")
    whole = None if args is None else _parsed(args)

    def decision(request: Request) -> Decision:
        args = request_view.edited(request, changes) if changes else whole
        return Decision("approved", actor, args=args)

    _decide(target, "approval", decision, only_one=bool(changes) or args is not None, **output)


@click.command()
@id_argument
@click.argument("reason", default="")
@options.actor
@options.store_and_json
def deny(target: str, reason: str, actor: str, **output: Any) -> None:
    """Refuse a request, or all of a run's. The model gets REASON."""
    _decide(target, None, lambda _: Decision("denied", actor, reason), only_one=False, **output)


@click.command()
@id_argument
@click.argument("text")
@options.actor
@options.store_and_json
def answer(target: str, text: str, actor: str, **output: Any) -> None:
    """Answer the model's question. ID is the request's, or the run's."""
    _decide(
        target, "question", lambda _: Decision("answered", actor, text), only_one=True, **output
    )


def _decide(
    target: str,
    kind: Kind | None,
    decision: Callable[[Request], Decision],
    *,
    only_one: bool,
    store: SqlStore,
    as_json: bool,
) -> None:
    def decide_all(tx: Transaction) -> list[Request]:
        chosen = _requests_for(tx, target, kind)
        if only_one and len(chosen) > 1:
            ids = ", ".join(request.id for request in chosen)
            raise UsageError(f"Run {target!r} has several such requests. Name one: {ids}")
        return [requests.decide(tx, each.id, decision(each), providers.masker()) for each in chosen]

    decided = store.write_sync(decide_all)
    if as_json:
        print_json(list(map(request_view.as_fields, decided)))
        return
    for request in decided:
        assert request.decision is not None
        args = request.args if request.decision.args is None else request.decision.args
        call = one_line(f"{request.tool} {json.dumps(args, ensure_ascii=False)}", 200)
        say(f"{request.decision.verdict.capitalize()} {request.id}: {call}")
    say(advice.how_to_resume(decided[0].root_id, store))


def _requests_for(tx: Transaction, target: str, kind: Kind | None) -> list[Request]:
    if request := requests.find(tx, target):
        return [request]
    try:
        waiting = requests.pending(tx, target)
    except UnknownRun:
        raise UnknownRequest(f"There is no request or run {target!r}.") from None
    if chosen := [request for request in waiting if kind in (None, request.kind)]:
        return chosen
    if waiting:
        verb = "answer" if kind == "approval" else "approve"
        raise UsageError(f"Run {target!r} waits for another kind of answer. Use `backstay {verb}`.")
    earlier = requests.of_run(tx, target)
    if earlier and earlier[-1].decision:
        raise AlreadyDecided(earlier[-1])
    raise UsageError(f"Nothing in run {target!r} waits for an answer.")


def _parsed(args: str) -> dict[str, Any]:
    try:
        value = json.loads(args)
    except ValueError as error:
        raise UsageError(f"--args is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise UsageError('--args takes a JSON object, such as {"to": "ann"}.')
    return value
