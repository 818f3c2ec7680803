"""A run's journal and events, as steps that a person can read."""

import html
import json
import re
from base64 import urlsafe_b64decode
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from backstay.core import limits, plans
from backstay.core.codec import digest
from backstay.core.errors import UnknownStep
from backstay.core.requests import Request, refusal
from backstay.core.text import counted, one_line
from backstay.store import journal, requests, runs
from backstay.store.database import Transaction
from backstay.store.events import Event
from backstay.store.journal import LAST_STEP, Entry, State

_WIDTH = 100
_MENTIONS = 3
_SENT_MESSAGE = re.compile(r'<person_message by="([^"]*)">(.*)</person_message>', re.DOTALL)
_EVENTS = {
    "started": "Started.",
    "resumed": "Resumed.",
    "sandbox": "{text}",
    "undone": "Undid a command's change to {paths}. {kept_in}",
    "forked": "Forked from run {run}, whose steps it shares up to here.",
    "continues": "Goes on from run {run}.",
    "killed": "The process was killed.",
    "interrupted": "Interrupted.",
    "failed": "Failed. {error}",
    "stopped": "Stopped. {error}",
    "unverified": "{error}",
    "waiting": "{error}",
    "done": "Done.",
    "message": "Message from {by}: {text}",
    "unread": "The run was ending, so the model did not get the last message.",
    "asked": "Asked about {tool}, in request {request}.",
    "approved": "{by} approved {tool}. {text}",
    "denied": "{by} denied {tool}. {text}",
    "answered": "{by} answered: {text}",
    "expired": "Request {request} about {tool} expired.",
    "waits": "Began to wait in {tool}, as request {request}.",
    "woke": "The time of {tool} was up.",
    "signalled": "{by} sent the signal that {tool} waited for.",
    "dismissed": "{by} dismissed this from the inbox.",
    "submitted": "{by} gave the task.",
    "resume_asked": "{by} asked for the run to go on.",
    "budget_raised": "{by} set the budget to ${usd}.",
    "restored": "{by} {what}.",
    "folded": "Folded the context from {before:,} to about {after:,} tokens.",
    "asked_again": "Asked the model again, as its response {reason}.",
    "retrying": "Attempt {attempt} of {attempts} failed, so the model is asked again. {reason}",
    "truncated": "The server read only {read:,} of {sent:,} tokens, so the model was asked again.",
    "blocked": "A guard blocked {what}. {reason}",
    "checking": "Checking: {name}",
    "checked": "The check {result}.",
    "clock": "May work for {limit}.",
    "time_low": "Told the model to wrap up, with {left} left.",
    "timed_out": "The time is up.",
    "loop_warning": "Warned the model: it called {what}.",
    "changed": "Changed since the last attempt: {what}.",
    "unknown_outcome": "{tool} was cut off, and not repeated. The model was told so.",
    "arguments_changed": "{tool} ran again, as its arguments had changed.",
}


def load(
    tx: Transaction,
    run_id: str,
    *,
    from_step: int = 0,
    to_step: int = LAST_STEP,
    whole: bool = False,
) -> list[dict[str, Any]]:
    """A run's steps. Without `whole`, each long result is cut short and marked as such."""
    # Why a call was not run is recorded with the next step.
    entries = journal.load(tx, run_id, from_step=from_step, to_step=min(to_step + 1, LAST_STEP))
    steps = with_answers(tx, run_id, [s for s in steps_of(entries) if s["step"] <= to_step])
    for call in () if whole else (call for step in steps for call in step["calls"]):
        if (size := len(call.get("result", ""))) > limits.SHOWN_RESULT_CHARS:
            mark = f"\n[Cut: it has {size:,} characters.]"
            call["result"] = call["result"][: limits.SHOWN_RESULT_CHARS - len(mark)] + mark
    return steps


def one(tx: Transaction, run_id: str, step: int) -> dict[str, Any]:
    """One step, with its results whole."""
    steps = runs.get(tx, run_id).steps
    if not 0 < step <= steps:
        raise UnknownStep.of(run_id, step, steps)
    return load(tx, run_id, from_step=step, to_step=step, whole=True)[0]


