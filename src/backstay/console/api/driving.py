"""The API for setting runs going: resuming one, and giving an agent a new task."""

from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, cast

from pydantic import BaseModel, Field

from backstay.console import advice
from backstay.console.access import Access, CallerAccess
from backstay.console.advice import WayOn
from backstay.console.api.common import Body, Key, OrBlank, Saying, api_router, new_run_id
from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.errors import RunBusy
from backstay.core.money import format_usd
from backstay.core.names import check_message
from backstay.core.rejections import InvalidInput, NotAllowed, NotFound
from backstay.store import runs, schedule
from backstay.store.database import Transaction
from backstay.store.schedule import AGENT

if TYPE_CHECKING:
    from backstay.runner.worker import AgentDriver

routes = api_router("runs")

Usd = Annotated[
    Annotated[Decimal, Field(ge=0, le=limits.AMOUNT_USD, decimal_places=10)] | None, OrBlank
]


class Resuming(Body):
    """`budget_usd` caps the whole run. The prices are its model's, in USD per million tokens."""

    hint: Annotated[str | None, OrBlank] = None
    budget_usd: Usd = None
    input_price: Usd = None
    output_price: Usd = None


class Task(Saying):
    """`agent` may be left out if there is only one."""

    agent: str | None = None


class Started(BaseModel):
    id: str


@routes.post("/runs/{id:path}/resume")
async def resume_run(
    access: CallerAccess, id: str, key: Key, body: Resuming | None = None
) -> WayOn:
    """Leave a run for its worker to go on with, however it has ended."""
    await access.run(id)
    asked, by, key = body or Resuming(), access.caller.actor, key and digest(key)

    def resume(tx: Transaction) -> WayOn:
        run = runs.lock(tx, id)
        if not runs.logged(tx, id, "resume_asked", key):
            way = advice.way_on(tx, access, run.root)
            if run.status == "running":
                raise RunBusy(f"Run {id!r} is running already.")
            if way.driver is None and run.status != "done":
                raise InvalidInput(" ".join(filter(None, [way.advice, way.command])))
            schedule.resume(tx, id)
            _set_limits(tx, access, run, way, asked)
            if asked.hint:
                runs.send(tx, id, asked.hint, by=by)
            runs.log(tx, id, "resume_asked", {"step": run.steps, "by": by, "key": key})
        return advice.way_on(tx, access, id)

    return await access.store.write(resume)


def _set_limits(
    tx: Transaction, access: Access, run: runs.RunRow, way: WayOn, asked: Resuming
) -> None:
    options: dict[str, object] = {}
    if (prices := [asked.input_price, asked.output_price]) != [None, None]:
        if not way.takes_price:
            raise NotAllowed(f"The price for run {run.id!r} cannot be set from here.")
        if None in prices:
            raise InvalidInput("Give the prices of both input and output.")
        options["price"] = [f"{price:f}" for price in prices]
    if asked.budget_usd is not None:
        if not way.takes_budget:
            raise NotAllowed(f"The budget of run {run.id!r} cannot be set from here. {way.advice}")
        cap = Decimal(runs.detail(tx, run.id, "outcome")["budget_usd"] if way.suggested_usd else 0)
        if asked.budget_usd <= cap:
            raise InvalidInput(
                f"The budget is for the whole run. Give more than {format_usd(cap)}."
            )
        options["budget"] = usd = f"{asked.budget_usd:f}"
        raised = {"step": run.steps, "by": access.caller.actor, "usd": usd}
        runs.log(tx, run.id, "budget_raised", raised)  # where an agent's worker finds it
    if options and way.driver == "command":
        access.drivers[str(schedule.driver_of(tx, run.id))].amend(tx, run.id, **options)


@routes.get("/agents")
async def list_agents(access: CallerAccess) -> list[str]:
    """The agents that take new tasks here: those of this server's worker, or else the chat's."""
    named = [name.removeprefix(AGENT) for name in access.drivers if name.startswith(AGENT)]
    return named or ([access.turns.agent_name] if access.turns else [])


@routes.post("/tasks", status_code=201)
async def give_task(access: CallerAccess, body: Task, key: Key) -> Started:
    """Start a run of a served agent, in the caller's tenant."""
    text, names = check_message(body.text, "task"), await list_agents(access)
    if not names:
        raise NotFound("This server has no agent. Give it one with `backstay serve --agent`.")
    name = names[0] if body.agent is None and len(names) == 1 else body.agent
    if name not in names:
        raise InvalidInput(f"Name one of this server's agents: {', '.join(names)}.")
    run_id, caller = new_run_id(access, key), access.caller
    if (driver := access.drivers.get(f"{AGENT}{name}")) is None:
        assert access.turns is not None
        return Started(id=await access.turns.start(access.workspace("tasks"), run_id, text))

    from backstay.capabilities.durable.starts import Start  # only agents need pydantic-ai

    def submit(tx: Transaction) -> None:
        cast("AgentDriver", driver).submit(tx, run_id, Start(text), caller.tenant)
        if not runs.logged(tx, run_id, "submitted", run_id):
            runs.log(tx, run_id, "submitted", {"step": 0, "by": caller.actor, "key": run_id})

    await access.store.write(submit)
    return Started(id=run_id)
