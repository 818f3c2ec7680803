"""The API for spend."""

from pydantic import BaseModel

from backstay.console.access import CallerAccess
from backstay.console.api.common import Limit, Since, Until, api_router
from backstay.core.days import Days
from backstay.core.money import Spend
from backstay.store import ledger, overview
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


class RunCost(BaseModel):
    """What a run and its sub-agents spent on these days. `task` is null once it is pruned."""

    id: str
    task: str | None
    cost: Cost


class Spending(BaseModel):
    """Days are UTC. What was charged to no account is under the empty name."""

    total: Cost
    by_day: dict[str, Cost]
    by_model: dict[str, Cost]
    by_account: dict[str, Cost]
    dearest_runs: list[RunCost]


@routes.get("/spend")
async def get_spend(
    access: CallerAccess, since: Since = None, until: Until = None, limit: Limit = 10
) -> Spending:
    """What was spent, by day, model and account, and by the `limit` dearest runs."""
    days, tenant = Days.between(since, until), access.caller.tenant

    def gather(tx: Transaction) -> Spending:
        groupings: list[ledger.Grouping] = ["day", "model", "account"]
        tables = {f"by_{by}": ledger.totals(tx, by, days=days, tenant=tenant) for by in groupings}
        dearest = ledger.totals(tx, "run", days=days, tenant=tenant, limit=limit)
        tasks = {id: run.task for id in dearest if (run := overview.one(tx, tenant, id))}
        return Spending(
            total=Cost.of(Spend.total(tables["by_day"].values())),
            dearest_runs=[
                RunCost(id=id, task=tasks.get(id), cost=Cost.of(spend))
                for id, spend in dearest.items()
            ],
            **{
                by: {name or "": Cost.of(spend) for name, spend in table.items()}
                for by, table in tables.items()
            },
        )

    return await access.store.read(gather)
