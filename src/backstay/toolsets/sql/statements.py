"""What a statement does and which tables it names, as far as its text tells."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from sqlglot import Dialect, TokenType, exp
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.tokenizer_core import Token

Name = tuple[str, ...]
"""The parts of a dotted name, in the case in which the database looks them up."""

_CHANGES = (exp.Insert, exp.Update, exp.Delete, exp.Merge)
_DEFINITIONS = (exp.Create, exp.Alter, exp.Drop, exp.TruncateTable, exp.Into)
_EXPLAIN = re.compile(
    r"explain\b\s*(\((?!\s*(select|with|values)\b)[\w\s,]*\)\s*|(analy[sz]e|verbose|query\s+plan)\s+)*",
    re.IGNORECASE,
)


class Refused(Exception):
    """The statement was not carried out. The message is for the model."""


class Unparsed(Refused):
    """sqlglot could not parse the statement. It may still be valid for the database."""


@dataclass(frozen=True)
class Statement:
    """One parsed SQL statement."""

    text: str
    explain: str
    """The EXPLAIN and its options that came before `text`, if any."""
    tree: exp.Expression
    kind: Literal["read", "change", "define"]
    possible_tables: frozenset[Name] = frozenset()
    """Every name in a query that only the database can parse. Such a query's `tree` is empty."""

    @property
    def returns_changed_rows(self) -> bool:
        """Whether it is a single write, with a RETURNING clause."""
        changes = list(self.tree.find_all(*_CHANGES))
        return not self.explain and len(changes) == 1 and bool(self.tree.args.get("returning"))

    def tables(self, *, ctes_see_all: bool) -> set[Name]:
        """Return every name that stands for a table or view, rather than for a WITH query."""
        return {
            name
            for node, name in _sources(self.tree)
            if len(name) > 1 or _is_target(node) or name[0] not in _ctes_at(node, ctes_see_all)
        }


def parse(text: str, dialect: Dialect, outline: Callable[[str], str] = str) -> Statement:
    """Read one statement that has no comments or final semicolon.

    `outline` rewrites it for the parser alone, and must keep its kind and the tables that it names.
    """
    explain = match[0] if (match := _EXPLAIN.match(text)) else ""
    text = text.removeprefix(explain)
    try:
        tokens = dialect.tokenize(outlined := outline(text))
        # sqlglot would take an unknown statement for an opaque command, and log it.
        is_command = not tokens or tokens[0].token_type in dialect.tokenizer_class.COMMANDS
        trees = [None] if is_command else _trees(dialect, tokens, outlined)
    except ParseError as error:
        fault = error.errors[0] if error.errors else {}
        near = f"{fault.get('highlight', '')}{fault.get('end_context', '')}"[:60]
        raise Unparsed(f"The SQL cannot be parsed near: {near}") from error
    except (SqlglotError, RecursionError) as error:
        raise Refused("The SQL cannot be parsed: it is malformed or nested too deeply.") from error
    tree = trees[0] if len(trees) == 1 else None
    if not isinstance(tree, (exp.Query, exp.Values, *_CHANGES, *_DEFINITIONS)):
        raise Refused("That kind of statement is not allowed. To read, use SELECT, WITH or VALUES.")
    assert isinstance(tree, exp.Expression)
    for identifier in tree.find_all(exp.Identifier):
        dialect.normalize_identifier(identifier)
    if tree.find(*_DEFINITIONS, exp.Command):
        return Statement(text, explain, tree, "define")
    return Statement(text, explain, tree, "change" if tree.find(*_CHANGES) else "read")


def split(sql: str, dialect: Dialect) -> list[str]:
    """Split `sql` into statements. Comments are dropped, as some databases run what is in them."""
    try:
        tokens = dialect.tokenize(sql)
    except SqlglotError as error:
        raise Refused("The SQL cannot be parsed: a quote or comment is not closed.") from error
    if tokens and tokens[0].text.upper() == "EXPLAIN":  # all that follows it is a single token
        return [f"EXPLAIN {text}" for text in split(sql[tokens[0].end + 1 :], dialect)]
    statements: list[list[str]] = [[]]
    end = 0
    for token in tokens:
        if token.token_type == TokenType.SEMICOLON:
            statements.append([])
        elif token.end >= end:
            statements[-1] += [
                " " * (token.start > end),
                sql[max(end, token.start) : token.end + 1],
            ]
        end = token.end + 1
    return ["".join(pieces).strip() for pieces in statements if pieces]


def _trees(dialect: Dialect, tokens: list[Token], text: str) -> Sequence[exp.Expr | None]:
    try:
        return dialect.parser().parse(tokens, text)
    except ParseError:
        # sqlglot takes no WITH before VALUES. A SELECT of the same rows names the same tables.
        for token in tokens:
            if token.token_type == TokenType.VALUES:
                token.token_type = TokenType.SELECT
        with suppress(ParseError):
            return dialect.parser().parse(tokens, text)
        raise


def _sources(tree: exp.Expression) -> Iterator[tuple[exp.Expression, Name]]:
    for table in tree.find_all(exp.Table):
        is_function = isinstance(table.this, exp.Func) or table.args.get("rows_from")
        if not is_function and table.arg_key != "indexed" and not table.find_ancestor(exp.Lock):
            yield table, tuple(part.name for part in table.parts)
    for test in tree.find_all(exp.In):  # SQLite's `x IN table`
        field = test.args.get("field")
        if isinstance(field, exp.Column):
            yield test, tuple(part.name for part in field.parts)
        elif field and not isinstance(field, exp.Func):
            yield test, (field.name,)


def _is_target(node: exp.Expression) -> bool:
    """Whether a write goes to this name, which then means the table and never a WITH query."""
    holder = node.parent if isinstance(node.parent, exp.Schema) else node
    return holder.arg_key == "this" and isinstance(holder.parent, _CHANGES)


def _ctes_at(node: exp.Expression, see_all: bool) -> Iterator[str]:
    """Yield the WITH queries in scope. Without RECURSIVE, each sees only those before it."""
    child = node
    while isinstance(parent := child.parent, exp.Expression):
        if isinstance(parent, exp.With):
            every = see_all or parent.recursive
            yield from (cte.alias for cte in parent.expressions[: None if every else child.index])
        elif not isinstance(child, exp.With):
            for clause in parent.iter_expressions():
                if isinstance(clause, exp.With):
                    yield from (cte.alias for cte in clause.expressions)
        child = parent
