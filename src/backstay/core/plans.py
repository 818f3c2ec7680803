"""A plan, as the `todo` tool is given it."""

from backstay.core.text import one_line

MARKS = {"todo": "[ ]", "doing": "[>]", "done": "[x]"}


def lines_of(args: object) -> list[str] | None:
    """A line for each step in these arguments, or None if they are not those of a plan."""
    steps = args.get("steps") if isinstance(args, dict) else None
    try:
        return [f"{MARKS[step['status']]} {one_line(step['text'], 300)}" for step in steps]  # type: ignore[union-attr]
    except (KeyError, TypeError, AttributeError):
        return None
