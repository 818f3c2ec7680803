"""`HookToolset`: chosen methods of an Airflow hook, as tools."""

import inspect
import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import is_dataclass
from typing import Annotated, Any, Literal

from airflow.sdk import BaseHook
from pydantic import BaseModel, SkipValidation, TypeAdapter
from pydantic_ai import Tool
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset
from pydantic_core import to_jsonable_python

from backstay.airflow.toolsets import ConnectionToolset
from backstay.core.tool_names import tool_name
from backstay.toolsets import options, parameter_types

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_ANY: TypeAdapter[Any] = TypeAdapter(Any)


class HookToolset(ConnectionToolset):
    """Offers the model some of a hook's methods, described by their signatures and docstrings.

    One call runs at a time. Errors go to the model, and an HTTP response as its status and text.
    The model gives `bytes` as base64, unless a `str` is taken there too, and a `datetime` with its
    zone. It gets bytes as their text, or as `{"base64": "..."}` if they are binary, and a list as
    JSON text.

    Args:
        hook: Its connection id may be a template.
        allowed_methods: The only methods that are offered.
        tool_prefix: With "s3", `read_key` becomes `s3_read_key`.
        tool_name_prefix: The same with its separator, as in "s3_".
        pinned_arguments: Passed to every method, and hidden from the model. May hold templates.
        max_retries: How many failures in a row end the run. By default, loop detection decides.
    """

    def __init__(
        self,
        hook: BaseHook,
        *,
        allowed_methods: Sequence[str],
        tool_prefix: str = "",
        tool_name_prefix: str | None = None,
        pinned_arguments: Mapping[str, Any] | None = None,
        max_retries: int | None = None,
        id: str | None = None,
    ) -> None:
        super().__init__(id)
        if not allowed_methods or isinstance(allowed_methods, str):
            raise ValueError("allowed_methods is a list of at least one method's name.")
        options.retries(max_retries)
        self._prefix = f"{tool_prefix}_" if tool_prefix else tool_name_prefix or ""
        if tool_name_prefix not in (None, self._prefix):
            raise ValueError("Give tool_prefix or tool_name_prefix, not both.")
        self._pinned = dict(pinned_arguments or {})
        self._methods = list(dict.fromkeys(allowed_methods))
        for name in self._methods:
            full = self._prefix + name
            if tool_name(None, full) != full or not re.match("[A-Za-z_]", full):
                raise ValueError(
                    f"Providers refuse the tool name {full!r}. With its tool_prefix, a name has up "
                    "to 64 ASCII letters, digits, _ and -, and begins with a letter or _."
                )
            if not callable(method := getattr(hook, name, None)):
                raise ValueError(f"{type(hook).__name__} has no method {name!r}.")
            if missing := self._pinned.keys() - {p.name for p in _parameters(method)}:
                raise ValueError(
                    f"{name}() does not take {', '.join(sorted(missing))}, so the model would not "
                    "be held to the pinned value. Offer it from another HookToolset."
                )
        self._hook = hook
        self._max_retries = max_retries

    def connect(self, render: Any) -> AbstractToolset[Any]:
        hook = copy(self._hook)
        for name, value in vars(self._hook).items():
            is_id = name.endswith("conn_id") or name == getattr(hook, "conn_name_attr", None)
            if is_id and value:
                setattr(hook, name, str(render(value)))
        pinned = render(self._pinned)
        tools = [
            # Hooks are not written for use from several threads at once.
            Tool(
                self._function(getattr(hook, name), pinned),
                name=self._prefix + name,
                takes_ctx=False,
                docstring_format=_docstring_format(getattr(hook, name)),
                sequential=True,
                max_retries=self._max_retries,
            )
            for name in self._methods
        ]
        for tool in tools:
            parameter_types.ask_for_base64(tool.function_schema.json_schema)
        return FunctionToolset(tools, id=self.id)

    def _function(self, method: Callable[..., Any], pinned: dict[str, Any]) -> Callable[..., Any]:
        def failure(error: Exception) -> Exception:
            return options.failure(f"{type(error).__name__}: {error}", self._max_retries)

        def complete(given: dict[str, Any]) -> dict[str, Any]:
            if taken := sorted(given.keys() & withheld):  # they would pass as `**kwargs`
                raise ValueError(f"{', '.join(taken)} cannot be given. The call was not made.")
            decoded = {
                name: parameter_types.decoded(name, given[name], parameter.annotation)
                for name, parameter in binary.items()
                if given.get(name, parameter.default) is not parameter.default
            }
            return {**given, **decoded, **_own_copy(pinned)}

        def call(**arguments: Any) -> Any:
            try:
                return _for_model(method(**complete(arguments)))
            except Exception as error:
                raise failure(error) from error

        async def call_async(**arguments: Any) -> Any:
            try:
                return _for_model(await method(**complete(arguments)))
            except Exception as error:
                raise failure(error) from error

        offered = [
            parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=kind or Any)
            for parameter in _parameters(method)
            if parameter.name not in pinned
            and (
                (kind := parameter_types.json_type(method, parameter))
                or parameter.default is parameter.empty
            )
        ]
        binary = {p.name: p for p in offered if parameter_types.has_bytes(p.annotation)}
        # These are validated once they are decoded, so that a model's own checks see the bytes.
        offered = [
            p.replace(annotation=Annotated[p.annotation, SkipValidation]) if p.name in binary else p
            for p in offered
        ]
        everything = inspect.signature(method).parameters.values()
        withheld = {p.name for p in _parameters(method)} - {p.name for p in offered}
        offered += [p.replace(annotation=Any) for p in everything if p.kind is p.VAR_KEYWORD]
        function: Any = call_async if inspect.iscoroutinefunction(method) else call
        function.__doc__ = inspect.getdoc(method)
        function.__signature__ = inspect.Signature(offered)
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in offered}
        return function  # type: ignore[no-any-return]


