"""Limits are stated once, documented as they are, and kept to the last unit."""

import re
from decimal import Decimal

import pytest

from backstay import CostTracking, Durable, Store, create_deep_agent
from backstay.core import limits
from backstay.testing import ScriptedModel
from tests.support.helpers import ROOT

VALUES = {name: Decimal(str(value)) for name, value in vars(limits).items() if name.isupper()}


def documented():
    """The figures and the names in each row of the tables."""
    for line in (ROOT / "docs" / "limits.md").read_text().splitlines():
        if line.startswith("| ") and (names := re.findall(r"`(\w+)`", line.split("|")[-2])):
            found = re.findall(r"\b(\d[\d,]*(?:\.\d+)?)( MB| GB)?", line.split("|")[2])
            units = {"": 1, " MB": 10**6, " GB": 10**9}
            yield {Decimal(n.replace(",", "")) * units[unit] for n, unit in found}, names


def test_the_docs_give_each_limit_with_its_value():
    rows = list(documented())
    assert {name for _, names in rows for name in names} == VALUES.keys()
    for figures, names in rows:
        assert figures == {VALUES[name] for name in names}, names


def test_each_limit_is_used():
    files = [file for kind in ("py", "html") for file in (ROOT / "src").rglob(f"*.{kind}")]
    used = {name for file in files for name in re.findall(r"limits\.(\w+)", file.read_text())}
    assert VALUES.keys() - used == set()


async def converse(ws, size):
    agent = create_deep_agent(ScriptedModel(["done"]), durable=Durable(ws.store))
    await agent.run("go", conversation_id="c" * size)


async def budget(ws, usd):
    CostTracking(budget_usd=usd)


EDGES = {
    "ID_CHARS": converse,
    "AMOUNT_USD": budget,
    "MESSAGE_CHARS": lambda ws, size: ws.post("t1", "é" * size),
    "EVENT_BYTES": lambda ws, size: ws.log("mine", {"a": "x" * (size - len('{"a": ""}'))}),
    "PATH_BYTES": lambda ws, size: ws.write("a/" * 400 + "b" * (size - 800), ""),
    "PATH_PART_BYTES": lambda ws, size: ws.write("é" + "a" * (size - 2), ""),
    "FOCUS_PATHS": lambda ws, size: ws.focus("t1", map(str, range(size))),
}


@pytest.mark.parametrize("name", EDGES)
async def test_the_edge_is_taken_and_one_more_is_refused_with_the_figure(tmp_path, name):
    ws, most = Store(tmp_path / "runs.db").workspace("w", actor="alice"), getattr(limits, name)
    await EDGES[name](ws, most)
    with pytest.raises(ValueError, match=f"{most:,}"):
        await EDGES[name](ws, most + 1)
