"""Recording the verdicts of output validators, and the results of output functions."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelRetry
from pydantic_ai.output import OutputContext

from backstay.core.codec import digest
from backstay.core.errors import NotReplayable
from backstay.runtime.journal import Record
from backstay.runtime.masking import masked_error
from backstay.runtime.notes import UNKNOWN_OUTCOME
from backstay.runtime.run import Run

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
    ctx: RunContext[Any],
    context: OutputContext,
    adapters: Adapters,
    process: Callable[[], Awaitable[Any]],
) -> Any:
    run, name, results = Run.of(ctx), context.function_name, list[Any]()
    adapter = adapters.get(name, _ANY) if context.has_function else _adapter(context.output_type)
    call_id = context.tool_call and context.tool_call.tool_call_id

    async def work() -> Record | None:
        try:
            results.append(await process())
        except ModelRetry as retry:
            return {"retry": retry.message}
        except ValidationError as error:  # its own text may have half of a secret
            return {"retry": str(masked_error(error, run.masker))}
        if (value := _as_json(adapter, results[0])) is None and context.has_function:
            raise _refusal(name)
        return None if value is None else {"value": value}

    async def unknown() -> Record:
        return {"retry": UNKNOWN_OUTCOME}

    await run.check_cancelled()
    step = run.journal.step(ctx.run_step, f"output:{digest([name, call_id])}", "encrypt")
    if_cut_off = unknown if context.has_function else None  # like a tool, it may have effects
    record = await step.run(work, if_cut_off=if_cut_off, keep_errors=True) or {}
    if "retry" in record:
        raise ModelRetry(record["retry"])
    return results[0] if results else adapter.validate_json(record["value"])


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
