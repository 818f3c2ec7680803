"""Building an agent from an operator's arguments."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from typing import Any

from airflow.sdk import Context
from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset

from backstay.agent import create_deep_agent
from backstay.airflow import files, masking, validation
from backstay.airflow.base_operator import BaseAgentOperator
from backstay.airflow.hooks import ModelHook
from backstay.airflow.serialization import unwrap
from backstay.airflow.tool_log import ToolLog
from backstay.airflow.toolsets import ConnectionToolset
from backstay.capabilities.context import ContextManagerCapability
from backstay.capabilities.cost import CostTracking
from backstay.capabilities.durable import Durable
from backstay.capabilities.subagents import SubAgent
from backstay.capabilities.threads import ArtifactWorkspace
from backstay.runtime.run import capabilities_of_type
from backstay.store import SqlStore

# Where a toolset lists its templates: in apache-airflow-providers-common-ai, and in Airflow.
_DECLARATIONS = ("agent_template_fields", "template_fields")

SANDBOX_IS_LOST = (
    "Its SandboxToolset destroys the sandbox when the run stops, and the run would go on in an "
    "empty one. Give the toolset attach_to=, or give the task folder= and commands=True instead."
)


class AgentBuilder:
    """Builds a task's agent in two steps, since its stores depend on whether it has a budget."""

    def __init__(self, task: BaseAgentOperator) -> None:
        validation.check_each(vars(task))  # again, now that templates are rendered
        self._task = task
        self._options = options = dict(unwrap(task.agent_params) or {})
        inside = options.pop("capabilities", None)
        self._capabilities = list(unwrap(task.capabilities) or inside or ())
        self._capabilities += files.skills_in(task.skills or ())
        self.deps = files.deps_of(task)
        self._toolsets = [*(unwrap(task.toolsets) or ()), *(options.pop("toolsets", None) or ())]
        self._model = ModelHook(task.llm_conn_id, task.model_id, task.fallback_conn_ids).get_conn()
        if "durable" in options or self._given(Durable):
            raise ValueError("A task is made durable by the operator's durable= or store_conn_id=.")
        self._meters = self._take_meters()
        offered = [c.get_toolset() for c in self._capabilities if isinstance(c, AbstractCapability)]
        self.toolsets = _toolsets_in(self._toolsets, self._capabilities, offered, options)
        """All toolsets that the task was given, at any depth."""
        for toolset in self.toolsets:  # now, so that their connections' secrets are masked
            if isinstance(toolset, ConnectionToolset):
                toolset.for_task()
        self.loses_sandbox = any(map(_has_temporary_sandbox, self.toolsets))
        """Whether a toolset's sandbox is destroyed when the run stops, so that none can resume."""
        if self.loses_sandbox and (task.durable or task.enable_hitl_review):
            raise ValueError(f"This task cannot be durable or reviewed. {SANDBOX_IS_LOST}")

    @property
    def has_budget(self) -> bool:
        return any(meter.budget_usd is not None for meter in self._meters)

    def build(self, journal: SqlStore, ledger: SqlStore, run_id: str) -> Agent[Any, Any]:
        task, options = self._task, dict(self._options)
        meters = list(map(copy, self._meters))
        for meter in meters:
            meter.store = meter.store or ledger
            if task.enable_hitl_review:  # each round is a run, and all share one budget
                meter.account = meter.account or run_id
        if not task.cache_prompt and not self._given(ContextManagerCapability):
            options.setdefault("context_manager", ContextManagerCapability(cache=False))
        given = options.pop("instructions", None)
        given = given if isinstance(given, list | tuple) else [given]
        capabilities = [masking.redact(), *self._capabilities, *meters[1:]]
        if task.enable_tool_logging:
            capabilities.insert(0, ToolLog())
        capabilities.append(files.DiscardedFiles("To keep files, give folder= or workspace=."))
        if task.workspace and not self._given(ArtifactWorkspace):
            capabilities.append(ArtifactWorkspace())
        options.setdefault("output_type", unwrap(task.output_type))
        options["files"] = task.files and options.get("files", True)
        return new_agent(
            self._model,
            instructions=[item for item in (task.system_prompt, *given) if item],
            toolsets=self._toolsets,
            capabilities=capabilities,
            cost_tracking=meters[0] if meters else False,
            durable=Durable(journal),
            **options,
        )

    def _given(self, kind: type[AbstractCapability[Any]]) -> list[Any]:
        each = (c for c in self._capabilities if isinstance(c, AbstractCapability))
        return [found for capability in each for found in capabilities_of_type(capability, kind)]

    def _take_meters(self) -> list[CostTracking]:
        """Gather the `CostTracking`s from all arguments. The first gets the operator's budget."""
        task, option = self._task, self._options.pop("cost_tracking", True)
        meters = [option] if isinstance(option, CostTracking) else []
        meters += self._given(CostTracking)
        meters.sort(key=lambda meter: meter.account is not None)
        meters = meters or ([CostTracking()] if option else [])
        self._capabilities = [c for c in map(_without_tracking, self._capabilities) if c]
        wanted: dict[str, Any] = {
            "budget_usd": task.budget_usd,
            "account": task.budget_account,
            "period": task.budget_period,
        }
        wanted = {name: value for name, value in wanted.items() if value is not None}
        if any(not meters or getattr(meters[0], name) is not None for name in wanted):
            raise ValueError("The budget is set twice: on the operator, and by cost tracking.")
        meters = [*(replace(first, **wanted) for first in meters[:1]), *meters[1:]]
        if not task.store_conn_id and any(meter.account and not meter.store for meter in meters):
            raise ValueError("An account is shared between tasks, so it needs store_conn_id.")
        return meters


