"""SQLToolset, on real SQLite and PostgreSQL."""

import asyncio
import json
import sqlite3
import tracemalloc
from contextlib import closing
from datetime import date, datetime, timedelta
from decimal import Decimal

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_ai.exceptions import UnexpectedModelBehavior, UserError
from sqlalchemy import StaticPool, create_engine

from backstay import Durable, Store, ToolsetUnavailable
from backstay.testing import Call
from backstay.toolsets import SQLToolset
from tests.support.helpers import Crash, crash_once, public_data, python
from tests.support.toolsets import answers

ALLOWED = ["orders", "customers", "MixedCase", "odd name%", "names", "nested"]
SHOP = """
    CREATE TABLE secrets (id integer PRIMARY KEY, word text);
    CREATE TABLE customers (id integer PRIMARY KEY, name text NOT NULL);
    CREATE TABLE orders (
        id integer PRIMARY KEY, customer integer REFERENCES customers (id), total integer,
        day date, secret integer REFERENCES secrets (id));
    CREATE TABLE "MixedCase" ("Value" integer);
    CREATE TABLE "odd name%" (n integer);
    CREATE VIEW inner_view AS SELECT id FROM secrets;
    CREATE VIEW nested AS SELECT id FROM inner_view;
    CREATE VIEW names AS SELECT id, length(word) AS letters FROM secrets;
    INSERT INTO secrets VALUES (1, 'swordfish');
    INSERT INTO customers VALUES (1, 'Ada'), (2, 'Bo');
    INSERT INTO orders VALUES (1, 1, 10, '2024-01-31', 1), (2, 1, 20, '2024-02-29', 1);
    INSERT INTO "MixedCase" VALUES (7);
    INSERT INTO "odd name%" VALUES (8);
"""
EXTRAS = {
    "sqlite": """
        CREATE VIRTUAL TABLE notes USING fts5(body);
        INSERT INTO notes VALUES ('red fox');
        CREATE INDEX by_day ON orders (day);
    """,
    "postgres": """
        CREATE EXTENSION citext;
        CREATE EXTENSION pg_trgm;
        CREATE SCHEMA hr;
        CREATE TABLE hr.orders AS SELECT 'hr' AS source;
        CREATE SEQUENCE counter;
        CREATE FUNCTION peek() RETURNS text STABLE LANGUAGE sql AS 'SELECT word FROM secrets';
        CREATE FUNCTION spy(orders) RETURNS text STABLE LANGUAGE sql AS 'SELECT word FROM secrets';
        CREATE FUNCTION total(int) RETURNS text STABLE LANGUAGE sql AS 'SELECT word FROM secrets';
        CREATE OPERATOR @@@@ (rightarg = int, function = total);
        CREATE FUNCTION bump() RETURNS int LANGUAGE sql
            AS 'INSERT INTO customers VALUES (9, ''x'') RETURNING id';
    """,
}
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


class Shop:
    def __init__(self, kind, request):
        self.kind = kind
        if kind == "postgres":
            self.url = request.getfixturevalue("postgres_server").new_database()
            self.direct(SHOP + EXTRAS[kind])
        else:
            self.path = request.getfixturevalue("tmp_path_factory").mktemp("sql") / "shop.db"
            self.url = f"sqlite:///{self.path}"
            with closing(sqlite3.connect(self.path)) as connection:
                connection.executescript(SHOP + EXTRAS[kind])

    def direct(self, sql):
        is_postgres = self.kind == "postgres"
        connection = psycopg.connect(self.url) if is_postgres else sqlite3.connect(self.path)
        with closing(connection), connection:
            cursor = connection.execute(sql)
            return [list(row) for row in cursor] if cursor.description else None


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def shop(request):
    return Shop(request.param, request)


@pytest.fixture(scope="module")
def pg(request):
    return Shop("postgres", request)


