"""A support service. An agent handles each ticket, and a person approves each refund.

    STAFF_PASSWORD=... NOTIFY_URL=https://example.com/hook uvicorn service:app

The console, where people decide, is at /agents.
"""

import os
from dataclasses import dataclass
from secrets import compare_digest
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import HTTPBasic, HTTPBasicCredentials
from pydantic import BaseModel
from pydantic_ai import RunContext

from backstay import (
    Approvals,
    CostTracking,
    Store,
    UnknownRun,
    Worker,
    create_deep_agent,
    idempotency_key,
)
from backstay.console import Caller, router
from backstay.guards import Redact

PASSWORD = os.environ["STAFF_PASSWORD"]


@dataclass
class Customer:
    id: int | None = None  # a task that is started in the console has none


class Ticket(BaseModel):
    customer: int
    text: str


def refund(ctx: RunContext[Customer], order: int, usd: float) -> str:
    """Pay a customer back for an order."""
    # Call your payment provider here. The key is the same on every attempt at this call.
    print(f"refund {idempotency_key(ctx)}: ${usd} for order {order} of customer {ctx.deps.id}")
    return "Refunded."


def staff(given: Annotated[HTTPBasicCredentials, Depends(HTTPBasic())]) -> Caller:
    """Who is calling. Put your own sign-in here: with one password, names are taken on trust."""
    if not (PASSWORD and compare_digest(given.password.encode(), PASSWORD.encode())):
        raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})
    return Caller(given.username)


agent = create_deep_agent(
    "anthropic:claude-sonnet-5-6",
    name="support",
    instructions="Settle the customer's ticket, and answer with a reply to them.",
    tools=[refund],
    deps_type=Customer,
    capabilities=[Approvals(ask=["refund"]), Redact()],
    cost_tracking=CostTracking(budget_usd=1),
    files=False,
    planning=False,
    subagents=False,
)
store = Store()  # $BACKSTAY_STORE, which for several machines is a PostgreSQL URL
worker = Worker(
    store,
    agents=[agent],
    deps=lambda run: Customer(run.context.get("customer")),
    notify=[os.environ["NOTIFY_URL"]],
    console_url=os.environ.get("SERVICE_URL", "http://127.0.0.1:8000") + "/agents",
)

app = FastAPI(dependencies=[Depends(staff)])
app.include_router(router(store, auth=staff, worker=worker), prefix="/agents")  # runs the worker


@app.put("/tickets/{number}", status_code=202)
async def open_ticket(number: int, ticket: Ticket) -> None:
    """Sending a ticket twice starts one run."""
    context = {"customer": ticket.customer}
    await worker.submit(agent, ticket.text, run_id=f"ticket-{number}", context=context)


@app.get("/tickets/{number}")
async def read_ticket(number: int) -> dict[str, object]:
    try:
        run = await store.run(f"ticket-{number}")
    except UnknownRun:
        raise HTTPException(404) from None
    return {"status": run.status, "reply": run.output, "waits": [wait.id for wait in run.waits]}
