"""Checks of the operator's arguments that can be made when the Dag is parsed."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from inspect import isfunction
from os import PathLike
from typing import Any

from backstay.airflow.serialization import unwrap
from backstay.core.money import parse_usd

_CHOICES = {"on_tool_approval_timeout": ("fail", "deny"), "budget_period": ("day", "month", None)}
_FLAGS = (
    "serialize_output",
    "durable",
    "files",
    "cache_prompt",
    "enable_tool_logging",
    "enable_hitl_review",
)
# The attribute by which each kind is known without importing pydantic-ai.
_LISTS = {"toolsets": "get_tools", "capabilities": "get_toolset"}


def check_each(arguments: Mapping[str, Any]) -> None:
    """Check those of the arguments that are given. A template is checked once it is rendered."""
    values = {name: unwrap(value) for name, value in arguments.items()}
    given = {name: it for name, it in values.items() if it is not None and not _is_unresolved(it)}
    params = given.get("agent_params", {})
    if not isinstance(params, Mapping):
        raise ValueError("agent_params is a dict of arguments for create_deep_agent.")
    if given.get("capabilities") and params.get("capabilities"):
        raise ValueError("Give capabilities either as capabilities= or in agent_params, not both.")
    for name, attribute in _LISTS.items():
        items = given.get(name, ())
        if not isinstance(items, list | tuple) or not all(
            callable(it) or hasattr(it, attribute) or _is_unresolved(it) for it in items
        ):
            raise ValueError(f"{name} is a list of pydantic-ai {name}.")
    for name in _FLAGS:  # they are not templated, and any text would count as true
        if not isinstance(values.get(name), bool | None):
            raise ValueError(f"{name} must be True or False, not {values[name]!r}.")
    for name, choices in _CHOICES.items():
        if given.get(name, choices[0]) not in choices:
            raise ValueError(f"{name} is {choices[0]!r} or {choices[1]!r}.")
    for name in ("tool_approval_timeout", "hitl_timeout"):
        if not isinstance(given.get(name, timedelta()), timedelta):
            raise ValueError(f"{name} is a timedelta, not {given[name]!r}.")
    if not isinstance(rounds := given.get("max_hitl_iterations", 1), int) or rounds < 1:
        raise ValueError("max_hitl_iterations is at least 1.")
    if isinstance(others := given.get("fallback_conn_ids"), str):
        raise ValueError(f"fallback_conn_ids is a list of connection ids, not {others!r}.")
    if isinstance(skills := given.get("skills"), str | PathLike):
        raise ValueError(f"skills is a list of folders, such as [{str(skills)!r}].")
    commands = values.get("commands", False)
    if not isinstance(commands, bool) and not hasattr(commands, "writable"):
        raise ValueError(f"commands is True, False or a Sandbox(...), not {commands!r}.")
    if "budget_usd" in given:
        parse_usd(given["budget_usd"], "budget_usd")
    if isinstance(users := given.get("tool_approval_assigned_users"), Mapping | list | tuple):
        assigned_users(users)


def assigned_users(given: Mapping[str, str] | Iterable[Any]) -> list[Mapping[str, str]]:
    users: list[Any] = [given] if isinstance(given, Mapping) else list(given)
    if not all(isinstance(user, Mapping) and {"id", "name"} <= user.keys() for user in users):
        raise ValueError('Each of tool_approval_assigned_users is {"id": ..., "name": ...}.')
    return users


def _is_unresolved(value: object) -> bool:
    """Whether it is a template or an upstream result, whose value is not known yet."""
    if isinstance(value, str):
        return "{{" in value or "{%" in value
    # Airflow calls a function that is given for a templated argument.
    return isfunction(value) or hasattr(value, "resolve")
