"""Checks of a statement's functions and row types against PostgreSQL's catalog.

A read-only transaction does not stop a function from reading a table that is not allowed, or from
acting outside the transaction, as `pg_terminate_backend` and `dblink_exec` do. And each table is
also a type: a value of it shows the table's columns, and takes no lock on it.
"""

import re
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, Row, text
from sqlglot import exp

from backstay.toolsets.sql import postgres_lexer
from backstay.toolsets.sql.postgres_lexer import Mention
from backstay.toolsets.sql.session import Table
from backstay.toolsets.sql.statements import Statement

_VOLATILE_BUT_HARMLESS = re.compile(
    r"random(_normal)?|clock_timestamp|timeofday|gen_random_uuid|uuidv[47]|array_(shuffle|sample)"
    r"|system|bernoulli|pg_\w+_size"
)
_READS_TABLES_OR_CATALOG = re.compile(
    r"pg_(?!typeof$|size_|column_size$|input_)\w+|_pg_\w+|\w+_to_xml\w*|\w+_description"
    r"|has_\w+_privilege|to_reg\w+|reg(class|type|proc|role|namespace)\w*|current_setting"
    r"|format_type|row_security_active"
    r"|(record|array|domain|(multi)?range)_(in|recv)"  # these make a value of any type, by its oid
)
# Objects with an oid below 16384 came with the server.
_FUNCTIONS = text("""
    WITH operators AS (
        SELECT oprcode::oid FROM pg_catalog.pg_operator
        WHERE oid >= 16384 AND pg_catalog.strpos(:marks, oprname::text) > 0
          AND oprname NOT IN (SELECT oprname FROM pg_catalog.pg_operator WHERE oid < 16384)
    )
    SELECT proname::text AS name, nspname::text AS schema, provolatile::text AS volatility,
        p.oid < 16384 AS built_in,
        p.oid IN (TABLE operators) AS operator,
        nspname = ANY (pg_catalog.current_schemas(true)) AS on_path,
        pronargs > 0 AND pronargs - pronargdefaults <= 1 AS takes_one,
        (SELECT typtype IN ('c', 'p', 'd') FROM pg_catalog.pg_type WHERE oid = proargtypes[0])
            AS takes_row,
        EXISTS (
            SELECT FROM pg_catalog.pg_depend
            WHERE classid = p.tableoid AND objid = p.oid AND deptype = 'e'
        ) AS from_extension
    FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace
    WHERE proname = ANY (CAST(:names AS name[]) || ARRAY(
        SELECT proname FROM pg_catalog.pg_proc WHERE oid = ANY (ARRAY(TABLE operators))
    ))
""")
_NAME_BYTES = 63


def restricted_functions(
    connection: Connection, statement: Statement, *, confined: bool
) -> list[Row[Any]]:
    """Return the functions that the statement may call and that `allowed_functions` must name."""
    calls: dict[str, list[Mention]] = {}
    for mention in postgres_lexer.mentions(statement.text):
        if mention.is_called or mention.qualifier is not None:
            calls.setdefault(_stored(mention.name), []).append(mention)
    called = {call.name for same in calls.values() for call in same if call.is_called}
    rows = _row_names(statement) - called
    values = {"names": list(calls), "marks": postgres_lexer.marks(statement.text)}
    found = []
    for function in connection.execute(_FUNCTIONS, values):
        reached = (_reaches(call, function, rows) for call in calls.get(function.name, []))
        if (function.operator or any(reached)) and not _is_harmless(function, confined):
            found.append(function)
    return found


def _stored(name: str) -> str:
    return name.encode()[:_NAME_BYTES].decode(errors="ignore")


def _row_names(statement: Statement) -> set[str]:
    """Return the aliases that stand for rows. A function's alias may stand for a single value."""
    rows: set[str] = set()
    others: set[str] = set()
    for source in statement.tree.find_all(exp.Table, exp.Subquery, exp.Unnest, exp.Lateral):
        is_row = isinstance(source.this, exp.Identifier | exp.Query)
        (rows if is_row else others).add(source.alias_or_name)
    return rows - others


def _reaches(call: Mention, function: Row[Any], rows: set[str]) -> bool:
    if not call.is_called:  # `t.f` can mean f(t)
        fits = function.takes_row or call.qualifier not in rows
        return bool(function.on_path and function.takes_one and fits)
    return bool(_stored(call.qualifier) == function.schema if call.qualifier else function.on_path)


def _is_harmless(function: Row[Any], confined: bool) -> bool:
    if function.volatility == "v":
        if not (function.built_in and _VOLATILE_BUT_HARMLESS.fullmatch(function.name)):
            return False
    if not confined:
        return True
    if function.built_in:
        return not _READS_TABLES_OR_CATALOG.fullmatch(function.name)
    # A stable function may run a query that it is given, as `crosstab` does. No operator does.
    return bool(function.from_extension and (function.volatility == "i" or function.operator))


# Each type that a name could mean, followed through arrays and domains to a table. `value.name` is
# also a cast, to any type but a table's own.
_ROW_TYPES = text("""
    WITH RECURSIVE reached (qualifier, name, type, is_own) AS (
        SELECT qualifier, name, t.oid, true
        FROM unnest(CAST(:qualifiers AS text[]), CAST(:names AS text[])) AS asked (qualifier, name)
        JOIN pg_catalog.pg_type t ON typname = name::name
        JOIN pg_catalog.pg_namespace n ON n.oid = typnamespace
        WHERE nspname = qualifier::name
           OR pg_catalog.pg_type_is_visible(t.oid) AND (qualifier IS NULL OR typtype <> 'c')
      UNION
        SELECT qualifier, name, GREATEST(typelem, typbasetype), false
        FROM reached JOIN pg_catalog.pg_type t ON t.oid = type
    )
    SELECT qualifier, name, is_own, nspname::text, relname::text
    FROM reached JOIN pg_catalog.pg_type t ON t.oid = type
    JOIN pg_catalog.pg_class c ON c.oid = typrelid AND relkind <> 'c'
    JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    ORDER BY is_own DESC
""")


def forbidden_row_types(
    connection: Connection, sql: str, allowed: set[Table]
) -> Iterator[tuple[Mention, bool]]:
    """Yield the names in `sql` that, if used as a type, would mean a table that is not allowed.

    With each comes whether it is the table's own name, rather than that of an array or a domain.
    """
    mentions = postgres_lexer.mentions(sql)
    names = list({(mention.qualifier, mention.name) for mention in mentions})
    values = {"qualifiers": [name[0] for name in names], "names": [name[1] for name in names]}
    found = {
        (qualifier, name): is_own
        for qualifier, name, is_own, *table in connection.execute(_ROW_TYPES, values)
        if Table(*table) not in allowed
    }
    for mention in mentions:
        if (is_own := found.get((mention.qualifier, mention.name))) is not None:
            yield mention, is_own
