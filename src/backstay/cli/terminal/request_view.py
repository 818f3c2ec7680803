"""A request as a person sees it, and their edits to its arguments."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from difflib import get_close_matches
from typing import Any

from backstay.cli.exits import UsageError
from backstay.cli.terminal import advice
from backstay.cli.terminal.output import iso_time, local_time
from backstay.core.requests import Request, describe_wait
from backstay.core.text import printable
from backstay.store import SqlStore


def command_of(request: Request) -> str | None:
    command = request.args.get("command")
    return command if request.tool == "execute" and isinstance(command, str) else None


def describe(request: Request) -> str:
    """The whole request as text. The model's words stand behind a bar, so cannot pose as ours."""
    who = "The agent" if request.run_id == request.root_id else "A sub-agent"
    shown, defaults = dict(request.args), dict(request.defaults)
    if request.kind == "question":
        title, lines = f"{who} asks:", [shown.pop("question")] if "question" in shown else []
    elif command_of(request) is not None:
        title, lines = f"{who} wants to run, outside any sandbox:", [shown.pop("command")]
        defaults.pop("ask_outside", None)  # the title says it, whoever has asked
    else:
        title, lines = f"{who} wants to call {json.dumps(request.tool)[1:-1]}:", []
    lines += [f"{_bare(name)}: {_value(value)}" for name, value in shown.items()]
    lines += [f"{_bare(name)} (default): {_value(it)}" for name, it in defaults.items()]
    body = printable("\n".join(map(str, lines)) or "(no arguments)")
    return "\n".join([title, *(f"  │ {line}" for line in body.split("\n"))])


def edited(request: Request, changes: Iterable[str]) -> dict[str, Any]:
    """The arguments after changes like `to=ann`. Text stays text; other values are JSON."""
    args = dict(request.args)
    for change in changes:
        name, equals, value = change.partition("=")
        if not (name and equals):
            raise UsageError(f"A change is written NAME=VALUE, not {change!r}.")
        if name not in args and (near := get_close_matches(name, request.args, 1, 0.8)):
            # An answer cannot be taken back, so a slip must not become a new argument.
            raise UsageError(f"The call has no argument {name!r}. Did you mean {near[0]!r}?")
        try:
            args[name] = value if isinstance(args.get(name), str) else json.loads(value)
        except ValueError:
            args[name] = value
    return args


def listing(found: Sequence[Request], store: SqlStore) -> str:
    """Each request in full, with the commands that answer it."""
    blocks = []
    for request in found:
        if not request.is_for_people:
            wake = f"\n  {advice.command('signal', request.key, store)}" if request.key else ""
            blocks.append(f"Run {request.root_id}: {describe_wait(request)}{wake}")
            continue
        yes, no = (
            advice.command(verb, request.id, store)
            for verb in ("approve" if request.kind == "approval" else "answer", "deny")
        )
        yes += ' "your answer"' * (request.kind == "question")
        facts = f"Request {request.id} of run {request.root_id}, {local_time(request.created_at)}"
        expiry = f", expires {local_time(request.expires_at)}" if request.expires_at else ""
        blocks.append(f'{facts}{expiry}\n{describe(request)}\n  {yes}\n  {no} "why"')
    return "\n\n".join(blocks)


def as_fields(request: Request) -> dict[str, Any]:
    fields: dict[str, Any] = asdict(request) | {
        "created_at": iso_time(request.created_at),
        "expires_at": iso_time(request.expires_at),
    }
    del fields["key_id"]
    if request.decision:
        fields["decision"]["at"] = iso_time(request.decision.at)
    return fields


def _bare(name: str) -> str:
    return name if name.isidentifier() else json.dumps(name)


def _value(value: object) -> str:
    """A value as text. Further lines are indented, so that none looks like another argument."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.replace("\n", "\n    ")