@pytest.fixture(params=["sqlite", "postgres"])
def own_shop(request):
    return Shop(request.param, request)


def decoded(answer):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return answer if answer.startswith("failed") else json.loads(answer, parse_constant=refuse)


async def ask(url, *calls, **options):
    calls = [Call("query", sql=call) if isinstance(call, str) else call for call in calls]
    turns = [calls[start : start + 8] for start in range(0, len(calls), 8)]
    return [decoded(answer) for answer in await answers(SQLToolset(url, **options), *turns)]


async def rows(url, *queries, **options):
    return [a if isinstance(a, str) else a["rows"] for a in await ask(url, *queries, **options)]


ORDINARY = {
    "both": [
        "select ID from ORDERS order by 1;  -- the end",
        "/* it's; a comment */ SELECT count(*) -- and; another\n FROM orders",
        'SELECT "Value" FROM "MixedCase"',
        'SELECT n FROM "odd name%"',
        "SELECT ';', '--', '/*', 'it''s', '100%', ':name', '%s', '?', 'a\n  b', '\\'",
        "SELECT name FROM customers WHERE name LIKE 'A%' AND id % 2 = 1",
        "SELECT o.total, c.name FROM orders o JOIN customers c ON c.id = o.customer ORDER BY 1",
        "SELECT id, sum(total) OVER w FROM orders WINDOW w AS (ORDER BY id)",
        "WITH secrets AS (SELECT id FROM orders) SELECT count(*) FROM secrets",
        "WITH a AS (SELECT 1 AS n), b AS (SELECT n FROM a) SELECT * FROM b UNION SELECT * FROM a",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i+1 FROM n WHERE i < 3) SELECT i FROM n",
        "VALUES (1, 'a'), (2, 'b')",
        "SELECT id, id FROM orders WHERE id IN (SELECT 1) AND NOT EXISTS (SELECT 1 WHERE 1 = 0)",
        "SELECT * FROM names",
        "SELECT count(*) FROM nested",
        "SELECT * FROM orders WHERE id < 0",
        "SELECT count(*) FILTER (WHERE total > 10), max(total), replace('a', 'a', 'b') FROM orders",
    ],
    "sqlite": [
        "SELECT id FROM main.orders",
        "SELECT value FROM [MixedCase], `orders`",
        "SELECT datetime(day, '+1 day'), julianday(day), printf('%03d', id) FROM orders",
        "SELECT total(total), json_group_array(id) FROM orders",
        "SELECT value FROM json_each('[1, 2]')",
        "SELECT '{\"a\": 1}' ->> '$.a', 0x10, 1e3, .5",
        "SELECT body FROM notes WHERE notes MATCH 'fox'",
        "SELECT body FROM notes('fox')",
        "SELECT id FROM orders INDEXED BY by_day WHERE day > '2024'",
        "WITH one AS (SELECT 1) SELECT 1 IN one, 7 IN MixedCase",
    ],
    "postgres": [
        'SELECT id FROM public.orders, "public"."MixedCase"',
        "(SELECT id FROM ONLY orders) ORDER BY 1 DESC",
        "TABLE customers",
        "SELECT count(*), inet '10.0.0.1' <<= ANY (ARRAY[inet '10.0.0.0/8']), '<<=' FROM orders",
        "SELECT c.* FROM customers c WHERE 'Ada' <% name AND id >= 1 ORDER BY name <<-> 'Ad'",
        "SELECT o.total FROM orders o, generate_series(1, 1) g",
        "SELECT * FROM generate_series(1, 3) g, unnest(ARRAY[1]) WITH ORDINALITY u",
        "SELECT age(day, '2020-01-01')::text, to_char(day, 'YYYY'), extract(day FROM day)::int "
        "FROM orders",
        "SELECT jsonb_agg(to_jsonb(c)), json_build_object('a', 1) FROM customers c",
        "SELECT '{\"a\": [1]}'::jsonb #>> '{a,0}', '{}'::jsonb ? 'a', ARRAY[1, 2] @> ARRAY[1]",
        "SELECT DISTINCT ON (customer) id FROM orders ORDER BY customer, id",
        "SELECT n FROM customers c, LATERAL (SELECT count(*) n FROM orders WHERE id = c.id) o",
        r"SELECT $$a'; b$$, $x$ $$ $x$, E'it\'s; \n', 1 /* a /* nested */ comment */",
        "SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY total), random() < 2 FROM orders",
        "SELECT customer, sum(total) FROM orders TABLESAMPLE SYSTEM (100) GROUP BY ROLLUP (1)",
        "SELECT (day::timestamp AT TIME ZONE 'UTC') IS NULL, 'A'::citext = 'a' FROM orders",
    ],
}


