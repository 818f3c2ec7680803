"""Keeping Python objects out of the serialized Dag, and getting structured outputs through XCom.

In a Dag, Airflow stores `str()` of what it does not know. That may hold a key, or an address, which
would make a new version of the Dag at every parse. XCom rebuilds only classes that it is told of.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from airflow.sdk import Context, XComArg, serde
from airflow.sdk.definitions._internal.mixins import ResolveMixin
from airflow.sdk.definitions.mappedoperator import MappedOperator

_OBJECTS = ("agent_params", "capabilities", "deps", "message_history", "output_type", "toolsets")


@dataclass(frozen=True, eq=False, repr=False)
class Hidden(ResolveMixin):
    """Wraps a value so that its repr shows nothing. Templates and upstream results in it work."""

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
        # Airflow would render a toolset for good. `builder` does it for one task at a time.
        return task.render_template(self.value, context, None, set(_toolset_ids(self.value)))


def _toolset_ids(value: object) -> Iterator[int]:
    if hasattr(value, "get_tools"):
        yield id(value)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _toolset_ids(item)


def hide(name: str, value: Any) -> Any:
    """Wrap the value of the operator's argument `name`, unless it is safe to serialize."""
    is_harmless = value is None or isinstance(value, str | ResolveMixin)
    # Airflow reads the output's classes from here, to let them through XCom.
    is_annotation = name == "output_type" and (
        isinstance(value, type) or hasattr(value, "__args__")
    )
    return value if name not in _OBJECTS or is_harmless or is_annotation else Hidden(value)


def unwrap(value: Any) -> Any:
    return value.value if isinstance(value, Hidden) else value


def hide_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: hide(name, value) for name, value in arguments.items()}


def hide_defaults(dag: Any) -> None:
    if dag is not None:
        dag.default_args = hide_arguments(dag.default_args)


def hide_mapped(task: MappedOperator) -> None:
    """Hide a mapped task's objects. Airflow serializes all its arguments, templated or not."""
    allow_in_xcom(task.partial_kwargs.get("output_type"))
    task.partial_kwargs = hide_arguments(task.partial_kwargs)
    hide_defaults(task.dag)
    expansion: Any = task.expand_input
    if isinstance(expansion.value, dict):
        for name, values in expansion.value.items():
            if isinstance(values, list | tuple):
                expansion.value[name] = [hide(name, value) for value in values]
    elif isinstance(expansion.value, list | tuple):
        expansion.value = [
            hide_arguments(item) if isinstance(item, Mapping) else item for item in expansion.value
        ]


def allow_in_xcom(output_type: Any) -> None:
    """Register the output's classes with XCom. Downstream tasks do so as they parse the Dag.

    Airflow does this for a plain annotation, but not for a list or a marker such as `ToolOutput`,
    and not under `dag.test()`.
    """
    for model in _models(unwrap(output_type)):
        with suppress(ValueError):  # it cannot be imported by its name
            serde.allow_class(model)


def survives_xcom(output: object) -> bool:
    """Whether a downstream task could read `output` from XCom."""
    try:
        stored: Any = serde.serialize(output)
        serde.deserialize(stored)
    except Exception:  # a class's own validators may raise anything
        return False
    return True


def _models(spec: Any) -> Iterator[type]:
    if isinstance(spec, list | tuple):
        for choice in spec:
            yield from _models(choice)
    elif type(spec).__module__.startswith("pydantic_ai."):  # a marker, known without its import
        yield from _models(getattr(spec, "output", None) or getattr(spec, "outputs", ()))
    else:
        yield from serde.iter_pydantic_models(spec)
