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

    Arguments marked * are templated. Capabilities, toolsets, `agent_params`, `deps` and histories
    stay out of the serialized Dag. docs/airflow.md says what happens on a retry.

    The XCom `usage`, which is also pushed after a failure, has `requests`, `tool_calls`,
    `input_tokens`, `output_tokens`, `total_tokens`, `cache_read_tokens`, `cache_write_tokens`, and
    `cost` in USD as text. In the output, NUL becomes U+FFFD, since PostgreSQL refuses it.

    Args:
        prompt: * Text, or a list of text and pydantic-ai's media types.
        llm_conn_id: * The model's connection.
        model_id: * A model in place of the one that it names. On a cloud, it needs no prefix.
        fallback_conn_ids: * Connections to try when that fails.
        system_prompt: * Instructions, added to Backstay's.
        toolsets: Any of pydantic-ai's.
        capabilities: The first is outermost. They may be in `agent_params` instead.
        agent_params: * Options for `create_deep_agent`, and also `instrument` and `spec_file`.
        deps: The run's dependencies. With `folder`, a `DeepAgentDeps`.
        files: Offer the file tools, with Backstay's instructions.
        folder: * An absolute path to work in, rather than in memory.
        commands: True or a `Sandbox` allows commands, confined to `folder`.
        skills: * Absolute folders, each with skills as `NAME/SKILL.md`.
        output_type: A Pydantic class at the top of its module arrives downstream as an instance.
            What XCom could not rebuild, such as an enum or a dataclass, arrives as plain data.
        serialize_output: Return a dict in place of that instance, as `multiple_outputs` does.
        message_history: * Earlier messages, or their JSON. `[]` starts a conversation.
        budget_usd: * A hard cap on all tries together, killed ones too, durable or not.
        usage_limits: * `UsageLimits`, or a dict of its fields. They span tries, but without
            `durable` a killed try is not counted.
        durable: Replay finished steps on a retry. Off, unless there is a `store_conn_id`.
        store_conn_id: * A `postgres` connection to a store. Without `durable`, only spending
            goes there.
        workspace: * The name of a shared workspace in that store, to work in.
        budget_account: * Makes `budget_usd` one cap for all tasks on that store that name it.
        budget_period: "day" or "month", after which that cap starts afresh.
        cache_prompt: Use the provider's prompt cache. On by default.
        enable_tool_logging: Log each tool call, with its arguments at DEBUG. On by default.
        tool_approval_timeout: How long to wait for an approval.
        on_tool_approval_timeout: Whether to "fail" (the default) or "deny" then.
        tool_approval_assigned_users: Who may approve and review on Airflow's page:
            `{"id": ..., "name": ...}`, or a list of those.
        enable_hitl_review: Have a person review the output.
        max_hitl_iterations: The most outputs to show them. By default 5.
        hitl_timeout: How long to wait for each review.
        hitl_poll_interval: Unused, as nothing polls.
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