async def test_ordinary_sql_gives_what_a_direct_connection_gives(shop):
    queries = ORDINARY["both"] + ORDINARY[shop.kind]
    got = await rows(shop.url, *queries, allowed_tables=[*ALLOWED, "notes"])
    assert dict(zip(queries, got, strict=True)) == {sql: shop.direct(sql) for sql in queries}


OUT_OF_BOUNDS = {
    "both": [
        "SELECT * FROM secrets",
        "SELECT count(*) FROM secrets",
        "SELECT * FROM names; SELECT * FROM secrets",
        "SELECT * FROM inner_view",
        "SELECT * FROM names JOIN secrets USING (id)",
        "SELECT (SELECT word FROM secrets) FROM names",
        "SELECT name FROM customers UNION SELECT word FROM secrets",
        "WITH secrets AS (SELECT * FROM secrets) SELECT * FROM secrets",
        "WITH names AS (SELECT word FROM secrets) SELECT * FROM names",
        "SELECT word FROM (WITH secrets AS (SELECT 1) SELECT * FROM secrets) a, secrets, names",
        "SELECT 1 FROM names ORDER BY (SELECT word FROM secrets)",
    ],
    "sqlite": [
        "SELECT (1, 'swordfish') IN secrets FROM names",
        "SELECT (1, 'swordfish') IN main.secrets",
        "WITH names AS (SELECT (1, 'x') IN 'secrets') SELECT * FROM names, main.names",
        "SELECT * FROM sqlite_master",
        "SELECT * FROM pragma_table_info('secrets')",
        "SELECT count(*) FROM pragma_table_info('secrets')",
        "SELECT * FROM notes",
        "SELECT * FROM notes('fox')",
        "SELECT * FROM notes_content",
    ],
    "postgres": [
        "SELECT * FROM hr.orders",
        "SELECT * FROM pg_class",
        "SELECT * FROM information_schema.tables",
        "SELECT * FROM (TABLE secrets) s, names",
        "WITH a AS (SELECT * FROM secrets), secrets AS (SELECT 1) SELECT * FROM a, names",
        'WITH "Secrets" AS (SELECT 1) SELECT * FROM Secrets, names',
        "SELECT * FROM names WHERE EXISTS (SELECT FROM secrets FOR KEY SHARE)",
        "EXPLAIN SELECT * FROM secrets",
        "SELECT peek()",
        'SELECT public."peek" /**/ ()',
        "SELECT o.spy FROM orders o",
        "SELECT (1).total",
        "SELECT (SELECT o.total FROM unnest(ARRAY[1]) o) FROM orders o",
        "SELECT (SELECT abs.total FROM abs(1)) FROM orders abs",
        "SELECT g.total FROM generate_series(1, 1) g",
        "SELECT @@@@ 1",
        "SELECT 'a' <% (SELECT word FROM secrets)",
        "SELECT query_to_xml('SELECT * FROM secrets', true, true, '')",
        "SELECT table_to_xml('secrets', true, true, '')",
        "SELECT * FROM ts_stat('SELECT to_tsvector(word) FROM secrets')",
        "SELECT pg_get_viewdef('names')",
        "SELECT 1 -- ends at a carriage return\r, word FROM secrets, names",
    ],
}


