"""Agent specs that name Backstay's capabilities, and those of pydantic-ai-harness."""

import json
import pkgutil
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_ai import AgentSpec
from pydantic_ai.agent.spec import CapabilityNamespace, get_capability_registry
from pydantic_ai.capabilities import AbstractCapability

from backstay.capabilities.spec_coercion import unquoted
from backstay.core import limits
from backstay.core.errors import InvalidConfig
from backstay.core.text import TextFile

Spec = AgentSpec | dict[str, Any] | str | Path
Kind = type[AbstractCapability[Any]]

HARNESS = "pydantic_ai_harness"

# By name, so that nothing is imported until a spec asks for it.
_OURS = {
    name: f"backstay{'.guards' * (name == 'Redact')}:{name}"
    for name in (
        "Approvals",
        "ContextManagerCapability",
        "CostTracking",
        "Durable",
        "EvictionCapability",
        "PatchToolCallsCapability",
        "Planning",
        "Redact",
        "StuckLoopDetection",
        "SubAgents",
        "Timeout",
        "Verify",
        "Waits",
    )
}
_SLIPS = {
    r"\A\s*```": "Take out the ``` lines around it. ",
    r"^\s*//": "It has a // comment. JSON has no comments, and those of YAML begin with #. ",
    r"^ *\xa0|:\xa0": "It has a no-break space where a space belongs. ",
}


def capability_types() -> list[Kind]:
    """What a spec may name, for `Agent.from_file(path, custom_capability_types=...)`."""
    return list(map(pkgutil.resolve_name, _OURS.values()))


def with_ours(namespace: CapabilityNamespace | None) -> CapabilityNamespace:
    """Add our names and the harness's. The user's come first, and the harness's last."""
    namespace = namespace or CapabilityNamespace()
    names = {**_OURS, **namespace.names}
    if find_spec(HARNESS):
        taken = get_capability_registry((), namespace)
        offered = (name for name in import_module(HARNESS).__all__ if name not in taken)
        names = {name: f"{HARNESS}:{name}" for name in offered} | names
    return replace(namespace, names=names)


def kinds_in(spec: AgentSpec, custom: Sequence[Kind], namespace: CapabilityNamespace) -> list[Kind]:
    """The classes that a spec names. An unknown name is left for pydantic-ai to refuse."""
    registry = get_capability_registry(custom, namespace)
    return [registry[each.name] for each in spec.capabilities if each.name in registry]


def load(
    spec: Spec, custom: Sequence[Kind] = (), namespace: CapabilityNamespace | None = None
) -> AgentSpec:
    """Read and check a spec in any of its forms, and turn its quoted numbers into numbers."""
    return unquoted(_read(spec), get_capability_registry(custom, with_ours(namespace)))


def _read(spec: Spec) -> AgentSpec:
    if isinstance(spec, str | Path):
        if Path(spec).stat().st_size > limits.TASK_BYTES:
            raise InvalidConfig(f"{spec} is over the limit of {limits.TASK_BYTES:,} bytes.")
        if (file := TextFile.decode(Path(spec).read_bytes())) is None:
            raise InvalidConfig(f"The spec file {spec} is not text. Save it as UTF-8.")
        return parse(file.text, str(spec))
    return spec if isinstance(spec, AgentSpec) else _validated(spec)


def parse(text: str, name: str = "the spec") -> AgentSpec:
    import yaml

    try:  # JSON may be indented with tabs, which YAML forbids
        if text.lstrip()[:1] == "{":
            fields = json.loads(text, object_pairs_hook=_once_each)
        else:
            loader = yaml.SafeLoader(text)
            _check_keys(tree := loader.get_single_node(), set())
            fields = tree and loader.construct_document(tree)
    except (json.JSONDecodeError, yaml.YAMLError) as error:
        slips = (advice for slip, advice in _SLIPS.items() if re.search(slip, text, re.MULTILINE))
        cause = str(error).replace("<unicode string>", name)
        raise _invalid(next(slips, "") + cause) from error
    except RecursionError:
        raise _invalid("It is nested too deeply.") from None
    if fields is None:
        raise _invalid("It is empty.")
    return _validated(fields)


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key. The parsers would keep the last, and so could drop a budget."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise _invalid(f"The key {key!r} is given twice.")
    return dict(pairs)


def _check_keys(node: Any, checked: set[int]) -> None:
    if node is None or node.id == "scalar" or id(node) in checked:
        return
    checked.add(id(node))
    inner = node.value
    if node.id == "mapping":
        keys = (key.value for key, _ in inner if key.id == "scalar")
        _once_each([(key, None) for key in keys if key != "<<"])
        inner = [value for _, value in inner]
    for each in inner:
        _check_keys(each, checked)


def _validated(fields: Any) -> AgentSpec:
    try:
        spec = AgentSpec.model_validate(fields)
        if spec.model_settings:
            spec.model_settings = unquoted(spec, {}).model_settings
            _Numbers.model_validate(spec.model_settings)
    except ValidationError as error:
        faults = ([".".join(map(str, fault["loc"])), fault["msg"]] for fault in error.errors())
        raise _invalid("; ".join(": ".join(filter(None, fault)) for fault in faults)) from error
    # pydantic-ai passes over them, and a misspelt "capabilities" would drop a budget.
    if unknown := fields.keys() - {*AgentSpec.model_fields, "$schema"}:
        raise _invalid(f"These keys are not known: {', '.join(sorted(map(ascii, unknown)))}")
    return spec


class _Numbers(BaseModel, allow_inf_nan=False, defer_build=True):
    """The settings that must be numbers. pydantic-ai would send anything else as it is."""

    max_tokens: int | None = None
    seed: int | None = None
    top_k: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


def _invalid(reason: str) -> InvalidConfig:
    return InvalidConfig(f"The spec file is not valid. {reason}")
