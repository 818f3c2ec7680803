"""`backstay serve` and `backstay mcp`. Web libraries are loaded only when one runs."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click

from backstay.cli.commands import options, worker
from backstay.cli.exits import UsageError
from backstay.cli.inputs import load, user_name
from backstay.cli.terminal.output import complain, say
from backstay.core import limits
from backstay.store import links, tokens

if TYPE_CHECKING:
    from backstay.workspace import Store

port_option = options.number(
    "--port", 0, 65_535, links.PORT, "The console's port; 0 takes a free one."
)


@click.command()
@port_option
@click.option(
    "--host",
    metavar="ADDRESS",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on.",
)
@click.option(
    "--allow-host",
    "hosts",
    metavar="NAME",
    multiple=True,
    help="A further name that it is reached by.",
)
@click.option(
    "--agent", metavar="MODULE:NAME", help="An agent for chat and new tasks, or your own Worker."
)
@options.deps
@options.notify
@options.types
@options.actor
@options.tenant
@options.store_or_new
def serve(
    store: str | None,
    port: int,
    host: str,
    hosts: Sequence[str],
    agent: str | None,
    deps: str | None,
    notify: Sequence[str],
    types: Sequence[str],
    actor: str,
    tenant: str,
) -> None:
    """Open the console: inbox, runs, workspaces and spend."""
    require_extra()
    from backstay.runner.scheduler import Scheduler
    from backstay.workspace import Store

    served = worker.load_agent(agent) if agent else None
    if isinstance(served, Scheduler):
        served, scheduler = None, worker.build(store, [served], deps, notify=notify)
    else:
        agents = [served] if served and _runs_outside_threads(served) else []
        if deps and not agents:
            raise UsageError("--deps is for an --agent that has a name, and no ArtifactWorkspace.")
        scheduler = worker.build(Store(store), agents, deps and load(deps), notify=notify)
    if not isinstance(opened := scheduler.store, Store):
        raise UsageError("The console needs a Worker whose store is a backstay.Store.")
    console = {"agent": served, "worker": scheduler, "types": list(map(load, types))}
    listen(opened, port, host, hosts, actor, tenant, **console)


def listen(
    opened: "Store",
    port: int,
    host: str = "127.0.0.1",
    hosts: Sequence[str] = (),
    actor: str = "",
    tenant: str = "default",
    **console: Any,
) -> None:
    """Print a link to the console, and serve it until Ctrl-C."""
    import uvicorn

    from backstay.console import create_app
    from backstay.console.auth import LOOPBACK

    app = create_app(opened, hosts=[host, *hosts], **console)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise UsageError(
            f"Cannot listen on port {port} of {host}: {reason}. Try another --port."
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


@click.command()
@options.workspace
@click.option(
    "--actor",
    metavar="NAME",
    default="mcp",
    show_default=True,
    help="Whom its edits are attributed to.",
)
@options.tenant
@options.read_only
@options.types
@options.store_or_new
def mcp(
    name: str, actor: str, tenant: str, read_only: bool, types: list[str], store: str | None
) -> None:
    """Serve a workspace to an outside agent, over MCP on stdio."""
    require_extra()
    from backstay.console.mcp import server
    from backstay.workspace import Store

    kinds = list(map(load, types))
    workspace = Store(store).workspace(name, actor=actor, tenant=tenant, types=kinds)
    server(workspace, read_only=read_only).run()


def _runs_outside_threads(agent: Any) -> bool:
    """Whether a worker can drive the agent outside a thread."""
    from backstay.capabilities.threads import ArtifactWorkspace
    from backstay.runtime.run import capabilities_of_type

    return bool(agent.name) and not capabilities_of_type(agent.root_capability, ArtifactWorkspace)


def require_extra() -> None:
    if not all(map(find_spec, ("fastapi", "jinja2", "mcp", "sse_starlette", "uvicorn"))):
        raise UsageError("This needs the console's extra: pip install 'backstay[console]'")
