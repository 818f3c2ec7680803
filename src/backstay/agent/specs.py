"""Agent specs that name Backstay's capabilities."""

import json
import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_ai import AgentSpec
from pydantic_ai.agent.spec import CapabilityNamespace
from pydantic_ai.capabilities import AbstractCapability

from backstay.core import limits
from backstay.core.errors import InvalidConfig
from backstay.core.text import TextFile

Spec = AgentSpec | dict[str, Any] | str | Path
Kind = type[AbstractCapability[Any]]

# By name, so that nothing is imported until a spec asks for it.
_OURS = {
    name: f"backstay.{'guards' if name == 'Redact' else 'agent'}:{name}"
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
    )
}


def capability_types() -> list[Kind]:
    """What a spec may name, for `Agent.from_file(path, custom_capability_types=...)`."""
    return list(map(pkgutil.resolve_name, _OURS.values()))


def with_ours(namespace: CapabilityNamespace | None) -> CapabilityNamespace:
    namespace = namespace or CapabilityNamespace()
    return replace(namespace, names={**_OURS, **namespace.names})


def kinds_in(spec: AgentSpec, custom: Sequence[Kind], namespace: CapabilityNamespace) -> list[Kind]:
    """The classes that a spec names, as far as they may be ours or derived from ours."""
    known = {kind.get_serialization_name(): kind for kind in (*custom, *namespace.types)}
    return [
        known.get(name) or pkgutil.resolve_name(namespace.names[name])
        for name in (capability.name for capability in spec.capabilities)
        if name in known or name in namespace.names
    ]


def load(spec: Spec) -> AgentSpec:
    if isinstance(spec, str | Path):
        if Path(spec).stat().st_size > limits.TASK_BYTES:
            raise InvalidConfig(f"{spec} is over the limit of {limits.TASK_BYTES:,} bytes.")
        if (file := TextFile.decode(Path(spec).read_bytes())) is None:
            raise InvalidConfig(f"The spec file {spec} is not text.")
        return parse(file.text)
    return spec if isinstance(spec, AgentSpec) else _validated(spec)


def parse(text: str) -> AgentSpec:
    import yaml

    try:  # JSON may be indented with tabs, which YAML forbids
        return _validated((json.loads if text.lstrip()[:1] == "{" else yaml.safe_load)(text))
    except (json.JSONDecodeError, yaml.YAMLError) as error:
        raise InvalidConfig(f"The spec file is not valid. {error}") from error


def _validated(fields: Any) -> AgentSpec:
    try:
        spec = AgentSpec.model_validate(fields)
    except ValidationError as error:
        raise InvalidConfig(f"The spec file is not valid. {'; '.join(_faults(error))}") from error
    # pydantic-ai passes over them, and a misspelt "capabilities" would drop a budget.
    if unknown := fields.keys() - {*AgentSpec.model_fields, "$schema"}:
        keys = ", ".join(map(str, unknown))
        raise InvalidConfig(f"The spec file is not valid. These keys are not known: {keys}")
    return spec


def _faults(error: ValidationError) -> Iterator[str]:
    return (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