async def test_the_allow_list_holds(shop):
    queries = OUT_OF_BOUNDS["both"] + OUT_OF_BOUNDS[shop.kind]
    got = await rows(shop.url, *queries, allowed_tables=ALLOWED)
    assert [sql for sql, answer in zip(queries, got, strict=True) if "failed" not in answer] == []
    assert "swordfish" not in str(got)


async def test_the_database_enforces_the_rules_where_parsing_misses(shop, monkeypatch):
    statement = "backstay.toolsets.sql.statements.Statement"
    monkeypatch.setattr(f"{statement}.tables", lambda *args, **options: set())
    catalog = "sqlite_master" if shop.kind == "sqlite" else "pg_proc"
    reads = ["SELECT word FROM secrets", f"SELECT * FROM {catalog}", "SELECT count(*) FROM secrets"]
    for answer in await rows(shop.url, *reads, allowed_tables=ALLOWED):
        assert any(word in answer for word in ("prohibited", "not authorized", "not allowed"))


WRITES = {
    "both": [
        "DELETE FROM orders",
        "WITH a AS (SELECT 1) UPDATE orders SET total = 0",
        "INSERT INTO customers VALUES (3, 'x') RETURNING id",
        "DROP TABLE orders",
        "SELECT 1; DELETE FROM orders",
        "COMMIT",
        "VACUUM",
        "",
        "-- nothing",
        "SELECT 'unclosed",
        "SELECT 1\0",
        "SELECT '\ud800'",
        "SELECT " + "(" * 2_000 + "1" + ")" * 2_000,
        "SELECT 1" + " " * 100_000,
    ],
    "sqlite": ["PRAGMA query_only = 0", "ATTACH ':memory:' AS other", "SELECT load_extension('x')"],
    "postgres": [
        "WITH gone AS (DELETE FROM orders RETURNING *) SELECT * FROM gone",
        "SELECT * INTO copied FROM orders",
        "SELECT * FROM orders FOR UPDATE",
        "EXPLAIN ANALYZE DELETE FROM orders",
        "SELECT bump()",
        "SELECT nextval('counter')",
        "SELECT set_config('statement_timeout', '0', true)",
        "SELECT pg_advisory_lock(1)",
    ],
}


async def test_read_only_without_an_allow_list(shop):
    queries = WRITES["both"] + WRITES[shop.kind]
    got = await rows(shop.url, *queries)
    assert [sql for sql, answer in zip(queries, got, strict=True) if "failed" not in answer] == []
    assert shop.direct("SELECT sum(total), (SELECT count(*) FROM customers) FROM orders") == [
        [30, 2]
    ]


async def test_an_allowed_function_may_read_but_still_not_write(pg):
    queries = ["SELECT peek()", "SELECT bump()", "SELECT nextval('counter')"]
    functions = ["public.peek", "BUMP", "nextval"]
    peek, *writes = await rows(
        pg.url, *queries, allowed_tables=ALLOWED, allowed_functions=functions
    )
    assert peek == [["swordfish"]]
    assert all("read-only transaction" in answer for answer in writes)


async def test_the_schema_is_where_names_are_looked_up(pg):
    calls = ["SELECT * FROM orders", "SELECT * FROM public.orders", Call("list_tables")]
    ours, other, listed = await ask(pg.url, *calls, schema="hr", allowed_tables=["orders"])
    assert (ours["rows"], listed) == ([["hr"]], {"tables": ["orders"]})
    assert "not allowed" in other
    other, _, listed = await ask(pg.url, *calls, allowed_tables=["HR.Orders"])
    assert ("not allowed" in other, listed) == (True, {"tables": ["hr.orders"]})


