"""With `allow_writes`."""

import pytest

from backstay import Durable, Store
from backstay.testing import Call
from backstay.toolsets import SQLToolset
from tests.sql.shop import ALLOWED, ask, rows
from tests.support.helpers import Crash, crash_once
from tests.support.toolsets import answers


async def test_writes(own_shop):
    update, with_cte, returning, checked, *refused = await ask(
        own_shop.url,
        "UPDATE orders SET total = total + 1",
        "WITH one AS (SELECT 1 AS n) DELETE FROM orders WHERE id IN (SELECT n FROM one)",
        "INSERT INTO customers (id, name) VALUES (3, 'c'), (4, 'd'), (5, 'e') RETURNING id",
        Call("check_query", sql="DELETE FROM orders"),
        "INSERT INTO customers VALUES (6, 'f'), (1, 'again')",
        "WITH secrets AS (SELECT 1) DELETE FROM secrets",
        "UPDATE customers SET name = (SELECT word FROM secrets)",
        "DROP TABLE orders",
        "DELETE FROM orders; SELECT 1",
        allow_writes=True,
        allowed_tables=ALLOWED,
        max_rows=1,
    )
    assert (update["rows_affected"], with_cte["rows_affected"]) == (2, 1)
    assert (returning["rows"], checked) == ([[3]], {"valid": True})
    assert all("failed" in answer for answer in refused)
    counts = "SELECT sum(total), (SELECT count(*) FROM customers) FROM orders"
    assert own_shop.direct(counts) == [[21, 5]]
    await ask(own_shop.url, "CREATE TABLE made AS SELECT 1 AS n", allow_writes=True)
    assert own_shop.direct("SELECT n FROM made") == [[1]]


async def test_a_write_is_made_and_counted_in_full_however_few_rows_it_returns(own_shop):
    many = (
        "WITH RECURSIVE n(i) AS (SELECT 3 UNION ALL SELECT i + 1 FROM n WHERE i < 1002) "
        "INSERT INTO customers SELECT i, 'x' FROM n RETURNING id, NULL AS changed, name AS id"
    )
    none = "DELETE FROM customers WHERE id < 0 RETURNING name"
    options = {"allow_writes": True, "allowed_tables": ALLOWED, "max_rows": 2}
    cut, empty = await ask(own_shop.url, many, none, **options)
    assert cut["columns"] == ["id", "changed", "id"]
    assert cut["rows"] == [[3, None, "x"], [4, None, "x"]]
    assert (cut["rows_affected"], cut["truncated"]) == (1000, True)
    assert empty == {"columns": ["name"], "rows": [], "row_count": 0, "rows_affected": 0}
    assert own_shop.direct("SELECT count(*) FROM customers") == [[1002]]

    sql, value = {
        "postgres": ("UPDATE orders SET id = 3 WHERE id = 1 RETURNING interval '1 month'", "1 mon"),
        "sqlite": ("REPLACE INTO customers VALUES (1, 'Eve') RETURNING name", "Eve"),
    }[own_shop.kind]
    assert await rows(own_shop.url, sql, **options) == [[[value]]]


async def test_a_query_that_writes_is_run_to_its_end(pg):
    pg.direct("CREATE SEQUENCE tickets")
    await ask(pg.url, "SELECT nextval('tickets') FROM generate_series(1, 500)", allow_writes=True)
    assert pg.direct("SELECT last_value FROM tickets") == [[500]]


async def test_under_durable_a_write_is_made_once(own_shop, tmp_path):
    toolset = SQLToolset(own_shop.url, allow_writes=True)
    turns = [
        Call("query", sql="UPDATE orders SET total = total + 1"),
        crash_once(Call("list_tables")),
    ]
    options = {"capabilities": [Durable(Store(tmp_path / "runs.db"))], "run_id": "a"}
    with pytest.raises(Crash):
        await answers(toolset, *turns, **options)
    assert '"rows_affected":2' in (await answers(toolset, *turns, **options))[0]
    assert own_shop.direct("SELECT sum(total) FROM orders") == [[32]]
    assert [name for name, t in toolset.tools.items() if not t.annotations.read_only] == ["query"]
    assert all(tool.annotations.read_only for tool in SQLToolset(own_shop.url).tools.values())
