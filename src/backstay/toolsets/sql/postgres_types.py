"""Finding tables that a PostgreSQL statement uses as types.

Each table is also a type. A value of it shows the table's columns, and takes no lock on it.
"""

from collections.abc import Iterator

from sqlalchemy import Connection, text

from backstay.toolsets.sql import postgres_lexer
from backstay.toolsets.sql.postgres_lexer import Mention
from backstay.toolsets.sql.session import Table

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
