"""Writing a file so that `backstay undo` can take it back."""

from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.workspaces import LocalWorkspaceBackend, WorkspaceError

from backstay.capabilities.backends.local import LocalBackend, expecting
from backstay.capabilities.files.paths import Place, backend_of
from backstay.runtime.run import Run
from backstay.store.database import Transaction
from backstay.workspace import disk, folders
from backstay.workspace.slow_work import SlowWork


async def replace_file(ctx: RunContext[Any], place: Place, old: bytes | None, new: bytes) -> None:
    run = Run.of(ctx)
    on_disk = isinstance(backend_of(ctx.workspace), LocalBackend | LocalWorkspaceBackend)
    if not run.is_durable or not on_disk or old == new:
        return await _write(ctx, place, old, new)
    journal = run.stored_journal
    file, mask = (place.root, place.path), place.masker.mask

    async def record(content: bytes | None) -> None:
        def save(tx: Transaction) -> None:
            folders.record(tx, journal.root_id, "written", file, old, content, mask, slow)

        slow = SlowWork()
        await slow.write(journal.store, lambda: journal.write(save))

    await record(new)  # first, so that no kill can lose what the file held
    try:
        if old != (await place.read() if await ctx.workspace.exists(place.path) else None):
            raise disk.ChangedMeanwhile  # not every backend heeds `expecting`
        await _write(ctx, place, old, new)
    except (OSError, WorkspaceError):
        await record(old)
        raise


async def _write(ctx: RunContext[Any], place: Place, old: bytes | None, new: bytes) -> None:
    with expecting(place.path, old):
        await ctx.workspace.write_bytes(place.path, new)
