"""Recording what an output function returned. Like a tool, it may have side effects."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter
from pydantic_ai.exceptions import ModelRetry
from pydantic_ai.output import OutputContext

from backstay.agent.durable import identity
from backstay.agent.durable.recorder import Recorder
from backstay.agent.durable.tools import UNKNOWN_OUTCOME
from backstay.core.errors import NotReplayable
from backstay.core.packing import digest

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
    recorder: Recorder,
    step: int,
    context: OutputContext,
    output: object,
    adapters: Adapters,
    process: Callable[[], Awaitable[Any]],
) -> Any:
    name = context.function_name
    adapter = adapters.get(name, _ANY)
    slot = recorder.slot(step, f"output:{digest([name, identity.stable(output)])}")
    state = slot.found.state if slot.found else None
    if state == "started":
        raise ModelRetry(UNKNOWN_OUTCOME)
    if state == "done":
        content = slot.replay()
        if "retry" in content:
            raise ModelRetry(content["retry"])
        return adapter.validate_json(content["value"])

    await slot.save({}, "started")
    try:
        with slot.running():
            result = await process()
    except ModelRetry as retry:
        await slot.save({"retry": retry.message})
        raise
    except Exception:
        await slot.save({}, "raised")
        raise
    try:
        value = adapter.dump_json(result, by_alias=True, round_trip=True).decode()
        if type(adapter.validate_json(value)) is not type(result):
            raise _refusal(name)
    except ValueError as error:
        raise _refusal(name) from error
    await slot.save({"value": value})
    return result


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
