"""Finding a capability among those of an agent or a run."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from pydantic_ai.capabilities import AbstractCapability, WrapperCapability

T = TypeVar("T")


def find(root: AbstractCapability[Any] | None, kind: Callable[..., T]) -> list[T]:
    """The capabilities of this kind under `root`, outermost first."""
    found: list[T] = []

    def visit(capability: AbstractCapability[Any]) -> None:
        while isinstance(capability, WrapperCapability):
            capability = capability.wrapped
        if isinstance(capability, cast(type[T], kind)):
            found.append(capability)

    if root is not None:
        root.apply(visit)
    return found
