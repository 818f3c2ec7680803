"""What a launch lets its agent do without asking, and who is asked about the rest."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_ai import ToolDefinition

from backstay.capabilities.approvals.capability import Approvals
from backstay.capabilities.files.capability import TOOLSET_ID
from backstay.cli import launch as launches
from backstay.cli.inputs import user_name
from backstay.cli.launch import Launch
from backstay.cli.terminal.prompt import Prompt
from backstay.cli.terminal.request_view import command_of
from backstay.core.requests import AlreadyDecided, Decision, Request
from backstay.store import SqlStore, requests, runs
from backstay.store.database import Transaction


class Permissions(Approvals):
    """Asks on the terminal about commands that the launch does not allow."""

    def __init__(self, launch: Launch, store: SqlStore, prompt: Prompt) -> None:
        super().__init__(questions=launch.ask)
        self._launch, self._store, self._prompt = launch, store, prompt
        prompt.always.update(launch.always)

    def get_instructions(self) -> str | None:
        launch = self._launch
        if launch.allow_all or launch.review or not launch.may_run_commands:
            return None
        if not launch.allow:
            return "Each command waits for a person's approval, so prefer the other tools."
        others = "wait for a person's approval" if launch.ask else "are refused"
        return (
            f"These commands are allowed: {', '.join(f'`{p}`' for p in launch.allow)}. "
            f"Others, and any with redirections, substitutions or variables, {others}."
        )

    async def needs_approval(self, tool: ToolDefinition, args: dict[str, Any]) -> bool:
        is_ours = tool.name == "execute" and tool.toolset_id == TOOLSET_ID
        return is_ours and not self._launch.allows(args["command"])

    async def decide(self, request: Request) -> Decision | None:
        if not self._launch.ask:
            return Decision("denied", "--no-ask", "Nobody can be asked in this run.")
        known = len(self._prompt.always)
        decision = await self._prompt(request)
        if len(self._prompt.always) > known:
            await self._store.write(_keep_always, request.root_id, sorted(self._prompt.always))
        return decision


def adopt(tx: Transaction, run_id: str, launch: Launch) -> None:
    """Make this the run's launch. Waiting commands that it newly allows are thereby approved."""
    runs.lock(tx, run_id)
    before = launches.load(tx, run_id)
    launches.save(tx, run_id, launch)
    for request in requests.pending(tx, run_id):
        command = command_of(request)
        if command and before and launch.allows(command) and not before.allows(command):
            with suppress(AlreadyDecided):
                requests.decide(tx, request.id, Decision("approved", user_name(), "With --allow."))


def _keep_always(tx: Transaction, run_id: str, always: list[str]) -> None:
    if launch := launches.load(tx, run_id):
        launches.save(tx, run_id, replace(launch, always=always))
