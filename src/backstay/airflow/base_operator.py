"""The arguments of an agent task: how they are checked, kept and rendered."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from airflow.sdk import BaseOperator, Context, XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator
from jinja2 import TemplateError

from backstay.airflow import failures, serialization, validation

if TYPE_CHECKING:
    from pydantic_ai.capabilities import AgentCapability
    from pydantic_ai.messages import ModelMessage, UserContent
    from pydantic_ai.toolsets import AgentToolset
    from pydantic_ai.usage import UsageLimits

    from backstay.capabilities.shell.sandbox import Sandbox

User = Mapping[str, str]

_TEXTS = (
    *("system_prompt", "llm_conn_id", "model_id"),
    *("store_conn_id", "workspace", "budget_account"),
)


class BaseAgentOperator(BaseOperator):
    """Holds the arguments of `AgentOperator`, for the modules that run its task."""

    template_fields: Sequence[str] = (
        "prompt",
        "llm_conn_id",
        "model_id",
        "fallback_conn_ids",
        "system_prompt",
        "agent_params",
        "message_history",
        "usage_limits",
        "budget_usd",
        "budget_account",
        "store_conn_id",
        "workspace",
        "folder",
        "skills",
    )
    deserialization_allowed_class_fields: ClassVar[tuple[str, ...]] = ("output_type",)
    ui_color = "#d9e7f2"

    def __init__(
        self,
        *,
        prompt: "str | Sequence[UserContent] | XComArg",
        llm_conn_id: str,
        model_id: str | None = None,
        fallback_conn_ids: Sequence[str] | None = None,
        system_prompt: str = "",
        output_type: Any = str,
        serialize_output: bool = False,
        toolsets: "Sequence[AgentToolset[Any]] | None" = None,
        capabilities: "Sequence[AgentCapability[Any]] | None" = None,
        agent_params: Mapping[str, Any] | None = None,
        deps: Any = None,
        files: bool = True,
        folder: str | os.PathLike[str] | XComArg | None = None,
        commands: "bool | Sandbox" = False,
        skills: Sequence[str | os.PathLike[str]] | XComArg | None = None,
        message_history: "Sequence[ModelMessage] | str | bytes | XComArg | None" = None,
        usage_limits: "UsageLimits | Mapping[str, Any] | None" = None,
        budget_usd: Decimal | float | str | None = None,
        budget_account: str | None = None,
        budget_period: Literal["day", "month"] | None = None,
        durable: bool | None = None,
        store_conn_id: str | None = None,
        workspace: str | None = None,
        cache_prompt: bool = True,
        enable_tool_logging: bool = True,
        tool_approval_timeout: timedelta | None = None,
        on_tool_approval_timeout: Literal["fail", "deny"] = "fail",
        tool_approval_assigned_users: User | Iterable[User] | None = None,
        enable_hitl_review: bool = False,
        max_hitl_iterations: int = 5,
        hitl_timeout: timedelta | None = None,
        hitl_poll_interval: float | None = None,  # unused: an answer wakes the task at once
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        # A mapped task is built on the worker, where a mistake would otherwise be retried.
        with nullcontext() if self._mapped_task() is None else failures.configuring():
            validation.check_each(locals())
            if not store_conn_id and (workspace or budget_account):
                raise ValueError(
                    "A workspace or a budget_account is shared, so it needs store_conn_id."
                )
            if workspace and durable is False:
                raise ValueError(
                    "A task in a workspace is durable, so that no write is made twice."
                )
            if folder is not None and workspace:
                raise ValueError("A task's files are in a folder or in a workspace, not both.")
            if commands and folder is None:
                raise ValueError("Commands run in a folder. Give folder= too.")
            if not files and (folder is not None or workspace):
                raise ValueError("With files=False the agent cannot use a folder or a workspace.")
            users = validation.assigned_users(tool_approval_assigned_users or ())
        serialization.allow_in_xcom(output_type)
        self.prompt: Any = prompt
        self.llm_conn_id = llm_conn_id
        self.model_id = model_id
        self.fallback_conn_ids = fallback_conn_ids
        self.system_prompt = system_prompt
        self.output_type = output_type
        self.serialize_output = serialize_output
        self.toolsets = serialization.hide("toolsets", toolsets)
        self.capabilities = serialization.hide("capabilities", capabilities)
        self.agent_params: Any = agent_params
        self.deps = serialization.hide("deps", deps)
        self.files = files
        self.folder = folder
        self.commands = commands
        self.skills: Any = skills
        self.message_history: Any = message_history
        self.usage_limits = usage_limits
        self.budget_usd = budget_usd
        self.budget_account = budget_account
        self.budget_period = budget_period
        self.durable = bool(store_conn_id) if durable is None else durable
        self.store_conn_id = store_conn_id
        self.workspace = workspace
        self.cache_prompt = cache_prompt
        self.enable_tool_logging = enable_tool_logging
        self.tool_approval_timeout = tool_approval_timeout
        self.on_tool_approval_timeout = on_tool_approval_timeout
        self.tool_approval_assigned_users = users
        self.enable_hitl_review = enable_hitl_review
        self.max_hitl_iterations = max_hitl_iterations
        self.hitl_timeout = hitl_timeout
        self.hitl_poll_interval = hitl_poll_interval
        self.stored_run_id: str | None = None
        if self._mapped_task() is None:  # else Airflow knows upstream data by its identity
            self._hide_templated()
        serialization.hide_defaults(self.get_dag())

    def _do_render_template_fields(
        self, parent: Any, template_fields: Any, context: Context, jinja_env: Any, seen_oids: Any
    ) -> None:
        if parent is self:
            seen_oids.update(map(id, self._expanded_data(context)))
        try:
            super()._do_render_template_fields(
                parent, template_fields, context, jinja_env, seen_oids
            )
        except TemplateError as error:
            raise failures.without_retries(error) from error
        if parent is self:
            for name in _TEXTS:  # rendered as a native object, `{{ ds_nodash }}` is a number
                if isinstance(value := getattr(self, name), int | float):
                    setattr(self, name, str(value))
            self._hide_templated()  # rendered fields are stored too

    def _expanded_data(self, context: Context) -> list[Any]:
        """Return what `expand_kwargs` took from upstream tasks, which must not be rendered."""
        task = self._mapped_task()
        expansion: Any = task._get_specified_expand_input() if task else None
        if expansion is None or isinstance(expansion.value, dict):  # that is from `expand`
            return []
        source = expansion.value
        if isinstance(source, Sequence) and isinstance(
            source[context["ti"].map_index or 0], Mapping
        ):
            return []  # written in the Dag file
        arguments = getattr(self, "op_kwargs", vars(self))
        return [arguments[name] for name in expansion.resolve(context)[0] if name in arguments]

    def _mapped_task(self) -> MappedOperator | None:
        dag = self.get_dag()
        task = dag.task_dict.get(self.task_id) if dag else None
        return task if isinstance(task, MappedOperator) else None

    def _hide_templated(self) -> None:
        for name in ("agent_params", "message_history"):
            setattr(self, name, serialization.hide(name, getattr(self, name)))
