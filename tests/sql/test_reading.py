"""Queries give what the database gives, within the caps."""

import asyncio
import tracemalloc
from datetime import date, datetime, timedelta
from decimal import Decimal

import psycopg
from hypothesis import given, settings
from hypothesis import strategies as st

from backstay.testing import Call
from backstay.toolsets import SQLToolset
from tests.sql.shop import ALLOWED, ENDLESS, ask, decoded, rows
from tests.support.helpers import public_data
from tests.support.toolsets import answers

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
        "WITH secrets AS (SELECT id FROM orders) VALUES ((SELECT count(*) FROM secrets)), (7)",
        "SELECT * FROM (WITH a AS (VALUES (1)) VALUES (2, (SELECT max(id) FROM orders))) AS v",
        "SELECT secrets, o.secrets, 1 AS _secrets FROM (SELECT id AS secrets FROM orders) o",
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
        "SELECT o.id FROM orders o JOIN customers USING (id) AS j ORDER BY o.id USING >",
        "SELECT collation for (name), substring(name SIMILAR 'A%' ESCAPE '#') FROM customers",
        "SELECT (NULL::orders).id, (NULL::public.customers).*, (ROW(1, 2)::pair).b",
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


async def test_listing_describing_and_checking(shop, caplog):
    listed, orders, narrowed, mixed, hidden, good, bad, plan, typo = await ask(
        shop.url,
        Call("list_tables"),
        Call("get_schema", table_name="Orders"),
        Call("get_schema", table_name="orders", name_contains="SECR"),
        Call("get_schema", table_name='"MixedCase"'),
        Call("get_schema", table_name="secrets"),
        Call("check_query", sql=ENDLESS + "SELECT max(i) FROM n"),
        Call("check_query", sql="SELECT totl FROM orders"),
        "EXPLAIN SELECT * FROM orders",
        "SELECT * FROM typo",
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
    assert (listed["allowed_but_missing"], caplog.text.count("'typo'")) == (["typo"], 1)
    assert typo == "failed: The table typo is allowed, but is not in the database."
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