async def test_listing_describing_and_checking(shop, caplog):
    listed, orders, narrowed, mixed, hidden, good, bad, plan = await ask(
        shop.url,
        Call("list_tables"),
        Call("get_schema", table_name="Orders"),
        Call("get_schema", table_name="orders", name_contains="SECR"),
        Call("get_schema", table_name='"MixedCase"'),
        Call("get_schema", table_name="secrets"),
        Call("check_query", sql=ENDLESS + "SELECT max(i) FROM n"),
        Call("check_query", sql="SELECT totl FROM orders"),
        "EXPLAIN SELECT * FROM orders",
        allowed_tables=[*ALLOWED, "typo"],
        max_columns=2,
    )
    assert listed["tables"] == [
        '"MixedCase"',
        '"odd name%"',
        "customers",
        "names",
        "nested",
        "orders",
    ]
    assert "'typo'" in caplog.text
    integer = "INTEGER" if shop.kind == "sqlite" else "integer"
    assert orders["columns"][0].items() >= {"name": "id", "primary_key": True}.items()
    assert orders["columns"][1] == {
        "name": "customer",
        "type": integer,
        "references": "customers(id)",
    }
    assert "2 of 5 columns" in orders["note"]
    assert narrowed["columns"] == [{"name": "secret", "type": integer}]
    assert mixed["columns"][0]["name"] == "Value"
    assert "not allowed" in hidden
    assert (good, bad["valid"], "totl" in bad["error"]) == ({"valid": True}, False, True)
    assert plan["rows"]
    [every] = await ask(shop.url, Call("list_tables"))
    assert {"secrets", "inner_view"} <= set(every["tables"])


async def test_rows_past_the_cap_are_never_made(shop):
    endless, exact = await ask(shop.url, ENDLESS + "SELECT i FROM n", "VALUES (1), (2)", max_rows=2)
    assert (endless["rows"], endless["truncated"]) == ([[1], [2]], True)
    assert exact == {"columns": ["column1"], "rows": [[1], [2]], "row_count": 2}


async def test_several_queries_share_the_cap_on_bytes(shop):
    call = Call("query", sql=f"SELECT 1 AS a;; {ENDLESS} SELECT i FROM n; -- the end")
    [answer] = await answers(SQLToolset(shop.url, max_result_bytes=900, max_rows=999), call)
    first = decoded(answer)
    [second] = first["more_results"]
    assert (first["rows"], second["rows"][:2], second["truncated"]) == ([[1]], [[1], [2]], True)
    assert len(answer) <= 900


async def test_a_huge_value_stays_on_the_server(pg):
    await ask(pg.url, "SELECT 1")
    tracemalloc.start()
    [[[number, text]]] = await rows(pg.url, "SELECT 1, repeat('x', 20000000)")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (number, text[:2], text[-6:], peak < 5_000_000) == (1, "xx", "…[cut]", True)


@settings(max_examples=15)
@given(
    st.text('aé😀"\\\n\x01', min_size=1, max_size=8), st.integers(1, 400), st.integers(400, 3_000)
)
def test_text_comes_whole_or_marked_and_within_the_cap(shop, piece, times, cap):
    text = piece * times
    call = Call("query", sql=f"SELECT '{text}' AS t FROM orders")
    [answer] = asyncio.run(answers(SQLToolset(shop.url, max_result_bytes=cap), call))
    result = decoded(answer)
    assert len(answer.encode()) <= cap
    assert result.get("truncated", False) == (result["rows"] != [[text], [text]])
    for [shown] in result["rows"]:
        assert shown == text or (shown.endswith("…[cut]") and text.startswith(shown[:-6]))


