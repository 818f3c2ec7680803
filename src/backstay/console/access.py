"""Who is asking, and the part of the store that they may see."""

from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from fastapi import Depends, Query, Request

from backstay.core.errors import UnknownRun
from backstay.core.names import check_name
from backstay.runner.scheduler import Driver, Scheduler
from backstay.store import runs
from backstay.workspace import Store, Workspace
from backstay.workspace.typed import TypesGiven

if TYPE_CHECKING:
    from backstay.console.turns import TurnDriver


@dataclass(frozen=True)
class Caller:
    """A person or program. What they change or decide is attributed to `actor`."""

    actor: str
    _: KW_ONLY
    tenant: str = "default"
    read_only: bool = False

    def __post_init__(self) -> None:
        check_name(self.actor, "actor")
        check_name(self.tenant, "tenant")


@dataclass(frozen=True)
class Access:
    """One request's access to the store. Runs and workspaces are reached only through it."""

    store: Store
    caller: Caller
    types: TypesGiven
    turns: "TurnDriver | None"
    worker: Scheduler | None
    root: str
    """The path that the console is mounted at."""

    @property
    def is_operator(self) -> bool:
        """Whether the caller is of the tenant that has this machine, and pays its bills."""
        return self.caller.tenant == "default"

    @property
    def drivers(self) -> dict[str, Driver]:
        """By name, the drivers that this server runs."""
        return self.worker.drivers if self.worker else {}

    def mask(self, text: str) -> str:
        """Mask what the chat's agent would, if there is one."""
        return self.turns.mask(text) if self.turns else text

    def workspace(self, name: str) -> Workspace:
        caller = self.caller
        return self.store.workspace(
            name, actor=caller.actor, tenant=caller.tenant, types=self.types
        )

    async def run(self, run_id: str) -> runs.RunRow:
        """Get a run. Another tenant's gets the same error as one that does not exist."""
        with suppress(UnknownRun):
            if (run := await self.store.read(runs.get, run_id)).tenant == self.caller.tenant:
                return run
        raise UnknownRun(f"There is no run {run_id!r}.")


async def _access(request: Request) -> Access:
    access: Access = request.state.backstay
    return access


CallerAccess = Annotated[Access, Depends(_access)]


async def _workspace(
    access: CallerAccess, workspace: Annotated[str, Query(description="The workspace's name.")]
) -> Workspace:
    return access.workspace(workspace)


InWorkspace = Annotated[Workspace, Depends(_workspace)]
