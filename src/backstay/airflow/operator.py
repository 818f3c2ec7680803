"""`AgentOperator`, and its link to the run in the console."""

from typing import Any

from airflow.sdk import BaseOperator, BaseOperatorLink, Context
from airflow.sdk.bases.operator import TriggerFailureReason
from airflow.sdk.definitions.mappedoperator import MappedOperator, OperatorPartial

from backstay.airflow import serialization, validation
from backstay.airflow.base_operator import BaseAgentOperator
from backstay.airflow.loop_thread import LoopThread
from backstay.store.links import run_url


class RunLink(BaseOperatorLink):
    """The link from a task on a Backstay store to its run in the console."""

    name = "Backstay run"

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        run_id = getattr(operator, "stored_run_id", None)
        return run_url(run_id) if run_id else ""


class _Partial(OperatorPartial):
    """Checks a mapped task's arguments as it is expanded, and hides its objects."""

    __slots__ = ()

    def _expand(self, expand_input: Any, *, strict: bool) -> MappedOperator:
        task = super()._expand(expand_input, strict=strict)
        validation.check_each(task.partial_kwargs)
        serialization.hide_mapped(task)
        return task


class AgentOperator(BaseAgentOperator):
    """Runs an agent with Backstay's default stack, and returns its output.

    docs/airflow.md describes the arguments, and what happens on a retry.
    """

    operator_extra_links = (RunLink(),)
    _runner: LoopThread | None = None

    @classmethod
    def partial(cls, **kwargs: Any) -> OperatorPartial:
        partial: OperatorPartial = super().partial(**kwargs)
        partial.__class__ = _Partial
        return partial

    def execute(self, context: Context) -> Any:
        return self._attempt(context, None)

    def execute_complete(self, context: Context, event: dict[str, Any], **asked: Any) -> Any:
        """Go on, now that an answer, a signal or a time has come."""
        return self._attempt(context, (asked, event))

    def resume_execution(
        self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context
    ) -> Any:
        if (next_kwargs or {}).get("error") == TriggerFailureReason.TRIGGER_TIMEOUT:
            return self.execute_complete(context, {})  # a deferral's timeout is no failure here
        return super().resume_execution(next_method, next_kwargs, context)

    def on_kill(self) -> None:
        if self._runner is not None:
            self._runner.cancel()

    def get_prompt(self, context: Context) -> Any:
        return self.prompt

    def _attempt(self, context: Context, reply: tuple[Any, Any] | None) -> Any:
        self._runner = runner = LoopThread()  # first, so that no signal goes unheard
        from backstay.airflow.attempt import TaskAttempt

        return TaskAttempt(self, context, self.get_prompt(context), reply).run(runner)
