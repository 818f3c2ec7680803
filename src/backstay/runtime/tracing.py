"""What Backstay adds to the spans of pydantic-ai's instrumentation, if that is on."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from opentelemetry.trace import get_current_span
from pydantic_ai.capabilities import Instrumentation

_CONTENT = ("what", "reason")  # these may quote arguments, or what a guard refused


def is_on(instruments: Sequence[Instrumentation]) -> bool:
    return bool(instruments) and get_current_span().is_recording()


def add_event(instruments: Sequence[Instrumentation], kind: str, data: Mapping[str, Any]) -> None:
    if is_on(instruments):
        with_content = instruments[0].settings.include_content
        shown = {name: it for name, it in data.items() if with_content or name not in _CONTENT}
        get_current_span().add_event(f"backstay.{kind}", shown)


def set_amounts(**values: Decimal | None) -> None:
    known = {
        f"backstay.{name}": float(value) for name, value in values.items() if value is not None
    }
    get_current_span().set_attributes(known)
