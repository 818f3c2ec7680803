"""`Store`: the public store, with workspaces and the calls that inspect and steer runs."""

import asyncio
import os
from collections.abc import Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from backstay.core.names import check_name
from backstay.core.requests import Decision, Request
from backstay.store import SqlStore, ledger, requests, run_info, runs, schedule, signals, workspaces
from backstay.store.run_info import RunInfo
from backstay.store.runs import Status
from backstay.workspace.handle import Workspace
from backstay.workspace.scope import Scope
from backstay.workspace.typed import Artifact, Types, TypesGiven, Upgrade

if TYPE_CHECKING:
    from backstay.workspace.forking import Fork


class Store(SqlStore):
    """Where runs and workspaces are kept: a SQLite file, or a `postgresql://` URL.

    With no location it uses `BACKSTAY_STORE`, or else a file in the user's data folder.
    `lease_timeout` is for how many seconds this process keeps its runs if it falls silent, and
    `outage_timeout` for how many a run waits for the database. Each is 300, unless
    `BACKSTAY_LEASE_TIMEOUT` or `BACKSTAY_OUTAGE_TIMEOUT` says otherwise.
    """

    def workspace(
        self,
        name: str,
        *,
        actor: str,
        tenant: str = "default",
        types: TypesGiven = (),
        upgrades: Mapping[type[Artifact], Upgrade] | None = None,
    ) -> Workspace:
        """A handle on a workspace, which exists from its first write.

        `types` lists the document types, or maps path patterns to them. `upgrades` gives a type a
        function that turns stored JSON which no longer validates into JSON that does.
        """
        return Workspace(Scope(self, tenant, name, Types(types, upgrades or {}), actor))

    async def workspaces(self, *, tenant: str = "default") -> list[str]:
        return await self.read(workspaces.names, check_name(tenant, "tenant"))

    async def run(self, run_id: str) -> RunInfo:
        """A run's status, cost and result. Raises `UnknownRun` if there is none."""
        return await self.read(run_info.get, run_id)

    async def runs(
        self,
        *,
        status: Status | None = None,
        agent: str | None = None,
        tenant: str | None = None,
        before: str | None = None,
        limit: int = 100,
    ) -> list[RunInfo]:
        """Top-level runs, newest first. For the next page, give the last one's id as `before`."""
        return await self.read(
            run_info.search, status=status, agent=agent, tenant=tenant, before=before, limit=limit
        )

    async def pending(self, run_id: str | None = None) -> list[Request]:
        """What waits for a person, oldest first: in one run and its sub-agents, or in all."""
        return await self.read(requests.pending, run_id)

    async def requests(self, run_id: str) -> list[Request]:
        """All that a run and its sub-agents have asked, each with its decision if it has one."""
        return await self.read(requests.of_run, run_id)

    async def approve(
        self, request_id: str, *, by: str, args: dict[str, Any] | None = None
    ) -> Request:
        """Let the call run, with `args` in place of the model's if they are given."""
        return await self.write(requests.decide, request_id, Decision("approved", by, args=args))

    async def deny(self, request_id: str, reason: str = "", *, by: str) -> Request:
        """Refuse a call, or decline to answer a question. The model gets the reason."""
        return await self.write(requests.decide, request_id, Decision("denied", by, reason))

    async def answer(self, request_id: str, text: str, *, by: str) -> Request:
        return await self.write(requests.decide, request_id, Decision("answered", by, text))

    async def say(self, run_id: str, text: str, *, by: str) -> None:
        """Give the run's model a message, with its next request."""
        await self.write(runs.send, run_id, text, by=by)

    async def stop(self, run_id: str, *, by: str) -> bool:
        """Stop a run, wherever it is. False if it is not running, and would not go on by itself."""
        return await self.write(schedule.stop, run_id, by=by)

    async def resume(self, run_id: str) -> None:
        """Ask a worker to go on with a run, however it has ended."""
        await self.write(schedule.resume, run_id)

    async def signal(
        self,
        key: str,
        payload: object = None,
        *,
        id: str | None = None,
        by: str = "signal",
        tenant: str = "default",
    ) -> list[str]:
        """Wake the runs that wait for `key`, and return their ids. With none, the next one gets it.

        `payload` is JSON data. A signal with an `id` that was sent before is ignored.
        """
        return await self.write(signals.send, key, payload, by=by, tenant=tenant, signal_id=id)

    async def fork(
        self,
        run_id: str,
        *,
        at: int,
        id: str | None = None,
        hint: str | None = None,
        by: str = "fork",
        folder: str | os.PathLike[str] | None = None,
    ) -> "Fork":
        """Make a new run that shares steps 1 to `at`, with the files as they were then.

        To drive it, make the original call again under its id, or `resume` it for a worker.

        Args:
            id: The new run's. By default, a random one.
            hint: A message from `by`, which the model gets with its next request.
            folder: For a run in a folder, a new one for its fork. By default, one beside it.
        """
        from backstay.workspace.forking import fork

        options: dict[str, Any] = {"id": id, "hint": hint, "by": by, "folder": folder}
        return await asyncio.to_thread(fork, self, run_id, at=at, **options)

    async def release(self, run_id: str | None = None) -> Decimal:
        """Count unconfirmed spend as not spent: one run's, or all. Returns the USD freed."""
        return await self.write(ledger.release, run_id)
