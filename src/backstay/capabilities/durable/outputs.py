"""Recording how an output was judged by validators, and what an output function made of it."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_ai.exceptions import ModelRetry
from pydantic_ai.output import OutputContext

from backstay.capabilities.durable import exact
from backstay.core.codec import digest
from backstay.core.errors import NotReplayable
from backstay.runtime import recorded_errors
from backstay.runtime.journal import Journal
from backstay.runtime.masking import holds_secret, masked_error, masked_record
from backstay.runtime.notes import UNKNOWN_OUTCOME

Adapters = Mapping[str | None, TypeAdapter[Any]]

_ANY: TypeAdapter[Any] = TypeAdapter(Any)


def adapters_for(output_type: object) -> Adapters:
    """How to store the result of each output function, by the function's name."""
    adapters: dict[str | None, TypeAdapter[Any]] = {}
    for function in _functions(output_type):
        try:
            adapters[function.__name__] = TypeAdapter(get_type_hints(function).get("return", Any))
        except (PydanticUserError, NameError) as error:
            raise _refusal(function.__name__) from error
    return adapters


async def record_output(
    journal: Journal,
    step: int,
    context: OutputContext,
    adapters: Adapters,
    process: Callable[[], Awaitable[Any]],
) -> Any:
    name, masker = context.function_name, journal.masker
    adapter = adapters.get(name, _ANY) if context.has_function else _adapter(context.output_type)
    slot = journal.slot(
        step, f"output:{digest([name, context.tool_call and context.tool_call.tool_call_id])}"
    )
    state = slot.found.state if slot.found else None
    if state == "started":
        raise ModelRetry(UNKNOWN_OUTCOME)
    if state == "raised" and journal.is_past(step):
        raise recorded_errors.rebuild(slot.replay()["error"])
    if state == "done":
        content = exact.recalled(slot.replay(), masker)
        if "retry" in content:
            raise ModelRetry(content["retry"])
        return adapter.validate_json(content["value"])

    async def save_retry(message: str) -> None:
        is_secret = holds_secret(message, masker)
        await slot.save(exact.recordable({"retry": message}, masker, holds_secret=is_secret))

    if context.has_function:  # like a tool, it may have side effects
        await slot.save({}, "started")
    try:
        with slot.running():
            result = await process()
    except ModelRetry as retry:
        await save_retry(retry.message)
        raise
    except ValidationError as error:  # also goes back to the model, and must in the same words
        message = str(masked_error(error, masker))  # its own text may have half of a secret
        await save_retry(message)
        raise ModelRetry(message) from None
    except Exception as error:
        described = masked_record(recorded_errors.describe(masked_error(error, masker)), masker)
        await slot.save({"error": described}, "raised")
        raise
    if (value := _as_json(adapter, result)) is not None:
        await slot.save({"value": value})
    elif context.has_function:
        raise _refusal(name)
    return result


def _as_json(adapter: TypeAdapter[Any], value: object) -> str | None:
    """JSON from which `value` comes back as it is, if there is any."""
    try:
        text = adapter.dump_json(value, by_alias=True, round_trip=True, warnings="error").decode()
        restored = adapter.validate_json(text)
        return text if type(restored) is type(value) and restored == value else None
    except ValueError:
        return None


def _adapter(output_type: Any) -> TypeAdapter[Any]:
    try:
        return _ANY if output_type in (None, str) else TypeAdapter(output_type)
    except PydanticUserError:
        return _ANY


def _functions(spec: object) -> Iterator[Callable[..., Any]]:
    if inspect.isroutine(spec):
        yield spec
    elif isinstance(spec, Sequence) and not isinstance(spec, str):
        for item in spec:
            yield from _functions(item)
    elif not isinstance(spec, type):  # ToolOutput, NativeOutput, PromptedOutput or TextOutput
        for name in ("output", "outputs", "output_function"):
            if (inner := getattr(spec, name, None)) is not None:
                yield from _functions(inner)


def _refusal(name: str | None) -> NotReplayable:
    return NotReplayable(
        f"The result of output function {name!r} cannot be recorded. Give the function to the "
        "agent's constructor, with a return annotation that Pydantic can store as JSON."
    )
