"""`backstay serve`, `token` and `mcp`. Web libraries are loaded only when one of them runs."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from importlib.util import find_spec
from typing import Any

import click

from backstay.cli.common import (
    UsageError,
    actor_option,
    complain,
    json_option,
    print_json,
    print_table,
    say,
    store_option,
    user_name,
)
from backstay.cli.workspaces import (
    load_type,
    name_argument,
    tenant_option,
    type_option,
)
from backstay.core import limits
from backstay.store import Store, links, tokens

read_only_option = click.option("--read-only", is_flag=True, help="Allow no changes.")
port_option = click.option(
    "--port",
    type=click.IntRange(0, 65_535),
    default=links.PORT,
    show_default=True,
    help="The console's port; 0 takes a free one.",
)


@click.command()
@port_option
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--allow-host", "hosts", multiple=True, help="A further name that it is reached by.")
@click.option("--agent", metavar="MODULE:NAME", help="The agent that answers in threads.")
@type_option
@actor_option
@tenant_option
@store_option
def serve(store: str | None, **options: Any) -> None:
    """Open the console: inbox, runs, workspaces and spend."""
    run_server(store, **options)


def run_server(
    store: str | None,
    *,
    port: int,
    host: str = "127.0.0.1",
    hosts: Sequence[str] = (),
    agent: str | None = None,
    types: Sequence[str] = (),
    actor: str | None = None,
    tenant: str = "default",
) -> None:
    require_extra()
    import uvicorn

    from backstay.console import create_app
    from backstay.console.gate import LOOPBACK
    from backstay.workspace import Store

    opened = Store(store)
    app = create_app(
        opened,
        hosts=[host, *hosts],
        agent=_chat_agent(agent, opened) if agent else None,
        types=list(map(load_type, types)),
    )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on port {port} of {host}: {error.strerror}. Try another --port."
        ) from error
    secret, _ = opened.write_sync(
        tokens.issue, actor or user_name(), tenant=tenant, days=limits.LINK_DAYS
    )
    if host not in LOOPBACK:
        complain("Other machines can reach this address, and it has no TLS. Put a proxy in front.")
    name = f"[{host}]" if ":" in host else host
    say(f"The console for {opened.name} is open until Ctrl-C:")
    say(f"  http://{name}:{listener.getsockname()[1]}/?token={secret}")
    # An access log would hold the tokens of links.
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, timeout_graceful_shutdown=3, ws="none"
    )
    with listener, suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


@click.group()
def token() -> None:
    """Issue, list and revoke the console's tokens."""


@token.command()
@actor_option
@tenant_option
@read_only_option
@click.option("--days", type=click.IntRange(1, 36_500), help="Expire after so many days.")
@store_option
@json_option
def issue(actor: str, store: str | None, as_json: bool, **options: Any) -> None:
    """Make a token, and print it. Only its hash is stored."""
    secret, made = Store(store).write_sync(tokens.issue, actor, **options)
    if as_json:
        print_json({"token": secret, **vars(made)})
        return
    complain(f"Token {made.id}, for {made.actor}. It is shown only now.")
    say(secret)


@token.command("list")
@store_option
@json_option
def list_(store: str | None, as_json: bool) -> None:
    """List the tokens that are in force."""
    found = Store(store).read_sync(tokens.live)
    if as_json:
        print_json(list(map(vars, found)))
        return
    rows = [
        [
            *(each.id, each.actor, each.tenant, "read-only" if each.read_only else "full"),
            f"{datetime.fromtimestamp(each.created_at):%F %T}",
            f"{datetime.fromtimestamp(each.expires_at):%F}" if each.expires_at else "never",
        ]
        for each in found
    ]
    if rows:
        print_table(["ID", "ACTOR", "TENANT", "ACCESS", "ISSUED", "EXPIRES"], rows)
    else:
        say("No tokens. Make one with: backstay token issue")


@token.command()
@click.argument("name", metavar="ID")
@store_option
def revoke(name: str, store: str | None) -> None:
    """End a token, given its id or itself. Its open event streams end too."""
    Store(store).write_sync(tokens.revoke, name)
    say("Revoked.")


@click.command()
@name_argument
@click.option("--actor", default="mcp", show_default=True, help="Whom its edits are attributed to.")
@tenant_option
@read_only_option
@type_option
@store_option
def mcp(
    name: str, actor: str, tenant: str, read_only: bool, types: list[str], store: str | None
) -> None:
    """Serve a workspace to an outside agent, over MCP on standard input and output."""
    require_extra()
    from backstay.console.mcp import server
    from backstay.workspace import Store

    kinds = list(map(load_type, types))
    workspace = Store(store).workspace(name, actor=actor, tenant=tenant, types=kinds)
    server(workspace, read_only=read_only).run()


def _chat_agent(target: str, store: Store) -> Any:
    from backstay.agent.durable.driver import Driver
    from backstay.agent.stack import find
    from backstay.cli.agents import import_agent

    agent = import_agent(target, os.getcwd())
    for driver in find(agent.root_capability, Driver):
        driver.store = store  # the pages look in the command's store
    return agent


def require_extra() -> None:
    if not all(map(find_spec, ("fastapi", "jinja2", "mcp", "sse_starlette", "uvicorn"))):
        raise UsageError("This needs the console's extra: pip install 'backstay[console]'")
