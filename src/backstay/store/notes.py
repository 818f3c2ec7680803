"""The messages, decisions and changes that a thread has missed, found without a log scan."""

from collections.abc import Container
from dataclasses import dataclass

from backstay.store import artifacts, events
from backstay.store.database import Transaction
from backstay.store.events import Event

_BY_WRITER = (
    "SELECT version, nth_by_writer, actor FROM backstay_revisions "
    "WHERE artifact = ? AND writer = ? AND seq > ? AND seq <= ? ORDER BY seq"
)


@dataclass(frozen=True)
class Changed:
    """`actors` made `count` revisions of `path`, from version `first` to version `last`."""

    path: str
    first: int
    last: int
    count: int
    actors: list[str]
    archived: bool
    """Whether version `last` archived it."""


@dataclass(frozen=True)
class Notes:
    until: int
    messages: list[Event]
    decisions: list[Event]
    changes: list[Changed]


def deliver(tx: Transaction, space: str, thread: str, seq: int) -> None:
    """Address an event to a thread."""
    tx.execute("INSERT INTO backstay_inbox VALUES (?, ?, ?)", space, thread, seq)


def gather(
    tx: Transaction,
    space: str,
    thread: str,
    paths: Container[str],
    *,
    after: int,
    until: int | None,
    exclude: str | None,
) -> Notes:
    last = events.last(tx, space)
    until = last if until is None else min(until, last)
    if until <= after:
        return Notes(until, [], [], [])
    addressed = "SELECT seq FROM backstay_inbox WHERE space = ? AND thread = ?"
    clauses = f"seq IN ({addressed} AND seq > ? AND seq <= ?) ORDER BY seq"
    inbox = events.select(tx, space, clauses, space, thread, after, until)
    own = exclude and artifacts.writer(exclude, thread)
    touched = [path for path in artifacts.changed_after(tx, space, after) if path in paths]
    changes = [_changed(tx, space, path, after, until, own) for path in touched]
    return Notes(
        until,
        messages=[event for event in inbox if event.kind == "thread.message"],
        decisions=[event for event in inbox if _is_decision(event, exclude)],
        changes=[change for change in changes if change],
    )


def _is_decision(event: Event, exclude: str | None) -> bool:
    return event.kind != "thread.message" and event.data["actor"] != exclude


def _changed(
    tx: Transaction, space: str, path: str, after: int, until: int, own: str | None
) -> Changed | None:
    # Each writer's revisions are numbered, so the two at the ends give the count between them.
    spans, artifact, writer = [], artifacts.identify(space, path), ""
    while writer := _next_writer(tx, artifact, writer):
        where = artifact, writer, after, until
        if writer != own and (start := tx.row(f"{_BY_WRITER} LIMIT 1", *where)):
            [end] = tx.rows(f"{_BY_WRITER} DESC LIMIT 1", *where)
            spans.append((start[0], end[0], end[1] - start[1] + 1, start[2]))
    if not spans:
        return None
    firsts, lasts, counts, actors = zip(*sorted(spans), strict=True)
    last = artifacts.find(tx, space, path, max(lasts))
    assert last is not None
    named = list(dict.fromkeys(actors))
    return Changed(path, firsts[0], last.version, sum(counts), named, last.archived)


def _next_writer(tx: Transaction, artifact: str, writer: str) -> str:
    following = tx.value(
        "SELECT writer FROM backstay_revisions WHERE artifact = ? AND writer > ? "
        "ORDER BY writer LIMIT 1",
        *(artifact, writer),
    )
    return following or ""