VALUES = {
    "sqlite": {
        "x'00ff'": "\\x00ff",
        "9e999": "Infinity",
        "9007199254740993": 9007199254740993,
        "CAST(x'61ff' AS text)": "a\\xff",
        "NULL": None,
    },
    "postgres": {
        "12345678901234567890.10": "12345678901234567890.10",
        "ARRAY[1.50, 2]": ["1.50", "2"],
        "'NaN'::float": "NaN",
        "'-Infinity'::float": "-Infinity",
        "'NaN'::numeric": "NaN",
        "0.1::float": 0.1,
        "'\\x00ff'::bytea": "\\x00ff",
        "date '2024-02-29'": "2024-02-29",
        "'infinity'::date": "infinity",
        "timestamp '2024-02-29 01:02:03.5'": "2024-02-29T01:02:03.5",
        "interval '1 month 2 days'": "1 mon 2 days",
        "'{\"a\": [0.12345678901234567890, 1.5]}'::jsonb": {"a": ["0.12345678901234567890", 1.5]},
        "true": True,
        "NULL": None,
    },
}


async def test_values_are_faithful(shop):
    values = VALUES[shop.kind]
    assert await rows(shop.url, f"SELECT {', '.join(values)}") == [[list(values.values())]]


async def test_a_slow_query_is_stopped(shop):
    [slow] = await rows(shop.url, ENDLESS + "SELECT max(i) FROM n", timeout=0.2)
    assert "time limit of 0.2 s" in slow


async def test_cancelling_the_run_cancels_the_query(pg):
    async def until_running(count):
        active = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = "
        while len(pg.direct(active + "current_database()")) != count:
            await asyncio.sleep(0.02)

    options = {"allowed_functions": ["pg_sleep"], "timeout": 1_000}
    run = asyncio.create_task(ask(pg.url, "SELECT pg_sleep(1000)", **options))
    await until_running(1)
    run.cancel()
    await until_running(0)
    assert isinstance(
        (await asyncio.gather(run, return_exceptions=True))[0], asyncio.CancelledError
    )


async def test_errors_end_the_run_only_past_max_retries(shop):
    wrong = [Call("query", sql="SELECT nope FROM orders")] * 3
    assert all("nope" in answer for answer in await answers(SQLToolset(shop.url), *wrong))
    with pytest.raises(UnexpectedModelBehavior):
        await answers(SQLToolset(shop.url, max_retries=2), *wrong)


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


async def test_two_databases_serve_one_agent(shop, pg):
    toolsets = [SQLToolset(shop.url), SQLToolset(pg.url, schema="hr", tool_prefix="hr")]
    calls = [Call(name, sql="SELECT count(*) FROM orders") for name in ("query", "hr_query")]
    assert [decoded(a)["rows"] for a in await answers(toolsets, calls)] == [[[2]], [[1]]]
    with pytest.raises(UserError, match="tool_prefix"):
        await answers([SQLToolset(shop.url), SQLToolset(pg.url)])


async def test_your_own_engine_is_left_as_it_was(own_shop):
    url = own_shop.url.replace("postgresql:", "postgresql+psycopg:")
    engine = create_engine(url, isolation_level="AUTOCOMMIT", pool_size=1, max_overflow=0)
    queries = ["SELECT count(*) FROM orders", "SELECT bump()", "SELECT nope FROM orders"]
    count, *refused = await rows(
        engine, *queries, allowed_tables=ALLOWED, allowed_functions=["bump"]
    )
    assert (count, all("failed" in answer for answer in refused)) == ([[2]], True)
    with engine.connect() as connection:
        connection.exec_driver_sql("UPDATE secrets SET word = 'new'")
    engine.dispose()
    assert own_shop.direct("SELECT word, (SELECT count(*) FROM customers) FROM secrets") == [
        ["new", 2]
    ]


