"""Masking what pydantic-ai's instrumentation puts on spans.

It sits outside every other capability, and so sees instructions, metadata and errors before
they are masked. Giving it a tracer that masks covers all of them at once.
"""

import json
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

from opentelemetry.trace import NoOpTracer, Span, SpanContext, Status, StatusCode, Tracer, use_span
from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.capabilities import (
    AbstractCapability,
    CombinedCapability,
    DynamicCapability,
    Instrumentation,
    WrapRunHandler,
)

from backstay.core.masking import Masker
from backstay.runtime.masking import changed, masked
from backstay.runtime.run import Feature, Run, capabilities_of_type


@dataclass
class MaskedSpans(Feature):
    """Gives the run's instrumentation a tracer that masks."""

    masker: Masker

    backstay_stage = "spans"
    is_inherited = False  # the `Redact` that a child inherits brings its own

    def copy_for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        # Even an idle capability costs time at every step. A dynamic one may yet start tracing.
        is_off = isinstance(ctx.tracer, NoOpTracer)
        if is_off and not capabilities_of_type(ctx.root_capability, DynamicCapability):
            return CombinedCapability([])
        return copy(self)

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        for own in Run.of(ctx).all(Instrumentation):  # each run has its own copy
            own.settings = copy(own.settings)
            own.settings.tracer = _MaskedTracer(own.settings.tracer, self.masker)
        return await handler()


class _MaskedTracer(Tracer):
    """A tracer whose spans are masked."""

    def __init__(self, wrapped: Tracer, masker: Masker) -> None:
        self._wrapped, self._masker = wrapped, masker

    def start_span(self, name: str, *args: Any, **options: Any) -> Span:
        options["attributes"] = _safe(options.get("attributes"), self._masker)
        span = self._wrapped.start_span(self._masker.mask(name), *args, **options)
        return _MaskedSpan(span, self._masker) if span.is_recording() else span

    @contextmanager
    def start_as_current_span(  # type: ignore[override]
        self, name: str, *args: Any, end_on_exit: bool = True, **options: Any
    ) -> Iterator[Span]:
        on_error = [options.get(it, True) for it in ("record_exception", "set_status_on_exception")]
        with use_span(self.start_span(name, *args, **options), end_on_exit, *on_error) as span:
            yield span


class _MaskedSpan(Span):
    """A span that masks its name, attributes, events and status."""

    def __init__(self, wrapped: Span, masker: Masker) -> None:
        self._wrapped, self._masker = wrapped, masker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)  # what an SDK's spans have beyond the API

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._wrapped.set_attributes(_safe(attributes, self._masker))

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        self._wrapped.add_event(name, _safe(attributes, self._masker), timestamp)

    def record_exception(
        self,
        exception: BaseException,
        attributes: Any = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        told = {
            "exception.message": str(exception),
            "exception.stacktrace": "".join(traceback.format_exception(exception)),
            **(attributes or {}),
        }
        self._wrapped.record_exception(exception, _safe(told, self._masker), timestamp, escaped)

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        given = status if isinstance(status, Status) else Status(status, description)
        self._wrapped.set_status(Status(given.status_code, masked(given.description, self._masker)))

    def update_name(self, name: str) -> None:
        self._wrapped.update_name(self._masker.mask(name))

    def add_link(self, context: SpanContext, attributes: Any = None) -> None:
        self._wrapped.add_link(context, _safe(attributes, self._masker))

    def end(self, end_time: int | None = None) -> None:
        self._wrapped.end(end_time)

    def get_span_context(self) -> SpanContext:
        return self._wrapped.get_span_context()

    def is_recording(self) -> bool:
        return self._wrapped.is_recording()


def _safe(attributes: Mapping[str, Any] | None, masker: Masker) -> Any:
    def mask(text: str) -> str:
        """Mask JSON by its values, so that it stays valid and no escape hides a secret."""
        if text.startswith(("[", "{")):
            with suppress(ValueError, RecursionError):
                data = json.loads(text)
                safe = masked(data, masker)
                return text if safe is data else json.dumps(safe, ensure_ascii=False)
        return masker.mask(text)

    return changed(dict(attributes or {}), mask)
