"""Typed documents, policies and proposals."""

import json

import pytest
from pydantic import SecretStr, model_validator

from backstay import Artifact, VersionConflict
from backstay.core.rejections import (
    InvalidDocument,
    InvalidInput,
    NotAllowed,
    ProposalClosed,
    ProposeOnly,
    UnknownType,
)
from backstay.workspace import Archive, Edit, Write

pytestmark = pytest.mark.slow  # nothing here uses pydantic-ai


class Task(Artifact):
    name: str
    done: bool = False


class Plan(Artifact):
    title: str = ""
    low: int = 0
    high: int = 10
    tags: set[str] = set()  # noqa: RUF012
    tasks: list[Task] = []  # noqa: RUF012

    @model_validator(mode="after")
    def _ordered(self):
        assert self.low <= self.high, "low is above high"
        return self


@pytest.fixture
def ws(store):
    return store.workspace("w", actor="alice", types={"plans/*": Plan})


@pytest.fixture
def agent(ws):
    return ws.as_actor("bot", agent=True, thread="t")


async def test_documents_merge_by_field_and_are_validated_again(ws):
    await ws.write("p", Plan())
    await ws.write("p", Plan(low=8), base=1)
    await ws.write("p", '{"title": "é", "tags": ["c", "a", "b"]}', base=1)
    found = await ws.read("p")
    assert found.document == Plan(title="é", low=8, tags={"a", "b", "c"})
    assert found.text.startswith('{\n  "title": "é",\n')
    assert json.loads(found.text)["tags"] == ["a", "b", "c"]
    with pytest.raises(VersionConflict, match="low is above high"):
        await ws.write("p", Plan(high=5), base=1)
    with pytest.raises(VersionConflict, match="the field low"):
        await ws.write("p", Plan(low=1), base=1)


async def test_nothing_invalid_gets_in(ws, store):
    class Login(Artifact):
        password: SecretStr

    await ws.write("p", Plan())
    mutated = Plan()
    mutated.low = "many"
    for content in ["{", b"\xff", '{"low": 99}', '{"titel": "x"}', mutated, Task(name="x")]:
        for change in (Write("p", content, base=1), Write("plans/new", content)):
            with pytest.raises(InvalidDocument):
                await ws.commit([change])
    with pytest.raises(InvalidDocument, match="low"):
        await ws.edit("p", '"low": 0', '"low": "x"')
    with pytest.raises(InvalidDocument, match="secret"):
        await ws.write("login", Login(password="x"))
    unaware = store.workspace("w", actor="bob")
    with pytest.raises(UnknownType):
        await unaware.write("p", "{}", base=1)
    await unaware.archive("p")
    with pytest.raises(UnknownType):
        await unaware.write("p", "anything")


async def test_a_changed_schema(store):
    class Renamed(Artifact):
        artifact_type = "Task"
        label: str
        done: bool = False

    def upgrade(old):
        return {"label": old.pop("name"), **old}

    old = store.workspace("w", actor="alice")
    await old.commit([Write("a", Task(name="x")), Write("b", Task(name="y"))])
    await old.write("a", Task(name="x", done=True), base=1)
    plain = store.workspace("w", actor="bob", types=[Renamed])
    assert [found.type for found in await plain.list()] == ["Task", "Task"]
    assert '"name": "y"' in (await plain.read("b")).text
    with pytest.raises(InvalidDocument, match="label"):
        _ = (await plain.read("b")).document
    await plain.edit("b", '"name"', '"label"')
    assert (await plain.read("b")).document == Renamed(label="y")
    hooked = store.workspace("w", actor="bob", upgrades={Renamed: upgrade})
    assert (await hooked.read("a")).document == Renamed(label="x", done=True)
    await hooked.write("a", Renamed(label="z"), base=1)
    assert (await plain.read("a")).document == Renamed(label="z", done=True)


@pytest.mark.parametrize("policy", [{"path": "plans/**"}, {"type": Plan}, {"in_thread": "t"}])
async def test_a_policy_binds_agents_only(ws, agent, store, policy):
    await store.workspace("w", actor="admin").propose_only(**policy)
    await ws.write("plans/a", Plan())
    for change in (Write("plans/b", "{}"), Edit("plans/a", "10", "9"), Archive("plans/a")):
        with pytest.raises(ProposeOnly, match="Propose the change"):
            await agent.as_actor("helper").commit([change])
    await agent.write("notes", "free", thread="other")
    with pytest.raises(NotAllowed):
        await agent.propose_only(**policy, on=False)
    await ws.propose_only(**policy, on=False)
    await agent.write("plans/b", "{}")


async def test_a_stale_proposal_marks_the_right_item_and_erases_nothing(ws, agent):
    a, b, done = Task(name="a"), Task(name="b"), Task(name="b", done=True)
    await ws.write("p", Plan(tasks=[a, b]))
    made = await agent.propose(Write("p", Plan(tasks=[a, done]), base=1), rationale="b is done")
    assert '+      "done": true' in made.diff
    assert await ws.proposals() == [made]
    await ws.write("p", Plan(title="later", tasks=[Task(name="new"), a, b]), base=1)
    accepted = await ws.accept(made.id, key="k")
    assert (await ws.read("p")).document == Plan(title="later", tasks=[Task(name="new"), a, done])
    assert await ws.accept(made.id, key="k") == accepted == await ws.proposal(made.id)
    event = (await ws.events())[-1]
    assert event.kind == "proposal.accepted"
    expected = {"actor": "alice", "author": "bot", "thread": "t", "path": "p", "version": 3}
    assert event.data.items() >= expected.items()


async def test_a_clashing_proposal_stays_open_until_it_is_mended(ws, agent):
    await ws.write("f", "a\nb\n")
    made = await agent.propose(Edit("f", "a", "bot's"), rationale="why")
    await ws.edit("f", "a", "alice's")
    with pytest.raises(VersionConflict):
        await ws.accept(made.id)
    with pytest.raises(VersionConflict):
        await agent.propose(Edit("f", "a", "again", base=1), rationale="why")
    assert (await ws.accept(made.id, "both\nb\n", base=2)).amended
    assert (await ws.read("f")).text == "both\nb\n"


async def test_who_may_decide(ws, agent):
    await ws.write("f", "a")
    first, second, third = [await agent.propose(Archive("f"), rationale="stale") for _ in "123"]
    own = await ws.propose(Write("g", ""), rationale="new")
    for call in (ws.accept(own.id), agent.accept(own.id), ws.withdraw(first.id)):
        with pytest.raises(NotAllowed):
            await call
    with pytest.raises(InvalidInput, match="would not change"):
        await agent.propose(Write("f", "a", base=1), rationale="none")
    await agent.withdraw(first.id)
    assert (await ws.reject(second.id, reason="no")).reason == "no"
    with pytest.raises(ProposalClosed, match="rejected by alice"):
        await ws.accept(second.id)
    await ws.accept(third.id)
    assert (await ws.list(), await ws.proposals()) == ([], [own])
    statuses = [made.status for made in await ws.proposals(None)]
    assert statuses == ["withdrawn", "rejected", "accepted", "open"]


async def test_a_document_does_not_replace_text_that_its_writer_has_not_seen(ws):
    await ws.write("f", "a draft")
    await ws.write("f", "a better draft", base=1)
    with pytest.raises(VersionConflict):
        await ws.write("f", Plan(), base=1)
