"""`@task.agent` and `@task.backstay`: a function that returns the prompt."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from airflow.sdk import Context, XComArg
from airflow.sdk.bases.decorator import DecoratedOperator, _TaskDecorator
from airflow.sdk.definitions.decorators import TaskDecoratorCollection

from backstay.airflow import serialization, validation
from backstay.airflow.operator import AgentOperator


class DecoratedAgentOperator(DecoratedOperator, AgentOperator):
    """An `AgentOperator` whose prompt is what a function returns."""

    # What the function returns may hold upstream data, so it is never a template.
    template_fields: Sequence[str] = (
        *DecoratedOperator.template_fields,
        *(name for name in AgentOperator.template_fields if name != "prompt"),
    )
    custom_operator_name = "@task.backstay"

    def __init__(
        self, *, python_callable: Callable[..., Any], op_args: Any, op_kwargs: Any, **kwargs: Any
    ) -> None:
        super().__init__(
            python_callable=python_callable,
            op_args=op_args,
            op_kwargs=op_kwargs,
            prompt="",
            **kwargs,
        )

    def get_prompt(self, context: Context) -> Any:
        kwargs = self.determine_kwargs({**context, **self.op_kwargs})
        prompt = self.python_callable(*self.op_args, **kwargs)
        return asyncio.run(prompt) if asyncio.iscoroutine(prompt) else prompt


class _Decorator(_TaskDecorator[Any, Any, DecoratedAgentOperator]):
    """Checks a mapped task's arguments as it is expanded, and hides its objects."""

    def _expand(self, expand_input: Any, *, strict: bool) -> XComArg:
        result: Any = super()._expand(expand_input, strict=strict)
        validation.check_each(result.operator.partial_kwargs)
        serialization.hide_mapped(result.operator)
        return result  # type: ignore[no-any-return]


def agent_task(
    python_callable: Callable[..., Any] | None = None,
    *,
    multiple_outputs: bool = False,
    **kwargs: Any,
) -> Any:
    """Make a task of a function that returns a prompt. Takes the arguments of `AgentOperator`."""

    def decorate(function: Callable[..., Any]) -> _Decorator:
        return _Decorator(
            function=function,
            multiple_outputs=multiple_outputs,
            operator_class=DecoratedAgentOperator,
            kwargs=dict(kwargs),
        )

    return decorate if python_callable is None else decorate(python_callable)


class _Tasks(TaskDecoratorCollection):
    """Airflow's `task`, with an `agent` that is ours whichever providers are installed."""

    agent = staticmethod(agent_task)


task = _Tasks()
