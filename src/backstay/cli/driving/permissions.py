"""What a launch lets its agent do without asking, and who is asked about the rest."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.capabilities import ValidatedToolArgs
from pydantic_ai.exceptions import ToolFailed

from backstay.capabilities.approvals.capability import Approvals
from backstay.capabilities.backends.local import LocalBackend
from backstay.capabilities.files.capability import TOOLSET_ID
from backstay.capabilities.files.commands import OUTSIDE, RunCommands
from backstay.capabilities.shell.environment import may_be_secret
from backstay.capabilities.shell.sandbox import Sandbox, shortfall
from backstay.cli import launches
from backstay.cli.exits import UsageError
from backstay.cli.inputs import user_name
from backstay.cli.launches import Launch
from backstay.cli.terminal.approval_prompt import ApprovalPrompt
from backstay.cli.terminal.request_view import command_of
from backstay.core.command_patterns import denied
from backstay.core.errors import InvalidConfig
from backstay.core.requests import AlreadyDecided, Decision, Request
from backstay.core.text import one_line
from backstay.runtime.run import Run
from backstay.store import SqlStore, requests, runs
from backstay.store.database import Transaction

_BY_PATTERN = "With --allow."
_LEAST_SECRET_CHARS = 6


class Permissions(Approvals):
    """Refuses the commands that the launch denies, and asks about those that it does not allow."""

    def __init__(self, launch: Launch, store: SqlStore, prompt: ApprovalPrompt) -> None:
        super().__init__(questions=launch.ask)
        self._launch, self._store, self._prompt = launch, store, prompt
        self.may_ask = launch.ask
        prompt.always.update(launch.always)

    def get_instructions(self) -> str | None:
        launch = self._launch
        if launch.review or not launch.may_run_commands:
            return None
        said = [f"These commands are always refused: {_listed(launch.deny)}."] * bool(launch.deny)
        if launch.allow and not launch.allows_any:
            others = "wait for a person, and then run unconfined" if launch.ask else "are refused"
            said.append(
                f"These commands are allowed: {_listed(launch.allow)}, also after `cd` within the "
                "folder, and piped into filters such as `tail` and `grep`. Others, and any with "
                f"redirections, substitutions or variables, {others}."
            )
        elif not launch.allows_any:
            said.append(
                "Each command waits for a person's approval, and then runs unconfined. "
                "So prefer the other tools."
            )
        said += ["The check's exact command is allowed too."] * bool(said and launch.verify)
        return " ".join(said) or None

    async def before_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        **_: Any,
    ) -> ValidatedToolArgs:
        """Refuse a denied command. An approved call comes here again, so edits are checked too."""
        if _is_execute(tool_def):
            command, journal = args["command"], Run.of(ctx).journal
            part = denied(command, self._launch.deny)
            if part and ctx.tool_call_id not in journal.recorded_calls(ctx.run_step):
                raise ToolFailed(f"`{one_line(part, 200)}` is denied in this run. Nothing was run.")
            if ctx.tool_call_approved and await self._store.read(_is_by_pattern, ctx, command):
                RunCommands.of(ctx).unseen.add((ctx.run_id, ctx.tool_call_id))
        return await super().before_tool_execute(ctx, tool_def=tool_def, args=args, **_)

    async def needs_approval(self, tool: ToolDefinition, args: dict[str, Any]) -> bool:
        return _is_execute(tool) and not (
            self._launch.unallowed_part(args["command"]) is None
            or denied(args["command"], self._launch.deny)
        )

    async def decide(self, request: Request) -> Decision | None:
        if not self._launch.ask:
            part = (command := command_of(request)) and self._launch.unallowed_part(command)
            named = f"`{one_line(part, 200)}` is not allowed. " if part else ""
            return Decision("denied", "--no-ask", f"{named}Nobody can be asked in this run.")
        known = len(self._prompt.always)
        decision = await self._prompt(request)
        if len(self._prompt.always) > known:
            await self._store.write(_keep_always, request.root_id, sorted(self._prompt.always))
        return decision


def backend_for(launch: Launch) -> LocalBackend:
    """The launch's folder, with its sandbox. This refuses a --sandbox that cannot be had."""
    if launch.origin and not os.path.isdir(launch.folder):
        raise UsageError(
            "This run's worktree is gone, as after `accept` or `discard`, so it cannot go on. "
            "Start a run with a new id."
        )
    if unset := [name for name in launch.env if name not in os.environ]:
        raise UsageError(f"This run passes {unset[0]} to its commands. Set that variable first.")
    try:
        sandbox = launch.sandbox is not False and Sandbox(
            network=launch.network, writable=launch.writable, required=bool(launch.sandbox)
        )
        env = {name: os.environ[name] for name in launch.env}
        backend = LocalBackend(
            launch.folder, commands=launch.may_run_commands, env=env, sandbox=sandbox
        )
        if sandbox and sandbox.required:
            shortfall(sandbox, str(backend.root))
    except (NotADirectoryError, InvalidConfig) as error:
        raise UsageError(str(error)) from error
    return backend


def passed_secrets(launch: Launch) -> list[str]:
    """The values of --env that commands may use, but that the model and the store must not see."""
    values = ((name, os.environ.get(name, "")) for name in launch.env)
    return [it for name, it in values if len(it) >= _LEAST_SECRET_CHARS and may_be_secret(name, it)]


def adopt(tx: Transaction, run_id: str, launch: Launch) -> None:
    """Make this the run's launch. Waiting commands that it newly allows or denies are answered."""
    runs.lock(tx, run_id)
    before = launches.load(tx, run_id)
    launches.save(tx, run_id, launch)
    for request in requests.pending(tx, run_id):
        if not (before and (command := command_of(request))):
            continue
        with suppress(AlreadyDecided):
            if denied(command, launch.deny):
                requests.decide(tx, request.id, Decision("denied", user_name(), "With --deny."))
            elif _newly_allows(launch, before, command, bool(request.args.get(OUTSIDE))):
                requests.decide(tx, request.id, Decision("approved", user_name(), _BY_PATTERN))


def _newly_allows(launch: Launch, before: Launch, command: str, asks_outside: bool) -> bool:
    def allows(each: Launch) -> bool:
        return each.allows(command) and (each.sandbox is False or not asks_outside)

    return allows(launch) and not allows(before)


def _is_by_pattern(tx: Transaction, ctx: RunContext[Any], command: str) -> bool:
    """Whether the call was approved by a later --allow, so that nobody has looked at it."""
    return any(
        (each.run_id, each.step, command_of(each)) == (ctx.run_id, ctx.run_step, command)
        and each.decision is not None
        and each.decision.text == _BY_PATTERN
        for each in requests.of_run(tx, Run.of(ctx).root.id)
    )


def _is_execute(tool: ToolDefinition) -> bool:
    return tool.name == "execute" and tool.toolset_id == TOOLSET_ID


def _listed(patterns: list[str]) -> str:
    return ", ".join(f"`{pattern}`" for pattern in patterns)


def _keep_always(tx: Transaction, run_id: str, always: list[str]) -> None:
    launches.save(tx, run_id, replace(launches.load_own(tx, run_id), always=always))
