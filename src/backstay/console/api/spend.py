"""The API for spend."""

from datetime import date
from typing import Annotated

from fastapi import Query
from pydantic import BaseModel

from backstay.console.access import CallerAccess
from backstay.console.api.common import api_router
from backstay.core.money import Spend
from backstay.store import ledger
from backstay.store.database import Transaction

routes = api_router("spend")


class Cost(BaseModel):
    """`usd` is null if a model's price was unknown. Input tokens include the cached ones."""

    usd: float | None
    priced_usd: float
    spent_usd: float
    unconfirmed_usd: float
    requests: int
    unpriced_requests: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int

    @classmethod
    def of(cls, spend: Spend) -> "Cost":
        return cls.model_validate(spend, from_attributes=True)


class Spending(BaseModel):
    """Days are UTC. What was charged to no account is under the empty name."""

    total: Cost
    by_day: dict[str, Cost]
    by_model: dict[str, Cost]
    by_account: dict[str, Cost]


@routes.get("/spend")
async def get_spend(
    access: CallerAccess, since: Annotated[date | None, Query(description="A UTC day.")] = None
) -> Spending:
    """What was spent, by day, model and account."""

    def gather(tx: Transaction) -> Spending:
        groupings: list[ledger.Grouping] = ["day", "model", "account"]
        tables = {
            f"by_{by}": ledger.totals(tx, by, since=str(since or ""), tenant=access.caller.tenant)
            for by in groupings
        }
        return Spending(
            total=Cost.of(Spend.total(tables["by_day"].values())),
            **{
                by: {name or "": Cost.of(spend) for name, spend in table.items()}
                for by, table in tables.items()
            },
        )

    return await access.store.read(gather)
