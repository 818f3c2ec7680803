"""Building the agent that a launch describes."""

import os
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic_ai import Agent, RunContext
from pydantic_ai.capabilities import AbstractCapability, LocalWorkspace, Toolset
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, infer_model
from pydantic_ai.toolsets import AbstractToolset
from pydantic_ai.usage import UsageLimits
from pydantic_ai.workspaces import WorkspaceBackend, WorkspaceRef

from backstay.agent import create_deep_agent
from backstay.capabilities import specs
from backstay.capabilities.backends.staged import StagedBackend
from backstay.capabilities.context import ContextManagerCapability
from backstay.capabilities.cost import CostTracking, Price
from backstay.capabilities.cost.capability import COST_ID
from backstay.capabilities.cost.prices import PriceList
from backstay.capabilities.durable import Durable
from backstay.capabilities.files import DeepAgentDeps
from backstay.capabilities.timeout import Timeout
from backstay.capabilities.verify import Verify
from backstay.capabilities.waits import Waits
from backstay.cli import inputs, providers
from backstay.cli.driving import agents_md
from backstay.cli.driving.permissions import Permissions, backend_for, passed_secrets
from backstay.cli.driving.skills import skills_in
from backstay.cli.exits import UsageError
from backstay.cli.launches import CHAT_ACCOUNT, Launch
from backstay.cli.terminal.approval_prompt import ApprovalPrompt
from backstay.cli.terminal.output import complain
from backstay.core.codec import digest
from backstay.core.errors import InvalidConfig
from backstay.core.masking import Masker
from backstay.guards import Redact
from backstay.runner.drive import RunSpec
from backstay.runner.worker import masker_of
from backstay.runtime import upstream
from backstay.runtime.run import Feature, Run, capabilities_of_type
from backstay.store import SqlStore, sealed

_SPEC, _CHECK = "its spec file", "its check"


@dataclass
class PreparedLaunch:
    """A launch with its agent built."""

    launch: Launch
    spec: RunSpec
    """The run, still without its id and prompt."""
    toolsets: Sequence[AbstractToolset[Any]]
    masker: Masker
    model: Model

    @property
    def has_budget(self) -> bool:
        return any(meter.budget_usd is not None for meter in self._meters)

    @property
    def has_price(self) -> bool:
        declared = {name: price for meter in self._meters for name, price in meter.prices.items()}
        return PriceList(declared).quote(self.model, 0, {}) is not None

    @property
    def _meters(self) -> list[CostTracking]:
        return [each for each in self.spec.capabilities if isinstance(each, CostTracking)]


@dataclass
class Review(Feature):
    """`run --review`: stages changes in the store, and leaves the folder alone."""

    backend: StagedBackend

    def get_instructions(self) -> str:
        return (
            "A person reviews your changes before they reach the folder. You cannot run commands."
        )

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> StagedBackend:
        return self.backend

    async def before_run(self, ctx: RunContext[Any]) -> None:
        await self.backend.open(str(ctx.run_id), Run.of(ctx).masker)


def prepare(launch: Launch, store: SqlStore, prompt: ApprovalPrompt) -> PreparedLaunch:
    os.environ.update(launch.endpoints)  # an --agent may build its model as it is imported
    backend: WorkspaceBackend = backend_for(launch)
    redact = Redact([*providers.keys(), *passed_secrets(launch)], reveal=launch.reveal)
    if launch.agent:
        agent = import_agent(launch.agent, launch.import_from)
    else:
        agent = _build_agent(
            launch.spec and sealed.from_envelope(launch.spec, _SPEC, redact.masker),
            launch.spec_file,
        )

    added: list[AbstractCapability[Any]] = [redact, Permissions(launch, store, prompt)]
    added.append(agents_md.notes_in(launch.folder))
    added += skills_in(launch.folder, agent)
    if any(map(_is_workspace, capabilities_of_type(agent.root_capability, AbstractCapability))):
        if option := "--review" * launch.review or "--sandbox" * bool(launch.sandbox):
            raise UsageError(f"This agent has its own workspace, so {option} cannot be used.")
        if launch.sandbox is None and (launch.allow or launch.allow_all):
            complain("This agent has its own workspace, so Backstay does not confine its commands.")
    if launch.review:
        added.append(Review(backend := StagedBackend(launch.folder, store)))
    engines: list[Any] = capabilities_of_type(agent.root_capability, BaseDurabilityCapability)
    if not all(isinstance(engine, Durable) for engine in engines):
        raise UsageError("This agent has another durable engine; the command needs its own.")
    name, model = choose_model(launch, agent)
    added += _with_budget(agent, launch, model)
    added += [Waits()] * launch.waits
    added += _check_and_timeout(launch, redact.masker)
    if launch.context_window:
        managers = capabilities_of_type(agent.root_capability, ContextManagerCapability)
        manager = managers[0] if managers else ContextManagerCapability()
        added.append(replace(manager, context_window=launch.context_window))  # takes its place
    toolsets, digests = _load_mcp(launch)
    added += map(Toolset, toolsets)
    masker = masker_of(agent, redact)
    spec = RunSpec(
        agent=agent,
        run_id="",
        store=store,
        deps=deps_for(agent, backend),
        model=name,
        capabilities=added,
        usage_limits=UsageLimits(request_limit=None),
    )
    return PreparedLaunch(
        _masked(replace(launch, model=name, mcp=digests), masker), spec, toolsets, masker, model
    )


