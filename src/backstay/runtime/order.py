"""The order of Backstay's capabilities.

An earlier stage is further out: it sees a request or a tool call first, and its result last.
pydantic-ai does the sorting, from the constraints that `ordering_of` derives from this table.
So the order in which they were given does not matter, except in a run with a wrapped or dynamic
group, or with a user's own `wraps`: there only the constraints that safety needs are kept.

On a plain `Agent` without a workspace, ours are sorted among themselves, and not against a user's.
"""

from abc import ABCMeta
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pydantic_ai.capabilities import (
    AbstractCapability,
    BatchModelRequests,
    CapabilityOrdering,
    CombinedCapability,
    DynamicCapability,
    Instrumentation,
    WrapperCapability,
)
from pydantic_ai.durable_exec import BaseDurabilityCapability

ORDER = (
    # The stage      Around a model request                  Around a tool call
    "lifecycle",  #  the journal; messages; checkpoints      answers to deferred calls
    "spans",  #      masks traces                            masks traces
    "redact",  #     masks the prompt and the history        masks what hooks return
    "output_guard",  # holds the response until it passes
    "yours",  #      the user's capabilities, in the order in which they were given
    "verify",  #     sends an answer back if its check fails
    "input_guard",  # judges the prompt and later messages
    "thread",  #     others' changes; saves the thread       logs the call
    "recovery",  #   asks again after a broken response
    "repair",  #     pairs calls with results                mends the arguments
    "loops",  #      warns, then stops
    "eviction",  #   swaps large results for previews        refuses a preview as an argument
    "budget",  #     reserves, then settles
    "context",  #    folds; fits max_tokens and media
    "batch",  #      pydantic-ai's BatchModelRequests
    "tool_guard",  #                                         judges the arguments
    "approvals",  #                                          holds the call for a person
    "durable",  #    begins the step                         the journal
    "boundary",  #   masks what is sent and received         reveals, then masks the result
)
_OUTERMOST = ORDER[: ORDER.index("redact")]
_INNERMOST = ORDER[ORDER.index("tool_guard") :]
_ALWAYS_WRAPS = {
    "redact": ("thread", "eviction", "context"),  # these store the history
    "input_guard": ("eviction", "context"),
    "recovery": ("budget",),  # each try at a request is paid for
}
Kinds = frozenset[type]


def users_kinds(tree: AbstractCapability[Any] | None, *, is_whole: bool) -> Kinds | None:
    """The classes of the stage "yours" in a tree, or None if the whole order cannot be imposed.

    pydantic-ai sorts a wrapped or dynamic group as one, and orderings name classes, not instances.
    So a group, or a user's own relative ordering, could contradict the table.
    """
    members: list[AbstractCapability[Any]] = []
    if tree:
        tree.apply(members.append)
    plain, placed = set[type](), set[type]()
    for member in members:
        inner = member.wrapped if isinstance(member, WrapperCapability) else member
        if isinstance(inner, CombinedCapability | DynamicCapability):
            return None
        if _stage_of(type(member)) == "yours":
            ordering = member.get_ordering()
            if ordering and not ordering.position and (ordering.wraps or ordering.wrapped_by):
                return None
            (placed if ordering and ordering.position else plain).add(type(member))
    return None if plain & placed else frozenset(plain if is_whole else ())


@lru_cache(maxsize=1_000)
def ordering_of(stage: str | None, yours: Kinds | None) -> CapabilityOrdering | None:
    """The constraints of a stage. With None for `yours`, only those that safety needs."""
    if stage == "yours":
        return None
    if stage in _OUTERMOST:
        outer = AbstractCapability if stage == "lifecycle" else Instrumentation
        return CapabilityOrdering(position="outermost", wraps=[outer])
    later = ORDER[ORDER.index(stage) + 1 :] if stage else ()
    if yours is None and stage not in _INNERMOST:
        later = (*_ALWAYS_WRAPS.get(str(stage), ()), *["batch"] * bool(stage))
    ours = _matching(lambda kind: _stage_of(kind) in {*later} - {"yours"})
    if stage in _INNERMOST:
        engine = [BaseDurabilityCapability] * (stage == "boundary")
        return CapabilityOrdering(position="innermost", wraps=[ours], wrapped_by=engine)
    users = _matching((yours or frozenset()).__contains__)
    if "yours" in later:
        return CapabilityOrdering(wraps=[ours, users])
    return CapabilityOrdering(wraps=[ours], wrapped_by=[users])


def _stage_of(kind: type) -> str | None:
    """A subclass of one of ours keeps its stage, unless it declares an ordering of its own."""
    if issubclass(kind, BatchModelRequests):
        return "batch"
    source = next(base for base in kind.__mro__ if "get_ordering" in vars(base))
    is_ours = source.__module__.startswith("backstay.") or issubclass(
        kind, BaseDurabilityCapability
    )
    return getattr(kind, "backstay_stage", "yours") if is_ours else "yours"


def _matching(test: Callable[[type], bool]) -> Any:
    """A class whose subclasses are those that pass the test. An ordering can name only classes."""

    class Matching(metaclass=ABCMeta):  # noqa: B024
        @classmethod
        def __subclasshook__(cls, kind: type) -> bool:
            return test(kind)

    return Matching
