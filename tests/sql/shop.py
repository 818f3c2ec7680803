"""A small database on real SQLite and PostgreSQL, and asking it through SQLToolset."""

import json
import sqlite3
from contextlib import closing

import psycopg

from backstay.testing import Call
from backstay.toolsets import SQLToolset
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
        CREATE TYPE pair AS (a int, b int);
        CREATE DOMAIN wrapped AS secrets;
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
