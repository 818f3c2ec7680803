"""A plan, as the `todo` tool is given it."""

import json

from backstay.core.text import one_line

MARKS = {"todo": "[ ]", "doing": "[>]", "done": "[x]"}


def lines_of(args: object) -> list[str] | None:
    """A line for each step in these arguments, or None if they are not those of a plan."""
    steps = args.get("steps") if isinstance(args, dict) else None
    try:  # models send lists and objects as JSON strings too
        steps = json.loads(steps) if isinstance(steps, str) else steps
        steps = [json.loads(step) if isinstance(step, str) else step for step in steps]  # type: ignore[union-attr]
        return [f"{MARKS[step['status']]} {one_line(step['text'], 300)}" for step in steps]
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError):
        return None