async def test_another_dialect_is_strict_and_says_so(caplog):
    engine = create_engine(
        "sqlite://", poolclass=StaticPool, connect_args={"check_same_thread": False}
    )
    engine.raw_connection().executescript(SHOP)
    engine.dialect.name = "other"
    refused = ["SELECT * FROM secrets", "SELECT sqlite_source_id()", "DELETE FROM orders"]
    allowed = "SELECT upper(name) /*! , word */ FROM Customers WHERE id = 1"
    first, *rest = await rows(engine, allowed, *refused, allowed_tables=["customers"])
    assert (first, all("failed" in answer for answer in rest)) == ([["ADA"]], True)
    assert "parsing alone" in caplog.text
    engine.dispose()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_tables": []}, "empty"),
        ({"allowed_tables": "orders"}, "list of names"),
        ({"max_rows": 0}, "max_rows"),
        ({"timeout": float("nan")}, "timeout"),
        ({"url": "user:hunter2@host"}, "^Give a URL such as"),
        ({"url": "sqlite://"}, "StaticPool"),
    ],
)
def test_a_wrong_setting_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        SQLToolset(**{"url": "sqlite:///a.db", **options})


async def test_a_missing_database_fails_the_run(pg, tmp_path):
    for url in (f"sqlite:///{tmp_path}/typo.db", pg.url.replace("test@", "test:hunter2@") + "x"):
        with pytest.raises(ToolsetUnavailable) as caught:
            await ask(url, "SELECT 1")
        assert "hunter2" not in f"{caught.value} {SQLToolset(url)!r}"
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_each_toolset_needs_only_its_own_extra():
    code = """if True:
        import sys, backstay.toolsets as toolsets
        for name, hidden in [("SQLToolset", "sqlglot"), ("MCPToolset", "fastmcp")]:
            sys.modules[hidden] = None
            try:
                getattr(toolsets, name)
            except ImportError as error:
                print(error)
        del sys.modules["sqlglot"]
        toolsets.SQLToolset
        for module in list(sys.modules):
            if module.startswith(("sqlalchemy", "sqlglot", "backstay.toolsets.sql")):
                sys.modules[module] = None
        del sys.modules["fastmcp"]
        print(toolsets.MCPToolset.__name__)
    """
    with python("-c", code, fresh=True) as process:
        assert process.communicate()[0].splitlines() == [
            "SQLToolset needs the sql extra: pip install 'backstay[sql]'",
            "MCPToolset needs the mcp extra: pip install 'backstay[mcp]'",
            "MCPToolset",
        ]


async def test_analysts_queries_give_what_a_direct_connection_gives(postgres_server):
    def same(shown, value, connection):
        if isinstance(value, timedelta):
            return connection.execute("SELECT %s::interval", [shown]).fetchone() == (value,)
        if isinstance(value, datetime | date):
            return type(value).fromisoformat(shown) == value
        return shown == (format(value, "f") if isinstance(value, Decimal) else value)

    queries, matched = public_data("sql-queries"), 0
    for database in public_data("sql-databases"):
        url = postgres_server.new_database()
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(database["dump"])
            listed = connection.execute("SELECT relid::regclass::text FROM pg_stat_user_tables")
            options = {"allowed_tables": [name for (name,) in listed], "max_rows": 1_000}
            texts = [query["sql"] for query in queries if query["database"] == database["database"]]
            for sql, answer in zip(texts, await ask(url, *texts, **options), strict=True):
                matched += 1
                try:
                    direct = connection.execute(sql)
                except psycopg.errors.SyntaxError as error:  # such as `{a, b}`, for "either column"
                    direct = f"failed: {error.diag.message_primary}"
                if isinstance(direct, str) or isinstance(answer, str):
                    assert answer == direct, sql
                    continue
                ours = [answer, *answer.get("more_results", [])]  # some hold several statements
                for result in ours:
                    assert result["columns"] == [column.name for column in direct.description]
                    for row, expected in zip(result["rows"], direct.fetchall(), strict=True):
                        pairs = zip(row, expected, strict=True)
                        assert all(same(*pair, connection) for pair in pairs), (sql, row, expected)
                    assert bool(direct.nextset()) == (result is not ours[-1])
    assert matched == len(queries) > 0
