"""Keeping Python objects out of the serialized Dag.

Airflow stores `str()` of what it does not know. That may hold a key, or an address, which would
make a new version of the Dag at every parse.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from airflow.sdk import Context, XComArg
from airflow.sdk.definitions._internal.mixins import ResolveMixin
from airflow.sdk.definitions.mappedoperator import MappedOperator

from backstay.airflow import outputs

_OBJECTS = ("agent_params", "capabilities", "deps", "message_history", "output_type", "toolsets")


@dataclass(frozen=True, eq=False, repr=False)
class Sealed(ResolveMixin):
    """Shows nothing of its value. Templates and upstream results inside it work as usual."""

    value: Any

    def __repr__(self) -> str:
        return "<not serialized>"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # clients and locks cannot be copied

    def __iter__(self) -> Iterator[Any]:
        yield from self.value  # for other operators that take a list from `default_args`

    def iter_references(self) -> Iterable[tuple[Any, str]]:
        return XComArg.iter_xcom_references(self.value)

    def resolve(self, context: Context) -> Any:
        task: Any = context["task"]
        return task.render_template(self.value, context)


def seal(name: str, value: Any) -> Any:
    """The operator's argument `name`, as it may be kept where Airflow looks."""
    is_harmless = value is None or isinstance(value, str | ResolveMixin)
    # Airflow reads the output's classes from here, to let them through XCom.
    is_annotation = name == "output_type" and (
        isinstance(value, type) or hasattr(value, "__args__")
    )
    return value if name not in _OBJECTS or is_harmless or is_annotation else Sealed(value)


def unseal(value: Any) -> Any:
    return value.value if isinstance(value, Sealed) else value


def seal_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: seal(name, value) for name, value in arguments.items()}


def seal_defaults(dag: Any) -> None:
    if dag is not None:
        dag.default_args = seal_arguments(dag.default_args)


def seal_mapped(task: MappedOperator) -> None:
    """Of a mapped task Airflow serializes every argument, not only the templated ones."""
    check_capabilities(task.partial_kwargs)
    outputs.allow(unseal(task.partial_kwargs.get("output_type")))
    task.partial_kwargs = seal_arguments(task.partial_kwargs)
    seal_defaults(task.dag)
    expansion: Any = task.expand_input
    if isinstance(expansion.value, dict):
        for name, values in expansion.value.items():
            if isinstance(values, list | tuple):
                expansion.value[name] = [seal(name, value) for value in values]
    elif isinstance(expansion.value, list | tuple):
        expansion.value = [
            seal_arguments(item) if isinstance(item, Mapping) else item for item in expansion.value
        ]


def check_capabilities(arguments: Mapping[str, Any]) -> None:
    params = unseal(arguments.get("agent_params"))
    given = unseal(arguments.get("capabilities"))
    if given and isinstance(params, Mapping) and params.get("capabilities"):
        raise ValueError("Give capabilities either as capabilities= or in agent_params, not both.")
