"""What the model was sent, read from the journal. This is part of the store's format.

A request is a list of items: its settings, instructions, tools and the parts of its messages. It
is recorded with its response, as a change to the request before it:

    {"after": 7, "items": [[0, 40], {"kind": "request", "tokens": 512, "part": {...}}]}

`after` is the number of the entry that has that earlier request, and `[0, 40]` keeps its first 40
items. A new item leaves out a field that another entry holds: its `"from": [field, entry, *path]`
says where. So a step adds about a hundred bytes, however long the history is.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import getitem
from typing import Any

from backstay.core.codec import Damaged
from backstay.core.errors import UnknownStep
from backstay.store import journal, runs, timeline
from backstay.store.database import Transaction
from backstay.store.journal import Entry

Item = dict[str, Any]


@dataclass(frozen=True)
class Sent:
    """A request to the model. Each instruction, tool and part has its share of the `tokens`."""

    step: int
    model: str | None
    is_exact: bool
    """If not, the request was not recorded, and this is only what the run's steps hold."""
    is_answered: bool
    tokens: int
    is_counted: bool
    """Whether the provider counted the tokens. How they are shared out is always an estimate."""
    settings: dict[str, Any]
    instructions: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    messages: list[dict[str, Any]]


def request(tx: Transaction, run_id: str, step: int) -> Sent:
    """The model request of a step, or the last one if the step made several."""
    run = runs.get(tx, run_id)
    entries = journal.load(tx, run_id, to_step=step) if 0 < step <= run.steps + 1 else []
    of_step = [entry for entry in entries if entry.step == step]
    entry = _last(of_step, "model") or _last(of_step, "unanswered")
    if entry is None:
        raise UnknownStep.of(run_id, step, run.steps)
    content = entry.content()
    response = content.get("value", {})
    if "sent" in content:
        items = _items_of(entries, entry)
    else:
        items = list(_pieced_together(tx, run, [e for e in entries if e.step < step]))
    counted = response.get("usage", {}).get("input_tokens", 0) * ("sent" in content)
    parts: dict[str, list[Item]] = {"settings": [], "instructions": [], "tool": []}
    messages: list[dict[str, Any]] = []
    for item, tokens in zip(items, _shared_out(counted, items), strict=True):
        part = {name: it for name, it in item["part"].items() if it is not None}
        if (kind := item["kind"]) not in parts and (not messages or messages[-1]["kind"] != kind):
            messages.append({"kind": kind, "parts": []})
        (parts[kind] if kind in parts else messages[-1]["parts"]).append({**part, "tokens": tokens})
    setup = next(iter(parts["settings"]), {})
    return Sent(
        step=step,
        model=setup.get("model") or response.get("model_id") or response.get("model_name"),
        is_exact="sent" in content,
        is_answered=entry.kind == "model",
        tokens=counted or sum(item["tokens"] for item in items),
        is_counted=bool(counted),
        settings=setup.get("settings", {}),
        instructions=parts["instructions"],
        tools=parts["tool"],
        messages=messages,
    )


def describe_part(part: dict[str, Any]) -> tuple[str, str]:
    """A title for an instruction, a tool or a part of a message, and its text."""
    if "parameters" in part:
        schema = json.dumps(part["parameters"], ensure_ascii=False)
        return part["name"], f"{part.get('description', '')}\n{schema}".strip()
    outcome = part.get("outcome", "success")
    words = part.get("part_kind", "text"), part.get("tool_name"), outcome * (outcome != "success")
    rest = {name: it for name, it in part.items() if name not in ("part_kind", "tokens")}
    content = part.get("content", part.get("args", "" if "tool_name" in part else rest))
    return " ".join(filter(None, words)), timeline.text_of(content)


