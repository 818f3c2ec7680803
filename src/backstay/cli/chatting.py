"""`backstay chat`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from secrets import token_hex

import click

from backstay.cli import launch as launches
from backstay.cli import running
from backstay.cli.common import UsageError, store_option
from backstay.cli.launch import Launch
from backstay.core.names import check_name
from backstay.store import Store, chats
from backstay.store.chats import Chat
from backstay.store.database import Transaction


@click.command()
@click.argument("message", required=False)
@click.option("--continue", "-c", "go_on", is_flag=True, help="Go on with the folder's last chat.")
@click.option("--id", "chat_id", help="Names the chat. The same id again goes on with it.")
@running.folder_option
@running.model_option
@running.spec_option
@running.agent_option
@click.option("--budget", metavar="USD", help="A hard cap on what the whole chat costs.")
@running.price_option
@running.allow_option
@running.allow_all_option
@running.reveal_option
@running.mcp_option
@store_option
def chat(
    message: str | None,
    go_on: bool,
    chat_id: str | None,
    folder: str,
    model: str | None,
    spec: Path | None,
    agent: str | None,
    budget: str | None,
    price: str | None,
    allow: Sequence[str],
    allow_all: bool,
    reveal: Sequence[str],
    mcp: Sequence[str],
    store: str | None,
) -> None:
    """Talk with the agent. Each turn is a durable run."""
    if spec and agent:
        raise UsageError("Give --spec or --agent, not both.")
    opened = Store(store)
    found, launch = opened.read_sync(_find, chat_id, folder if go_on else None)
    if launch is None:
        if go_on:
            what = f"in {folder}" if chat_id is None else repr(chat_id)
            raise UsageError(f"There is no chat {what} to go on with.")
        model = model or (None if spec or agent else launches.default_model())
        launch = Launch(task="", folder=folder, chat=found.id)
    if spec or agent:
        text = launches.read_text(spec) if spec else None
        launch = replace(launch, spec=text, agent=agent, import_from=str(Path.cwd()))
    launch = running.amended(launch, model, budget, price, allow, allow_all, reveal, mcp)

    from backstay.cli.conversation import converse

    sys.exit(converse(found, launch, opened, message, name_store=bool(store)))


def _find(tx: Transaction, chat_id: str | None, folder: str | None) -> tuple[Chat, Launch | None]:
    """The chat that is meant, and how its latest turn was launched if it has had one."""
    if chat_id is not None:
        check_name(chat_id, "chat id")
        found = chats.get(tx, chat_id) or Chat(chat_id)
    else:
        found = (chats.latest(tx, folder) if folder else None) or Chat(token_hex(4))
    newest = (launches.load(tx, found.run_id(turn)) for turn in (found.turns + 1, found.turns))
    launch = next(filter(None, newest), None)
    if launch and launch.chat != found.id:
        raise UsageError(f"Other runs have the ids that chat {found.id!r} needs. Use another --id.")
    return found, launch
