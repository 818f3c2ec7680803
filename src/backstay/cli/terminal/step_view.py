"""One step of a run, what the model was sent for it, search results, and two runs compared."""

import json
import textwrap
from dataclasses import asdict
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

from backstay.cli.terminal.output import complain, print_json, print_table, say
from backstay.core.money import format_usd
from backstay.core.text import counted, one_line
from backstay.store import timeline
from backstay.store.sent import Sent, describe_part

if TYPE_CHECKING:
    from backstay.workspace.looking_back import Comparison, Match, Side

_MARGIN = " " * 4
_COLUMN = 44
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
        say(f"\n{_call_line(call)}")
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


def print_comparison(found: "Comparison", as_json: bool) -> None:
    a, b = sides = found.a, found.b
    if as_json:
        print_json({"shared": found.shared, "a": asdict(a), "b": asdict(b)})
        return
    if not (a.parting or b.parting):
        say(f"The runs are the same in all {counted(found.shared, 'step')}.")
    else:
        same = f"The runs are the same up to step {found.shared}. " * bool(found.shared)
        say(f"{same}They part at step {found.shared + 1}:")
        lines = [_lines(side.parting) for side in sides]
        for side, own, other in zip(sides, lines, reversed(lines), strict=True):
            say(f"  {side.id}")
            for line, theirs in zip(own, chain(other, repeat("")), strict=False):
                say(_MARGIN + _where_it_differs(line, theirs, 2 * _COLUMN))
    say("")
    facts = [_facts(side) for side in sides]
    rows = [(name, facts[0][name], facts[1][name]) for name in facts[0]]
    for path in sorted(a.changes.keys() | b.changes.keys()):
        first, second = (_size_of(side.changes.get(path)) for side in sides)
        is_same = a.changes.get(path) == b.changes.get(path)
        differs = ", another change" * (first == second)
        rows.append((path, first, "the same" if is_same else second + differs))
    table = [
        [
            one_line(name, _COLUMN),
            _where_it_differs(x, y, _COLUMN),
            _where_it_differs(y, x, _COLUMN),
        ]
        for name, x, y in rows
    ]
    print_table(["", a.id, b.id], table)


def _facts(side: "Side") -> dict[str, str]:
    return {
        "Task": side.task,
        "Status": side.status,
        "Model": side.model or "unknown",
        "Steps": f"{side.steps:,}",
        "Cost": format_usd(side.usd),
        "Check": f"{side.check.result}: {side.check.name}" if side.check else "none",
        "Answer": side.error or ("none" if side.output is None else timeline.text_of(side.output)),
        "Changes": counted(len(side.changes), "file"),
    }


def _lines(step: dict[str, Any] | None) -> list[str]:
    if step is None:
        return ["(It has no such step.)"]
    lines = [*step["messages"], step["text"]]
    for call in step["calls"]:
        outcome = "" if call["outcome"] == "ok" else f"({call['outcome']}) "
        lines.append(_call_line(call))
        lines.append(f"→ {outcome}{call.get('result', '')}")
    return [line for line in lines if line.strip()]


def _call_line(call: dict[str, Any]) -> str:
    return f"● {call['tool']} {_json(timeline.parsed(call.get('args')) or {})}"


def _where_it_differs(text: str, other: str, width: int) -> str:
    """The text in one line. If too long, it starts shortly before it differs from `other`."""
    from rapidfuzz.distance import Prefix

    text, other = (" ".join(each.split()) for each in (text, other))
    same = Prefix.similarity(text, other)
    is_hidden = text != other and same > width - 10 and max(len(text), len(other)) > width
    return one_line(f"…{text[same - width // 3 :]}" if is_hidden else text, width)


def _size_of(diff: str | None) -> str:
    if diff is None:
        return "unchanged"
    marks = [line[:1] for line in diff.split("\n") if not line.startswith(("+++ ", "--- "))]
    return f"+{marks.count('+')} -{marks.count('-')}"


def _indented(text: str) -> str:
    return textwrap.indent(text.rstrip("\n"), _MARGIN)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
