"""`AgentOperator`."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from airflow.sdk import BaseOperator, BaseOperatorLink, Context, XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator, OperatorPartial

from backstay.airflow import outputs, sealing
from backstay.airflow.runner import Runner
from backstay.store.links import run_url

if TYPE_CHECKING:
    from pydantic_ai.capabilities import AgentCapability
    from pydantic_ai.messages import ModelMessage, UserContent
    from pydantic_ai.toolsets import AgentToolset
    from pydantic_ai.usage import UsageLimits

User = Mapping[str, str]

_TEXTS = (
    *("system_prompt", "llm_conn_id", "model_id"),
    *("store_conn_id", "workspace", "budget_account"),
)


class RunLink(BaseOperatorLink):
    """From a task on a Backstay store to its run in the console."""

    name = "Backstay run"

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        run_id = getattr(operator, "stored_run_id", None)
        return run_url(run_id) if run_id else ""


class _Partial(OperatorPartial):
    __slots__ = ()

    def _expand(self, expand_input: Any, *, strict: bool) -> MappedOperator:
        task = super()._expand(expand_input, strict=strict)
        sealing.seal_mapped(task)
        return task


class AgentOperator(BaseOperator):
    """Runs an agent with Backstay's default stack, and returns its output.

    docs/airflow.md describes the arguments, and what happens on a retry.
    """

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
    )
    deserialization_allowed_class_fields: ClassVar[tuple[str, ...]] = ("output_type",)
    operator_extra_links = (RunLink(),)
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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        sealing.check_capabilities({"capabilities": capabilities, "agent_params": agent_params})
        if on_tool_approval_timeout not in ("fail", "deny"):
            raise ValueError("on_tool_approval_timeout is 'fail' or 'deny'.")
        if max_hitl_iterations < 1:
            raise ValueError("max_hitl_iterations is at least 1.")
        if not store_conn_id and (workspace or budget_account):
            raise ValueError(
                "A workspace or a budget_account is shared, so it needs store_conn_id."
            )
        if workspace and durable is False:
            raise ValueError("A task in a workspace is durable, so that no write is made twice.")
        outputs.allow(sealing.unseal(output_type))
        self.prompt: Any = prompt
        self.llm_conn_id = llm_conn_id
        self.model_id = model_id
        self.fallback_conn_ids = fallback_conn_ids
        self.system_prompt = system_prompt
        self.output_type = output_type
        self.serialize_output = serialize_output
        self.toolsets = sealing.seal("toolsets", toolsets)
        self.capabilities = sealing.seal("capabilities", capabilities)
        self.agent_params: Any = agent_params
        self.deps = sealing.seal("deps", deps)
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
        self.tool_approval_assigned_users = _users(tool_approval_assigned_users or ())
        self.enable_hitl_review = enable_hitl_review
        self.max_hitl_iterations = max_hitl_iterations
        self.hitl_timeout = hitl_timeout
        self.stored_run_id: str | None = None
        self._runner: Runner | None = None
        if self._mapped_task() is None:  # else Airflow knows upstream data by its identity
            self._seal_templated()
        sealing.seal_defaults(self.get_dag())

    @classmethod
    def partial(cls, **kwargs: Any) -> OperatorPartial:
        partial: OperatorPartial = super().partial(**kwargs)
        partial.__class__ = _Partial
        return partial

    def execute(self, context: Context) -> Any:
        return self._attempt(context, None)

    def execute_complete(self, context: Context, event: dict[str, Any], **asked: Any) -> Any:
        """Go on, now that a person has answered or the time to answer is over."""
        return self._attempt(context, (asked, event))

    def on_kill(self) -> None:
        if self._runner is not None:
            self._runner.cancel()

    def get_prompt(self, context: Context) -> Any:
        return self.prompt

    def _attempt(self, context: Context, reply: tuple[Any, Any] | None) -> Any:
        self._runner = runner = Runner()  # first, so that no signal goes unheard
        from backstay.airflow.attempt import Attempt

        return Attempt(self, context, self.get_prompt(context), reply).run(runner)

    def _do_render_template_fields(
        self, parent: Any, template_fields: Any, context: Context, jinja_env: Any, seen_oids: Any
    ) -> None:
        if parent is self:
            seen_oids.update(map(id, self._expanded_data(context)))
        super()._do_render_template_fields(parent, template_fields, context, jinja_env, seen_oids)
        if parent is self:
            for name in _TEXTS:  # rendered as a native object, `{{ ds_nodash }}` is a number
                if isinstance(value := getattr(self, name), int | float):
                    setattr(self, name, str(value))
            self._seal_templated()  # rendered fields are stored too

    def _expanded_data(self, context: Context) -> list[Any]:
        """What `expand_kwargs` took from upstream tasks. Airflow would render it as templates."""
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

    def _seal_templated(self) -> None:
        for name in ("agent_params", "message_history"):
            setattr(self, name, sealing.seal(name, getattr(self, name)))


def _users(given: User | Iterable[User]) -> list[User]:
    """Checked now, as they are first used when the run has already been paid for."""
    users: list[Any] = [given] if isinstance(given, Mapping) else list(given)
    if not all(isinstance(user, Mapping) and {"id", "name"} <= user.keys() for user in users):
        raise ValueError('Each of tool_approval_assigned_users is {"id": ..., "name": ...}.')
    return users
