"""Clashes, as a person is asked to settle them."""

import json
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backstay.core.clashes import in_document, in_text

BASE = "Title: Launch\nShip on Friday\nOwner: nobody\nBudget: none\n"
texts = st.lists(st.sampled_from(["a", "b", "é", "\n", "\n"])).map("".join)
leaves = st.sampled_from([1, 2, None, "a\nb\n", "a\nc\n", "\u2028"])
items = st.lists(
    st.fixed_dictionaries({"id": st.integers(0, 2), "v": leaves}), unique_by=lambda it: it["id"]
)
documents = st.dictionaries(st.sampled_from("ab"), leaves | items | st.lists(leaves, max_size=3))


def asked(passages):
    return [(each.yours, each.theirs) for each in passages if each.yours != each.theirs]


def joined(passages, side):
    return "".join(getattr(each, side) for each in passages)


@pytest.mark.parametrize(
    "mine",
    [
        lambda text: text.replace("Launch", "Lift-off"),
        lambda text: text.replace("Launch", "Launch 2").replace("Ship", "A new line\nShip"),
        lambda text: text.replace("Title: Launch\n", ""),
    ],
)
@pytest.mark.parametrize(
    "other",
    [
        lambda text: text.replace("nobody", "Bob"),
        lambda text: text.replace("Owner: nobody", "Owner: nobody yet\nRisk: low"),
    ],
)
def test_a_clash_leaves_out_the_changes_beside_it(mine, other):
    yours, theirs = BASE.replace("Friday", "Monday"), BASE.replace("Friday", "Sunday")
    passages = in_text(BASE, mine(yours), other(theirs))
    assert asked(passages) == [("Ship on Monday\n", "Ship on Sunday\n")]
    assert joined(passages, "theirs") == mine(other(theirs))


def test_a_line_is_not_joined_to_one_that_lost_its_ending():
    assert joined(in_text("a\nb\n", "a\nb", "a\nb\nc\n"), "yours") == "a\nb\nc"


@given(texts, texts, texts)
def test_each_side_keeps_its_own_lines(base, yours, theirs):
    assert joined(in_text(base, yours, base), "theirs") == yours
    for side, text in (("yours", yours), ("theirs", theirs)):
        kept = joined(in_text(base, yours, theirs), side).split("\n")
        assert set(text.split()) - set(base.split()) <= set(kept)


def test_a_document_clashes_by_field():
    def plan(name, day, owner, *states):
        tasks = [{"id": id, "state": state} for id, state in enumerate(states)]
        return {"name": name, "day": day, "owner": owner, "tasks": tasks}

    passages = in_document(
        plan("a", "Fri", None, "open", "open"),
        plan("b", "Mon", None, "done", "late", "new"),
        plan("a", "Sun", "Bob", "open", "done"),
    )
    assert [each.field for each in passages if each.field] == ["day", "tasks.1.state"]
    assert json.loads(joined(passages, "theirs")) == plan("b", "Sun", "Bob", "done", "done", "new")


@given(documents, documents, documents)
def test_any_choice_of_sides_is_a_document(base, yours, theirs):
    choices = [{each.yours, each.theirs} for each in in_document(base, yours, theirs)]
    assert all(isinstance(json.loads("".join(each)), dict) for each in product(*choices))
