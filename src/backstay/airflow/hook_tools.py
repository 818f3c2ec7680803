"""`HookToolset`: chosen methods of an Airflow hook, as tools."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import Any, Literal, get_type_hints

from airflow.sdk import BaseHook
from pydantic import PydanticUserError, TypeAdapter
from pydantic_ai import Tool
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset
from pydantic_core import to_jsonable_python

from backstay.airflow.toolsets import ConnectionToolset
from backstay.toolsets import options

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class HookToolset(ConnectionToolset):
    """Offers the model some of a hook's methods, described by their signatures and docstrings.

    Args:
        hook: Its connection id may be a template.
        allowed_methods: The only methods that are offered.
        tool_prefix: With "s3", `read_key` becomes `s3_read_key`.
        pinned_arguments: Passed to every method, and hidden from the model. May hold templates.
        max_retries: How many failures in a row end the run. By default, loop detection decides.
    """

    def __init__(
        self,
        hook: BaseHook,
        *,
        allowed_methods: Sequence[str],
        tool_prefix: str = "",
        pinned_arguments: Mapping[str, Any] | None = None,
        max_retries: int | None = None,
        id: str | None = None,
    ) -> None:
        super().__init__(id)
        if not allowed_methods or isinstance(allowed_methods, str):
            raise ValueError("allowed_methods is a list of at least one method's name.")
        self._pinned = dict(pinned_arguments or {})
        for name in allowed_methods:
            if not callable(method := getattr(hook, name, None)):
                raise ValueError(f"{type(hook).__name__} has no method {name!r}.")
            if missing := self._pinned.keys() - {p.name for p in _parameters(method)}:
                raise ValueError(
                    f"{name}() does not take {', '.join(sorted(missing))}, so the model would not "
                    "be held to the pinned value. Offer it from another HookToolset."
                )
        self._hook = hook
        self._methods = list(allowed_methods)
        self._prefix = f"{tool_prefix}_" if tool_prefix else ""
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
        return FunctionToolset(tools, id=self.id)

    def _function(self, method: Callable[..., Any], pinned: dict[str, Any]) -> Callable[..., Any]:
        def failure(error: Exception) -> Exception:
            return options.failure(f"{type(error).__name__}: {error}", self._max_retries)

        def call(**arguments: Any) -> Any:
            try:
                return _as_data(method(**arguments, **pinned))
            except Exception as error:
                raise failure(error) from error

        async def call_async(**arguments: Any) -> Any:
            try:
                return _as_data(await method(**arguments, **pinned))
            except Exception as error:
                raise failure(error) from error

        offered = [
            parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=kind or Any)
            for parameter in _parameters(method)
            if parameter.name not in pinned
            and ((kind := _json_type(method, parameter)) or parameter.default is parameter.empty)
        ]
        function: Any = call_async if inspect.iscoroutinefunction(method) else call
        function.__doc__ = inspect.getdoc(method)
        function.__signature__ = inspect.Signature(offered)
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in offered}
        return function  # type: ignore[no-any-return]


def _docstring_format(method: Callable[..., Any]) -> Literal["sphinx", "auto"]:
    """Airflow's own style, which pydantic-ai does not always recognise."""
    return "sphinx" if ":param " in (inspect.getdoc(method) or "") else "auto"


def _parameters(method: Callable[..., Any]) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(method).parameters.values() if p.kind in _NAMED]


def _json_type(method: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """The parameter's type, or None if a model could not supply one, as with a callback."""

    def alone() -> None: ...

    if parameter.annotation is parameter.empty:
        return Any
    alone.__annotations__ = {"it": parameter.annotation}
    try:
        kind = get_type_hints(alone, getattr(inspect.unwrap(method), "__globals__", {}))["it"]
    except (NameError, AttributeError, TypeError):  # it is imported for type checkers only
        return Any
    with suppress(PydanticUserError):
        TypeAdapter(kind).json_schema()
        return kind
    return None


def _as_data(result: object) -> Any:
    if isinstance(result, bytes):
        with suppress(UnicodeDecodeError):
            return result.decode()
    if hasattr(result, "status_code") and hasattr(result, "text"):  # as from `HttpHook.run`
        return {"status_code": result.status_code, "text": result.text}
    if isinstance(result, Iterator):
        result = list(result)
    return to_jsonable_python(result, bytes_mode="base64", inf_nan_mode="strings", fallback=str)
