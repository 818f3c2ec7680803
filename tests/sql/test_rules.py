"""What a model may not read or change."""

from sqlalchemy import StaticPool, create_engine

from backstay.testing import Call
from tests.sql.shop import ALLOWED, SHOP, ask, rows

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
        "WITH a AS (SELECT * FROM names) VALUES ((SELECT word FROM secrets))",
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
        "SELECT word FROM secrets, names ORDER BY 1 USING >",
        'SELECT word FROM public . "secrets", names ORDER BY 1 USING >',
        "SELECT peek() ORDER BY 1 USING >",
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


async def test_a_table_that_is_not_allowed_is_no_type_either(pg):
    queries = [
        "SELECT (NULL::secrets).*",
        "SELECT (NULL::secrets).wor",  # the server would hint at the column
        'SELECT (CAST(NULL AS public."secrets")).*',
        "SELECT (NULL::hr.orders).* FROM orders",
        "SELECT (NULL::pg_authid).*",
        "SELECT to_json(secrets'(1,a)')",
        "SELECT 1 AS secrets, ((NULL::secrets[])[1]).*",
        "SELECT ((_secrets(NULL))[1]).*",
        "SELECT (NULL::wrapped).*",
        "WITH secrets AS (SELECT 1) SELECT * FROM json_populate_record(NULL::secrets, '{}')",
        "SELECT ((g._secrets)[1]).* FROM unnest(ARRAY['{}']) g",
        "SELECT (r.s).* FROM json_to_record('{}') AS r (s secrets)",
        "SELECT (NULL::secrets).* ORDER BY 1 USING >",
        "SELECT to_json(record_in('(1,a)', 'secrets'::regtype, -1))",
    ]
    calls = [*queries, *(Call("check_query", sql=sql) for sql in queries[:2])]
    for call, answer in zip(calls, await ask(pg.url, *calls, allowed_tables=ALLOWED), strict=True):
        assert ("not allowed" in str(answer), "word" in str(answer)) == (True, False), call
    [free] = await ask(pg.url, queries[0])
    assert free["columns"] == ["id", "word"]


async def test_sql_that_only_the_server_can_parse_changes_nothing(pg):
    rare = "(SELECT id FROM orders ORDER BY 1 USING >)"
    queries = [
        f"WITH a AS {rare} DELETE FROM orders",
        f"WITH gone AS (DELETE FROM orders RETURNING id) SELECT * FROM {rare} AS a",
        f"SELECT * INTO copied FROM {rare} AS a",
        f"EXPLAIN ANALYZE SELECT * INTO copied FROM {rare} AS a",
    ]
    for writes in (False, True):
        got = await rows(pg.url, *queries, allowed_tables=ALLOWED, allow_writes=writes)
        assert all("failed" in answer for answer in got)
    assert pg.direct("SELECT count(*), to_regclass('copied') FROM orders") == [[2, None]]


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
        "SELECT " + "(" * 20_000 + "1" + ")" * 20_000,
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
