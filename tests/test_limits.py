"""Limits are stated once, documented as they are, and kept to the last unit."""

import inspect
import re
from decimal import Decimal

import pytest

from backstay import CostTracking, Durable, LocalBackend, Store, create_deep_agent
from backstay.core import limits
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import ROOT, command, play

FILE_LIMIT = "100,000,000 bytes"
VALUES = {name: Decimal(str(value)) for name, value in vars(limits).items() if name.isupper()}


def documented():
    """The figures and the names in each row of the tables."""
    for line in (ROOT / "docs" / "limits.md").read_text().splitlines():
        if line.startswith("| ") and (names := re.findall(r"`(\w+)`", line.split("|")[-2])):
            found = re.findall(r"\b(\d[\d,]*(?:\.\d+)?)( MB| GB)?", line.split("|")[2])
            units = {"": 1, " MB": 10**6, " GB": 10**9}
            yield {Decimal(n.replace(",", "")) * units[unit] for n, unit in found}, names


def test_the_docs_give_limits_with_their_values():
    for figures, names in documented():
        assert figures == {VALUES[name] for name in names}, names


def test_each_limit_is_in_the_docs_or_has_a_comment():
    commented = re.findall(r"^(\w+) = .*#", inspect.getsource(limits), re.MULTILINE)
    assert {name for _, names in documented() for name in names}.union(commented) == VALUES.keys()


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


@pytest.mark.parametrize(
    ("call", "figure"),
    [
        (
            Call("edit", file_path="f", old_string="x", new_string="y" * 10_001, replace_all=True),
            FILE_LIMIT,
        ),
        (Call("read", file_path="large"), FILE_LIMIT),
        (Call("write", file_path="a/" * 1_500 + "b", content=""), "200 parts"),
    ],
)
async def test_the_model_is_told_of_a_limit_and_the_run_goes_on(tmp_path, call, figure):
    (tmp_path / "f").write_text("x" * 10_000)
    with (tmp_path / "large").open("wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    [said] = await play(LocalBackend(tmp_path), call)
    assert figure in said
    assert (tmp_path / "f").read_text() == "x" * 10_000


def test_an_import_is_refused_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "IMPORT_BYTES", 5)
    for name in "ab":
        (tmp_path / name).write_text("abc")
    with pytest.raises(ValueError, match="limit is 5 bytes"):
        command("workspace", "import", "w", str(tmp_path))
    (tmp_path / "b").write_text("ab")
    assert "2 written" in command("workspace", "import", "w", str(tmp_path)).output
