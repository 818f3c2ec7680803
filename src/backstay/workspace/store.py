"""The store as applications see it: with workspaces."""

from collections.abc import Mapping

from backstay import store
from backstay.core.names import check_name
from backstay.store import workspaces
from backstay.workspace.handle import Workspace
from backstay.workspace.scope import Scope
from backstay.workspace.typed import Artifact, Types, TypesGiven, Upgrade


class Store(store.Store):
    """Where runs and workspaces are kept: a SQLite file, or a `postgresql://` URL.

    With no location it uses `BACKSTAY_STORE`, or else a file in the user's data folder.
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