def _is_workspace(capability: AbstractCapability[Any]) -> bool:
    """Whether it is pydantic-ai's `LocalWorkspace`, or one of the harness's sandboxes."""
    supplier = type(capability).get_workspace.__module__
    return isinstance(capability, LocalWorkspace) or supplier.startswith(specs.HARNESS)


def _check_and_timeout(launch: Launch, masker: Masker) -> Iterator[Feature]:
    if launch.verify:
        command = sealed.from_envelope(launch.verify, _CHECK, masker)
        yield Verify(command, retries=launch.verify_retries, timeout=launch.verify_timeout)
    if launch.timeout:
        yield Timeout(launch.timeout)


def _load_mcp(launch: Launch) -> tuple[list[AbstractToolset[Any]], dict[str, str | None]]:
    """The `--mcp` toolsets and their files' digests. The text may hold secrets, so is not kept."""
    if not launch.mcp:
        return [], {}
    try:
        from backstay.toolsets.mcp import config
    except ImportError as error:
        raise UsageError("--mcp needs the mcp extra: pip install 'backstay[mcp]'") from error
    toolsets, digests = [], dict(launch.mcp)
    for path, known in launch.mcp.items():
        text = config.read(Path(path))
        digests[path] = digest(text)
        # The agent may be able to edit the file, and must not get a command run that way.
        if known not in (None, digests[path]):
            raise UsageError(f"{path} has changed. If you trust it, give it with --mcp again.")
        toolsets += config.parse(text, path, Path(launch.import_from))
    return toolsets, digests


def _with_budget(agent: Agent[Any, Any], launch: Launch, model: Model) -> list[CostTracking]:
    """Copies of the agent's `CostTracking`s, to take their place, with the launch's budget.

    The budget never replaces an account's cap, which other runs share.
    """
    meters = list(map(copy, capabilities_of_type(agent.root_capability, CostTracking)))
    own = [meter for meter in meters if meter.id == COST_ID or meter.account is None]
    tracking = own[0] if own else CostTracking()
    meters += [tracking] * (not own)
    if launch.chat:
        tracking.account = CHAT_ACCOUNT + launch.chat  # one budget for all of its turns
    if launch.budget is not None:
        tracking.budget_usd = launch.budget
    for meter in meters if launch.price else ():
        meter.prices = {**meter.prices, model.model_name: Price(*launch.price or ())}
    return meters


def _masked(launch: Launch, masker: Masker) -> Launch:
    """The launch as it may be stored. A spec or check that holds a secret is encrypted."""

    def encrypted(text: str | None, name: str) -> str | None:
        return sealed.enveloped(text, name, masker) if text and masker.spans(text) else text

    return replace(
        launch,
        task=masker.mask(launch.task),
        spec=encrypted(launch.spec, _SPEC),
        verify=encrypted(launch.verify, _CHECK),
        notify=[],
        allow=list(map(masker.mask, launch.allow)),
        endpoints={name: url for name, url in launch.endpoints.items() if not masker.spans(url)},
    )


def _build_agent(spec_text: str | None, name: str) -> Agent[Any, Any]:
    if spec_text is None:
        return create_deep_agent()
    try:
        return create_deep_agent(spec=specs.parse(spec_text, name), defer_model_check=True)
    except InvalidConfig as error:
        raise UsageError(str(error)) from error
    except Exception as error:  # templates and each capability have errors of their own
        raise UsageError(f"The spec file is not valid. {error}") from error


def import_agent(target: str, folder: str) -> Agent[Any, Any]:
    found = inputs.load(target, folder)
    with inputs.reporting_load_errors(target):
        agent = found() if callable(found) else found
    if not isinstance(agent, Agent):
        raise UsageError(f"{target} is not an Agent, or a function that returns one.")
    return agent


def choose_model(launch: Launch, agent: Agent[Any, Any]) -> tuple[str | None, Model]:
    """The name of the model that replaces the agent's own, if any, and the model that is used."""
    name = launch.model or (None if agent.model else providers.default_model())
    model = name or agent.model
    assert model is not None
    return name, _resolve_model(model) if isinstance(model, str) else model


def _resolve_model(name: str) -> Model:
    try:
        return infer_model(name)
    except (UserError, ValueError, ImportError) as error:
        reason = str(error)
        if variable := upstream.missing_variable(error):
            reason = f"Set {variable}."  # the rest is advice for Python
        elif reason.startswith("Unknown model") and "Did you mean" not in reason:
            reason = "Write PROVIDER:NAME, with a provider such as anthropic, openai or openrouter."
        raise UsageError(f"The model {name!r} cannot be used. {reason}") from error


def deps_for(agent: Agent[Any, Any], backend: WorkspaceBackend) -> object:
    kind = agent.deps_type
    if kind in (object, type(None)):
        return DeepAgentDeps(backend)
    try:
        return kind(backend=backend)
    except TypeError as error:
        raise UsageError(f"The agent's deps cannot be built from a backend: {error}") from error
