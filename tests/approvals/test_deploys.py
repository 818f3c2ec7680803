"""A tool changes between the request and the call. What runs is what was approved."""

from datetime import date, timedelta
from itertools import count
from typing import Annotated
from uuid import uuid4

import pytest
from pydantic import BaseModel, Field, create_model
from pydantic_ai import Tool

from backstay import Approvals
from backstay.guards import Redact
from backstay.testing import Call
from tests.approvals.support import build, paused
from tests.support.helpers import Crash
from tests.support.leaks import SECRET, holds, raw

REFUND = Call("refund", order=7)


@pytest.fixture
def made():
    return []


@pytest.fixture
def deploy(local, made):
    """An agent whose `refund` takes an order and these fields."""

    def deploy(call=REFUND, *, fails=False, approvals=None, also=(), about="Refund.", **fields):
        model = create_model("Refund", __doc__=about, order=int, **fields)

        def refund(details):
            if fails:
                raise Crash
            made.append(details.model_dump(mode="json"))
            return "Refunded."

        refund.__annotations__["details"] = model
        approvals = approvals or Approvals(["refund"])
        return build(local, [call], refund, approvals=approvals, also=also)

    return deploy


async def approve(store, agent, **options):
    [request] = await paused(agent)
    await store.approve(request.id, by="alice", **options)
    return request


async def finish(agent):
    for _ in range(2):
        result = await agent.run("go", run_id="r")
    return result.all_messages_json().decode()


@pytest.mark.parametrize(
    ("before", "after", "runs"),
    [
        ({}, {"to": (str, "cash")}, {"to": "cash"}),
        ({"to": (str, "card")}, {"to": (str, "cash")}, {"to": "cash"}),
        ({"dry_run": (bool, True)}, {}, {}),
        ({}, {"copies": (list[str], Field(default_factory=lambda: ["all"]))}, {"copies": ["all"]}),
        ({}, {"limit": (int, None)}, {"limit": None}),
    ],
    ids=["new", "changed", "removed", "from a factory", "not valid as an argument"],
)
@pytest.mark.filterwarnings("ignore:Pydantic serializer")
async def test_other_defaults_are_asked_about_again(local, deploy, made, before, after, runs):
    first = await approve(local, deploy(**before))
    [second] = await paused(deploy(**after))
    assert (second.args, made) == ({"order": 7, **runs}, [])
    assert await paused(deploy(**after)) == await local.pending() == [second] != [first]
    await local.approve(second.id, by="bob")
    assert "changed the arguments" not in await finish(deploy(**after))
    assert made == [second.args]


async def test_the_second_request_can_be_denied(local, deploy, made):
    await approve(local, deploy())
    [second] = await paused(deploy(to=(str, "cash")))
    await local.deny(second.id, by="bob")
    assert "Denied by bob" in await finish(deploy())
    assert made == []


async def test_a_plain_function_a_nested_model_and_a_schema(local, made):
    def agent(cents):
        class Line(BaseModel):
            item: str
            fee: int = cents

        def plain(order: int, fee: int = cents):
            made.append(fee)

        def nested(order: int, lines: list[Line]):
            made.append(lines[0].fee)

        schema = {"type": "object", "properties": {"order": {}, "fee": {"default": cents}}}
        remote = Tool.from_schema(lambda order, fee=cents: made.append(fee), "remote", "", schema)
        calls = [Call("plain", order=7), Call("nested", order=7, lines=[{"item": "a"}])]
        turn = [*calls, Call("remote", order=7)]
        return build(local, [turn], plain, nested, remote, approvals=Approvals("*"))

    for request in await paused(agent(0)):
        await local.approve(request.id, by="alice")
    again = await paused(agent(5))
    assert [request.args for request in again] == [
        {"order": 7, "fee": 5},
        {"order": 7, "lines": [{"item": "a", "fee": 5}]},
        {"order": 7, "fee": 5},
    ]
    for request in again:
        await local.approve(request.id, by="alice")
    await finish(agent(9))
    assert made == [5, 5, 5]


async def test_a_change_that_leaves_the_call_as_it_was_asks_nobody(local, deploy, made):
    call = Call("refund", order=7, to="card")
    await approve(local, deploy(call, to=(str, "a"), fee=(int, 1)))
    await finish(deploy(call, to=(str, "b"), fee=(Annotated[int, Field(ge=0)], 1), about="Pay."))
    assert made == [{"order": 7, "to": "card", "fee": 1}]


async def test_defaults_from_the_clock_or_chance_keep_their_first_value(local, deploy, made):
    today = date(2030, 1, 1)
    fields = {
        "key": (str, Field(default_factory=lambda: uuid4().hex)),
        "day": (date, Field(default_factory=lambda: today)),
    }
    request = await approve(local, deploy(**fields))
    assert (await local.requests("r"))[0].defaults == request.defaults
    today += timedelta(days=1)
    await finish(deploy(**fields))
    assert made == [{"order": 7, "key": request.defaults["key"], "day": "2030-01-01"}]


async def test_a_default_that_differs_in_each_process_is_asked_about_once(local, deploy, made):
    starts = count()
    await approve(local, deploy(at=(int, next(starts))))
    second = await approve(local, deploy(at=(int, next(starts))))
    for _ in range(2):
        await finish(deploy(at=(int, next(starts))))
    assert made == [second.args] == [{"order": 7, "at": 1}]


async def test_an_edit_is_carried_into_the_next_request(local, deploy, made):
    await approve(local, deploy(), args={"order": 8})
    await approve(local, deploy(to=(str, "cash")))
    third = await approve(local, deploy(to=(str, "cash"), fee=(int, 1)))
    told = await finish(deploy(to=(str, "cash"), fee=(int, 1)))
    assert made == [third.args] == [{"order": 8, "to": "cash", "fee": 1}]
    assert told.count("alice changed the arguments") == 1


async def test_a_call_that_failed_is_asked_about_again_after_the_fix(local, deploy, made):
    await approve(local, deploy())
    with pytest.raises(Crash):
        await deploy(fails=True).run("go", run_id="r")
    second = await approve(local, deploy(to=(str, "cash")))
    await finish(deploy(to=(str, "cash")))
    await finish(deploy(to=(str, "card"), fee=(int, 1)))
    assert made == [second.args]


async def test_a_handler_is_asked_again_too(local, deploy, made):
    await approve(local, deploy())
    asked = []
    approvals = Approvals(["refund"], handler=lambda request: not asked.append(request.args))
    await finish(deploy(to=(str, "cash"), approvals=approvals))
    assert made == asked == [{"order": 7, "to": "cash"}]


async def test_a_secret_default_is_neither_stored_nor_lost(local, deploy, made):
    await approve(local, deploy(also=[Redact([SECRET])]))
    after = {"also": [Redact([SECRET])], "key": (str, Field(default_factory=lambda: SECRET))}
    await approve(local, deploy(**after))
    await finish(deploy(**after))
    assert made == [{"order": 7, "key": SECRET}]
    assert not holds(raw(local))
