"""The API for batches."""

from typing import Annotated

from fastapi import Query
from pydantic import BaseModel

from backstay.console.access import Access, CallerAccess
from backstay.console.api.common import Limit, Skip, api_router, json_safe
from backstay.core.errors import UnknownRun
from backstay.core.names import check_name
from backstay.store import batches, overview, workers
from backstay.store.batches import BatchInfo
from backstay.store.database import Transaction

routes = api_router("batches")


class BatchReport(BaseModel):
    """`usd` leaves out what is unconfirmed. `has_worker` says that its process is alive."""

    id: str
    prompt: str
    status: str
    rows: int
    ended: int
    failed: int
    counts: dict[batches.Status, int]
    usd: float | None
    unconfirmed_usd: float
    budget_usd: float | None
    has_worker: bool
    created_at: float
    updated_at: float

    @classmethod
    def of(cls, tx: Transaction, batch: BatchInfo) -> "BatchReport":
        has_worker = workers.is_alive(tx, batches.driver(batch.id))
        is_open = batch.counts["pending"] or batch.counts["parked"]
        # A live batch may be between two rows, and a dead one may have left rows parked.
        status = "running" if has_worker and is_open else batch.status
        derived = {
            "status": "stopped" if status == "running" and not has_worker else status,
            "ended": batch.ended,
            "failed": sum(batch.counts[status] for status in batches.FAILED),
            "usd": None if batch.usd is None else batch.usd - batch.unconfirmed_usd,
            "has_worker": has_worker,
        }
        return cls.model_validate(vars(batch) | derived)


class Row(BaseModel):
    """The first row has the `number` 1. Its `run` has the rest."""

    number: int
    status: batches.Status
    run: str
    result: object
    error: str | None


@routes.get("/batches")
async def list_batches(access: CallerAccess, limit: Limit = 20) -> list[BatchReport]:
    """The newest batches."""
    return await access.store.read(
        lambda tx: [
            BatchReport.of(tx, it) for it in batches.search(tx, access.caller.tenant, limit)
        ]
    )


@routes.get("/batches/{id:path}")
async def get_batch(access: CallerAccess, id: str) -> BatchReport:
    """A batch's progress and cost."""
    return await access.store.read(lambda tx: BatchReport.of(tx, _own(tx, access, id)))


@routes.get("/rows/{id:path}")
async def list_rows(
    access: CallerAccess,
    id: str,
    status: Annotated[tuple[batches.Status, ...], Query()] = (),
    after: Annotated[Skip, Query(description="The last number of the previous page.")] = 0,
    limit: Limit = 50,
) -> list[Row]:
    """The rows of a batch that have begun, in order: all, or those of each given `status`."""

    def gather(tx: Transaction) -> list[Row]:
        found = batches.rows(tx, _own(tx, access, id).id, after=after, limit=limit, only=status)
        return [Row.model_validate(json_safe(vars(row))) for row in found]

    return await access.store.read(gather)


@routes.post("/batches/{id:path}/dismiss", status_code=204)
async def dismiss_batch(access: CallerAccess, id: str) -> None:
    """Take a batch's rows that ended early out of the inbox."""
    await access.store.write(lambda tx: overview.dismiss_rows(tx, _own(tx, access, id).id))


def _own(tx: Transaction, access: Access, id: str) -> BatchInfo:
    try:
        return batches.get(tx, check_name(id, "batch id"), access.caller.tenant)
    except UnknownRun:  # its message names the store
        raise UnknownRun(f"There is no batch {id!r}.") from None
