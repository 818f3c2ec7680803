"""Which run handed work to which."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from pydantic_ai import RunContext

_parents: ContextVar[Mapping[str | None, RunContext[Any]]] = ContextVar(
    "backstay_parents", default=MappingProxyType({})
)


def parent_of(ctx: RunContext[Any]) -> RunContext[Any] | None:
    """The context of the `task` call that started this run, if one did."""
    return _parents.get().get(ctx.run_id)


def root_of(ctx: RunContext[Any]) -> RunContext[Any]:
    parent = parent_of(ctx)
    return ctx if parent is None else root_of(parent)


def depth_of(ctx: RunContext[Any]) -> int:
    parent = parent_of(ctx)
    return 0 if parent is None else depth_of(parent) + 1


@contextmanager
def delegating(ctx: RunContext[Any], child_run_id: str) -> Iterator[None]:
    token = _parents.set({**_parents.get(), child_run_id: ctx})
    try:
        yield
    finally:
        _parents.reset(token)