def _docstring_format(method: Callable[..., Any]) -> Literal["sphinx", "auto"]:
    """Detect Sphinx, Airflow's own style, which pydantic-ai does not always recognise."""
    return "sphinx" if ":param " in (inspect.getdoc(method) or "") else "auto"


def _parameters(method: Callable[..., Any]) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(method).parameters.values() if p.kind in _NAMED]


def _own_copy(pinned: Any) -> Any:
    """Copy a pinned value, so that a method that changes it does not change the next call's."""
    if type(pinned) is dict:
        return {key: _own_copy(item) for key, item in pinned.items()}
    if type(pinned) in (list, tuple):
        return type(pinned)(map(_own_copy, pinned))
    try:
        return deepcopy(pinned)
    except TypeError:  # a client, a file or a lock is there to be shared
        return pinned


def _for_model(result: object) -> Any:
    if hasattr(result, "status_code") and hasattr(result, "text"):  # as from `HttpHook.run`
        return {"status_code": result.status_code, "text": result.text}
    data = to_jsonable_python(_labelled(result), inf_nan_mode="strings", fallback=str)
    # pydantic-ai would send a list's items one after another, with nothing between them.
    return json.dumps(data, ensure_ascii=False) if isinstance(data, list) else data


def _labelled(value: Any) -> Any:
    """Replace all bytes in a result by their text, or if they are binary by `{"base64": ...}`."""
    if isinstance(value, bytes | bytearray | memoryview):
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := bytes(value).decode()):
                return text
        return {"base64": b64encode(value).decode()}
    if isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type)):
        value = _ANY.dump_python(value, by_alias=True)
    if isinstance(value, Mapping):
        return {
            key.decode(errors="backslashreplace") if isinstance(key, bytes) else key: _labelled(it)
            for key, it in value.items()
        }
    if isinstance(value, list | tuple | Set | Iterator):
        return list(map(_labelled, value))
    return value
