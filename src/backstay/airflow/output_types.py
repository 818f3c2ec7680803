"""Getting a structured output through XCom, which rebuilds only the classes that it is told of."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from airflow.sdk import serde


def allow(output_type: Any) -> None:
    """Register the output's classes with XCom. Downstream tasks do so as they parse the Dag.

    Airflow does this for a plain annotation, but not for a list or a marker such as `ToolOutput`,
    and not under `dag.test()`.
    """
    for model in _models(output_type):
        with suppress(ValueError):  # it cannot be imported by its name
            serde.allow_class(model)


def survives(output: object) -> bool:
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