def mentions(step: dict[str, Any], text: str) -> list[str]:
    """The lines of a step that have `text` in them, whatever its case, each cut to show it."""
    said = [*step["messages"], step["text"]]
    for call in step["calls"]:
        said += [call["tool"], *_strings(parsed(call.get("args"))), call.get("result", "")]
    pattern = re.compile(re.escape(text), re.IGNORECASE)
    excerpts = []
    for each in said:
        for found in islice(pattern.finditer(each), _MENTIONS):
            before = each[max(0, found.start() - _WIDTH // 3) : found.start()].rpartition("\n")[2]
            after = each[found.end() : found.end() + _WIDTH].partition("\n")[0]
            excerpts.append(one_line(before + found[0] + after, _WIDTH))
    return list(dict.fromkeys(excerpts))[:_MENTIONS]


def with_answers(tx: Transaction, run_id: str, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    calls = {step["step"]: step["calls"] for step in steps}
    for request in requests.of_run(tx, run_id):
        if request.run_id == run_id:
            _add_answer(calls.get(request.step, []), request)
    return steps


def steps_of(entries: Iterable[Entry]) -> list[dict[str, Any]]:
    steps: dict[int, dict[str, Any]] = defaultdict(lambda: {"text": "", "calls": {}, "said": []})
    for entry in entries:
        if entry.kind == "model":
            step, content = steps[entry.step], entry.content()
            step["said"] = [_as_written(text) for _, text in content["inputs"].get("messages", ())]
            earlier = steps[entry.step - 1]["calls"] if entry.step - 1 in steps else {}
            for id, (_, reason) in content["inputs"].get("verdicts", {}).items():
                if earlier.get(id, {}).get("outcome") == "not run":
                    earlier[id].update(_result("not run", readable(reason)))
            for part in content["value"]["parts"]:
                if part["part_kind"] == "text":
                    step["text"] += part["content"]
                elif part["part_kind"] == "tool-call":
                    call = {"tool": part["tool_name"], "args": part["args"], "outcome": "not run"}
                    step["calls"][part["tool_call_id"]] = call
        elif entry.kind == "tool":
            content = entry.content()
            call = steps[entry.step]["calls"].setdefault(content["id"], {"tool": content["name"]})
            call.update(outcome_of(entry.state, content))
    return [
        {
            "step": number,
            "messages": step["said"],
            "text": step["text"],
            "calls": [{"id": id, **call} for id, call in step["calls"].items()],
        }
        for number, step in sorted(steps.items())
    ]


def parsed(args: object) -> object:
    """Parse a call's arguments, which some providers send as text."""
    with suppress(ValueError, RecursionError):
        return json.loads(args) if isinstance(args, str) else args
    return args


def describe_call(tool: str, args: object) -> str:
    if isinstance(args := parsed(args), str):
        return one_line(f"{tool} {args}", _WIDTH)
    if tool == "todo" and (plan := plans.lines_of(args)) is not None:
        return f"todo {counted(len(plan), 'step')}"
    if tool == "task" and isinstance(args, dict) and "prompt" in args:
        kind = f"({args['agent']}) " if "agent" in args else ""
        return one_line(f"task {kind}{args['prompt']}", _WIDTH)
    first = next(iter(args.values()), "") if isinstance(args, dict) else ""
    return one_line(f"{tool} {first}", _WIDTH)


def describe_result(text: str) -> str:
    lines = text.strip().split("\n")
    if len(lines) == 1:
        return one_line(text, _WIDTH)
    # A closing line in brackets is the tool's own verdict, such as an exit code.
    is_verdict = lines[-1].startswith("[") and lines[-1].endswith("]")
    return f"{len(lines):,} lines: {one_line(lines[-1 if is_verdict else 0], _WIDTH - 15)}"


def describe_event(event: Event) -> str:
    data = {k: ", ".join(v) if isinstance(v, list) else v for k, v in event.data.items()}
    return one_line(_EVENTS.get(event.kind, event.kind).format_map(data), 300)


def _add_answer(calls: list[dict[str, Any]], request: Request) -> None:
    """Add a person's edit, denial or answer to its call, since the journal has none of them."""
    decision = request.decision
    for call in calls:
        if (call["tool"], parsed(call.get("args")) or {}) != (request.tool, request.args):
            continue
        if decision and decision.verdict == "approved":
            if decision.args is not None:
                call["args"] = decision.args
            return
        if call["outcome"] in ("not run", "asked"):
            if decision is None:
                call["outcome"] = "asked"
            elif decision.verdict == "answered":
                call.update(_result("ok", text_of(decision.payload)))
            elif (request.kind, decision.verdict) == ("sleep", "expired"):
                call.update(_result("ok", "The time was up."))
            else:
                call.update(_result(decision.verdict, refusal(request, decision)))
            return


def _as_written(sent: str) -> str:
    """A person's message, without the tag in which the model got it."""
    found = _SENT_MESSAGE.fullmatch(sent)
    return _EVENTS["message"].format(by=html.unescape(found[1]), text=found[2]) if found else sent


def readable(reason: str) -> str:
    """Turn pydantic's JSON list of validation errors into one line."""
    with suppress(TypeError, KeyError, ValueError, RecursionError):
        faults = (": ".join([*map(str, each["loc"]), each["msg"]]) for each in json.loads(reason))
        return "; ".join(faults)
    return reason


def _result(outcome: str, text: str) -> dict[str, str]:
    return {"outcome": outcome, "summary": describe_result(text), "result": text}


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif value is not None:
        yield str(value)


def outcome_of(state: State, content: dict[str, Any]) -> dict[str, str]:
    """How a call went, from its record."""
    if state in ("started", "paused"):
        return {"outcome": state}
    if state == "raised":
        return {"outcome": "raised", "result": content["error"]["message"]}
    value = content["value"]
    result: Any = value.get("result", value.get("message", ""))
    attached = None
    if isinstance(result, dict) and result.get("kind") == "tool-return":
        # A ToolReturn, whose metadata the model never saw.
        result, attached = result.get("return_value"), result.get("content")
    outcome = "ok" if "result" in value else value["kind"].replace("_", " ")
    outcome = "asked" if outcome in ("call deferred", "approval required") else outcome
    return _result(outcome, text_of(result) + (f"\n{text_of(attached)}" if attached else ""))


def text_of(content: object) -> str:
    """A result or a prompt as text. A binary file in it is named by type, size and digest."""
    if isinstance(content, dict) and content.get("kind") == "binary":
        data = str(content.get("data"))
        if str(content.get("media_type")).startswith("text/"):
            with suppress(ValueError):
                return urlsafe_b64decode(data).decode()
        size = counted(len(data.rstrip("=")) * 3 // 4, "byte")
        return f"[{content.get('media_type')}, {size}, {digest(data)[:8]}]"
    if isinstance(content, dict) and content.get("kind") == "text-content":
        return str(content.get("content"))
    items = content if isinstance(content, list) else []
    if any(isinstance(it, dict) and it.get("kind") in ("binary", "text-content") for it in items):
        return "\n".join(map(text_of, items))
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
