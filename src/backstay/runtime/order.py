"""The order of Backstay's capabilities, which is the same however they were given.

An earlier stage is further out: it sees a request or a tool call first, and its result last.
pydantic-ai does the sorting, from the constraints that `ordering_of` derives from this table.
"""

from abc import ABC
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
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
    "input_guard",  # judges the prompt and later messages
    "thread",  #     others' changes; saves the thread       logs the call
    "recovery",  #   asks again after a broken response
    "repair",  #     pairs calls with results                mends the arguments
    "loops",  #      warns, then stops
    "eviction",  #   swaps large results for previews        refuses a preview as an argument
    "budget",  #     reserves, then settles
    "context",  #    folds; fits max_tokens and media
    "tool_guard",  #                                         judges the arguments
    "approvals",  #                                          holds the call for a person
    "durable",  #    begins the step                         the journal
    "boundary",  #   masks what is sent and received         reveals, then masks the result
)
_OUTERMOST = ORDER[: ORDER.index("redact")]
_INNERMOST = ORDER[ORDER.index("tool_guard") :]


@cache
def ordering_of(stage: str | None) -> CapabilityOrdering | None:
    if stage == "yours":
        return None
    later = ORDER[ORDER.index(stage) + 1 :] if stage else ()
    wraps = _matching(lambda kind: _stage_of(kind) in later)
    if stage in _OUTERMOST:
        outer = AbstractCapability if stage == "lifecycle" else Instrumentation
        return CapabilityOrdering(position="outermost", wraps=[outer])
    if stage in _INNERMOST:
        engine = [BaseDurabilityCapability] * (stage == "boundary")  # of any kind, such as DBOS
        return CapabilityOrdering(position="innermost", wraps=[wraps], wrapped_by=engine)
    yours = [_matching(lambda kind: _stage_of(kind) == "yours")] * ("yours" not in later)
    return CapabilityOrdering(wraps=[wraps], wrapped_by=yours)


def _stage_of(kind: Any) -> str | None:
    """The stage of a class, or None if it declares an ordering of its own."""
    if hasattr(kind, "backstay_stage"):
        return kind.backstay_stage  # type: ignore[no-any-return]
    is_plain = kind.get_ordering is AbstractCapability.get_ordering
    return "yours" if is_plain and not issubclass(kind, WrapperCapability) else None


def _matching(test: Callable[[type], bool]) -> Any:
    """A class whose subclasses are those that pass the test. An ordering can name only classes."""

    class Matching(ABC):  # noqa: B024
        @classmethod
        def __subclasshook__(cls, kind: type) -> bool:
            return test(kind)

    return Matching
