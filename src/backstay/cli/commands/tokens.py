"""`backstay token`."""

from typing import Any

import click

from backstay.cli.commands import options
from backstay.cli.terminal.output import complain, local_time, print_json, print_table, say
from backstay.store import SqlStore, tokens


@click.group()
def token() -> None:
    """Issue, list and revoke the console's tokens."""


@token.command()
@options.actor
@options.tenant
@options.read_only
@options.number("--days", 1, 36_500, None, "Expire after so many days. By default, never.")
@options.store_or_new
@options.as_json
def issue(actor: str, store: str | None, as_json: bool, **chosen: Any) -> None:
    """Make a token, and print it. Only its hash is stored."""
    secret, made = SqlStore(store).write_sync(tokens.issue, actor, **chosen)
    if as_json:
        print_json({"token": secret, **vars(made)})
        return
    complain(f"Token {made.id}, for {made.actor}. It is shown only now.")
    say(secret)


@token.command("list")
@options.store_and_json
def list_(store: SqlStore, as_json: bool) -> None:
    """List the tokens that are in force."""
    found = store.read_sync(tokens.live)
    if as_json:
        print_json(list(map(vars, found)))
        return
    rows = [
        [
            *(each.id, each.actor, each.tenant, "read-only" if each.read_only else "full"),
            local_time(each.created_at),
            local_time(each.expires_at) if each.expires_at else "never",
        ]
        for each in found
    ]
    if rows:
        print_table(["ID", "ACTOR", "TENANT", "ACCESS", "ISSUED", "EXPIRES"], rows)
    else:
        say("No tokens. Make one with: backstay token issue")


@token.command()
@click.argument("name", metavar="ID")
@options.store
def revoke(name: str, store: SqlStore) -> None:
    """End a token, given its id or itself. Its open event streams end too."""
    store.write_sync(tokens.revoke, name)
    say("Revoked.")