def history(tx: Transaction, run: runs.RunRow) -> list[dict[str, Any]]:
    """The messages that a finished run ended with, as pydantic-ai's JSON."""
    entries = journal.load(tx, run.id)
    if (entry := _last(entries, "history")) is None:
        pieces = _pieced_together(tx, run, entries)
        return [{"kind": item["kind"], "parts": [item["part"]]} for item in pieces]
    parts = (item["part"] for item in _items_of(entries, entry))
    messages = entry.content()["messages"]
    return [{**message, "parts": list(islice(parts, message["parts"]))} for message in messages]


def latest(entries: list[Entry]) -> tuple[int | None, list[Item]]:
    """The last answered request that was recorded, and the number of its entry."""
    entry = _last(entries, "model")
    if entry is None or "sent" not in entry.content():
        return None, []
    return entry.number, _items_of(entries, entry)


def new_results(content: dict[str, Any], entries: dict[int, Entry]) -> dict[str, str]:
    """By call id, the results that a response's request was the first to hold."""
    items = content["sent"]["items"] if "sent" in content else ()
    parts = (_filled(item, entries)["part"] for item in items if isinstance(item, dict))
    results = (part for part in parts if part.get("part_kind") == "tool-return")
    return {part["tool_call_id"]: timeline.text_of(part["content"]) for part in results}


def _items_of(entries: list[Entry], entry: Entry) -> list[Item]:
    """Rebuild the whole request that `entry` records as a change."""
    by_number = {each.number: each for each in entries}
    items: list[Item] = []
    try:
        changes = [entry.content()["sent"]]
        while (earlier := changes[-1]["after"]) is not None:
            changes.append(by_number[earlier].content()["sent"])
            if len(changes) > len(entries):
                raise LookupError("it follows itself")
        for change in reversed(changes):
            items = [
                item
                for each in change["items"]
                for item in (items[each[0] : each[1]] if isinstance(each, list) else [each])
            ]
        return [_filled(item, by_number) for item in items]
    except (LookupError, TypeError) as error:
        raise Damaged(f"The request of step {entry.step}", reason=error) from error


def _filled(item: Item, entries: dict[int, Entry]) -> Item:
    """Fill in the field that an item's `from` refers to."""
    if "from" not in item:
        return item
    field, number, *path = item["from"]
    value = reduce(getitem, path, entries[number].content())
    return {"kind": item["kind"], "tokens": item["tokens"], "part": {**item["part"], field: value}}


def _last(entries: list[Entry], kind: str) -> Entry | None:
    return next((entry for entry in reversed(entries) if entry.kind == kind), None)


def _shared_out(counted: int, items: list[Item]) -> Iterator[int]:
    """The items' estimates, scaled so that they add up to the provider's count."""
    estimate = sum(item["tokens"] for item in items)
    scale, so_far = counted / estimate if counted and estimate else 1, 0
    for item in items:
        before, so_far = so_far, so_far + item["tokens"]
        yield round(so_far * scale) - round(before * scale)


def _pieced_together(tx: Transaction, run: runs.RunRow, entries: list[Entry]) -> Iterator[Item]:
    """Rebuild a request from the task and the steps, since formats 1 and 2 recorded none."""

    def item(kind: str, part_kind: str, **part: object) -> Item:
        return {
            "kind": kind,
            "tokens": len(json.dumps(part)) // 4,
            "part": {**part, "part_kind": part_kind},
        }

    yield item("request", "user-prompt", content=runs.task_of(tx, run))
    for step in timeline.with_answers(tx, run.id, timeline.steps_of(entries)):
        yield from (item("request", "user-prompt", content=text) for text in step["messages"])
        if step["text"]:
            yield item("response", "text", content=step["text"])
        calls = [call for call in step["calls"] if "args" in call]  # not those made by code
        names = [{"tool_name": call["tool"], "tool_call_id": call["id"]} for call in calls]
        for call, name in zip(calls, names, strict=True):
            yield item("response", "tool-call", args=call["args"], **name)
        for call, name in zip(calls, names, strict=True):
            outcome = "success" if call["outcome"] == "ok" or "result" not in call else "failed"
            result = call.get("result", "No result is on record.")
            yield item("request", "tool-return", content=result, outcome=outcome, **name)