def new_agent(model: Model, **options: Any) -> Agent[Any, Any]:
    """Call `create_deep_agent`, with `spec_file` and `instrument` as further options."""
    options.setdefault("spec", options.pop("spec_file", None))
    instrument = options.pop("instrument", None)
    agent: Agent[Any, Any] = create_deep_agent(model, **options)
    if instrument is not None:
        agent.instrument = instrument
    return agent


def _has_temporary_sandbox(toolset: AbstractToolset[Any]) -> bool:
    """Whether it is a `SandboxToolset` of apache-airflow-providers-common-ai that owns one."""
    is_sandbox = any(kind.__name__ == "SandboxToolset" for kind in type(toolset).__mro__)
    return is_sandbox and getattr(toolset, "attach_to", "") is None


def _without_tracking(capability: Any) -> Any:
    if not isinstance(capability, AbstractCapability):
        return capability
    return capability.visit_and_replace(lambda c: None if isinstance(c, CostTracking) else c)


def _toolsets_in(*arguments: object) -> list[AbstractToolset[Any]]:
    """Find every toolset in the arguments: inside wrappers, capabilities and sub-agents too."""
    seen: dict[int, object] = {}
    pending = list(arguments)
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Mapping):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, AbstractToolset | AbstractCapability | SubAgent):
            pending += vars(value).values()
    return [value for value in seen.values() if isinstance(value, AbstractToolset)]


@contextmanager
def rendered(toolsets: list[AbstractToolset[Any]], context: Context) -> Iterator[None]:
    """Render the toolsets' declared fields for the block, and then restore all their attributes.

    A copy would not do, as a toolset's tools may be bound to the original. Under `dag.test()` the
    next task has the same objects, and must find the templates and no cached connection.
    """
    task: Any = context["task"]
    done = set(map(id, toolsets))  # Airflow would render one again as a field of another
    with ExitStack() as restore:
        for toolset in toolsets:
            fields = {name: None for it in _DECLARATIONS for name in getattr(toolset, it, ())}
            if fields:
                restore.callback(setattr, toolset, "__dict__", dict(vars(toolset)))
                environment = task.get_template_env()
                task._do_render_template_fields(toolset, fields, context, environment, done)
        yield
