"""What Backstay adds to the spans of pydantic-ai's instrumentation, if that is on."""

from decimal import Decimal
from typing import Any

from opentelemetry.trace import get_current_span
from pydantic_ai import RunContext
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.instrumented import InstrumentationSettings

from backstay.runtime.stack import find

_CONTENT = ("what", "reason")  # these may quote arguments, or what a guard refused


def settings_of(ctx: RunContext[Any]) -> InstrumentationSettings | None:
    found = find(ctx.root_capability, Instrumentation) if get_current_span().is_recording() else []
    return found[0].settings if found else None


def add_event(ctx: RunContext[Any], kind: str, **data: Any) -> None:
    if settings := settings_of(ctx):
        shown = {k: v for k, v in data.items() if settings.include_content or k not in _CONTENT}
        get_current_span().add_event(f"backstay.{kind}", shown)


def set_amounts(**values: Decimal | None) -> None:
    known = {
        f"backstay.{name}": float(value) for name, value in values.items() if value is not None
    }
    get_current_span().set_attributes(known)
