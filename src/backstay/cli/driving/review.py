"""`run --review`: the agent works on a copy in the store, and the folder waits."""

from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.workspaces import WorkspaceRef

from backstay.capabilities.backends.staged import StagedBackend
from backstay.runtime.run import Feature, Run


@dataclass
class Review(Feature):
    backend: StagedBackend

    def get_instructions(self) -> str:
        return (
            "A person reviews your changes before they reach the folder. You cannot run commands."
        )

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> StagedBackend:
        return self.backend

    async def before_run(self, ctx: RunContext[Any]) -> None:
        await self.backend.open(str(ctx.run_id), Run.of(ctx).masker.mask)
