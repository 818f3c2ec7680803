"""One step of a run, what the model was sent for it, and the steps that a search found."""

import json
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from backstay.cli.terminal.output import complain, print_json, say
from backstay.core.text import counted
from backstay.store import timeline
from backstay.store.sent import Sent

if TYPE_CHECKING:
    from backstay.workspace.looking import Match

_MARGIN = " " * 4
_ROLES = {"request": "To the model", "response": "From the model"}
_NOT_RECORDED = (
    "This request was not recorded: the run is from an earlier version, or a hook answered in "
    "place of the model. Below are the task and the steps before it, without any folds."
)


def print_step(step: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(step)
        return
    say(f"Step {step['step']}")
    for text in (*step["messages"], step["text"]):
        if text.strip():
            say(f"\n{_indented(text)}")
    for call in step["calls"]:
        say(f"\n● {call['tool']} {_json(timeline.parsed(call.get('args')) or {})}")
        for child in call["subagents"]:
            say(f"  Sub-agent {child}")
        if call["outcome"] != "ok":
            say(f"  ({call['outcome']})")
        if call.get("result"):
            say(_indented(call["result"]))
    if step["changed"]:
        say("\n  ".join(["\nChanged:", *step["changed"]]))


def print_request(sent: Sent, as_json: bool) -> None:
    if as_json:
        print_json(asdict(sent))
        return
    how = "as the provider counted; each part's share is estimated"
    say(f"Request for step {sent.step}, to {sent.model or 'an unknown model'}")
    say(f"{counted(sent.tokens, 'token')}, {how if sent.is_counted else 'estimated'}.")
    if not sent.is_answered:
        say("The run failed on this request.")
    if sent.is_exact:
        say(f"\nSettings\n{_indented(_json(sent.settings))}")
    else:
        say(_NOT_RECORDED)
    sections = [("Instructions", sent.instructions), ("Tools", sent.tools)]
    sections += [(_ROLES[message["kind"]], message["parts"]) for message in sent.messages]
    for title, parts in sections:
        if parts:
            say(f"\n{title} ({counted(sum(part['tokens'] for part in parts), 'token')})")
        for part in parts:
            label, text = describe_part(part)
            say(f"  {label} ({counted(part['tokens'], 'token')})\n{_indented(text)}")


def describe_part(part: dict[str, Any]) -> tuple[str, str]:
    """A title for an instruction, a tool or a part of a message, and its text."""
    if "parameters" in part:
        return part["name"], f"{part.get('description', '')}\n{_json(part['parameters'])}".strip()
    outcome = part.get("outcome", "success")
    words = part.get("part_kind", "text"), part.get("tool_name"), outcome * (outcome != "success")
    rest = {name: it for name, it in part.items() if name not in ("part_kind", "tokens")}
    content = part.get("content", part.get("args", "" if "tool_name" in part else rest))
    return " ".join(filter(None, words)), timeline.text_of(content)


def print_matches(matches: "list[Match]", run_id: str, as_json: bool) -> None:
    if as_json:
        print_json(list(map(asdict, matches)))
    elif not matches:
        complain("No step mentions that, or changed such a file.")
    for match in () if as_json else matches:
        lines = [*(f"Changed {path}" for path in match.changed), *match.lines]
        if match.run != run_id:
            lines.insert(0, f"In sub-agent {match.run}:")
        say(f"{match.step:>4}  " + "\n      ".join(lines))


def _indented(text: str) -> str:
    return textwrap.indent(text.rstrip("\n"), _MARGIN)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
