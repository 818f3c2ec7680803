"""`backstay chat`."""

import json
import sys
from dataclasses import replace
from secrets import token_hex
from typing import Any

import click

from backstay.cli import launches
from backstay.cli.commands import config_options, launch_options, options
from backstay.cli.commands.launch_options import LaunchOptions, for_follow_up
from backstay.cli.exits import UsageError
from backstay.cli.launches import Launch
from backstay.core.names import check_name
from backstay.store import SqlStore, chats, runs, sent
from backstay.store.chats import Chat
from backstay.store.database import Transaction


@click.command()
@click.argument("message", required=False)
@click.option("--continue", "-c", "go_on", is_flag=True, help="Go on with the folder's last chat.")
@click.option(
    "--id", "chat_id", metavar="ID", help="Names the chat. The same id again goes on with it."
)
@launch_options.start_options
@launch_options.resume_options
@options.store_or_new
@config_options.from_config
def chat(
    message: str | None,
    go_on: bool,
    chat_id: str | None,
    folder: str,
    after: str | None,
    store: str | None,
    **chosen: Any,
) -> None:
    """Talk with the agent. Each turn is a durable run."""
    opened = SqlStore(store)
    found, launch = opened.read_sync(_find, chat_id, folder if go_on else None)
    if launch is None and go_on:
        what = f"in {folder}" if chat_id is None else repr(chat_id)
        raise UsageError(f"There is no chat {what} to go on with.")
    chosen = config_options.keeping_caps(chosen, launch) if launch else chosen
    if after is not None and (go_on or (launch and launch.after != after)):
        raise UsageError("--after begins a new chat. Give it without --continue, and a new --id.")
    if after is not None and launch is None:
        last = for_follow_up(opened, after, folder, chosen)
        if last.review or last.origin:
            raise UsageError("A chat changes its folder unreviewed. Use `backstay run --after`.")
        # A chat has no options for these, so it could not change them.
        launch = replace(last, chat=found.id, verify=None, timeout=None, detach=False, notify=[])
        history = opened.read_sync(lambda tx: sent.history(tx, runs.get(tx, after)))
        found = replace(found, history=json.dumps(history).encode())
    launch = LaunchOptions(**chosen).applied_to(launch or Launch("", folder, chat=found.id))

    from backstay.cli.driving.chat_loop import run_chat

    sys.exit(run_chat(found, launch, opened, message))


def _find(tx: Transaction, chat_id: str | None, folder: str | None) -> tuple[Chat, Launch | None]:
    """The chat to open, and the launch of its latest turn if it has had one."""
    if chat_id is not None:
        check_name(chat_id, "chat id")
        found = chats.get(tx, chat_id) or Chat(chat_id)
    else:
        found = (chats.latest(tx, folder) if folder else None) or Chat(token_hex(4))
    newest = (launches.load(tx, found.run_id(turn)) for turn in (found.turns + 1, found.turns))
    launch = next(filter(None, newest), None)
    if launch and launch.chat != found.id:
        raise UsageError(f"Other runs have the ids that chat {found.id!r} needs. Use another --id.")
    # A turn that failed or was interrupted can outlast its chat.
    if not chats.get(tx, found.id) and (launch or runs.was_pruned(tx, found.run_id(1))):
        raise UsageError(f"Chat {found.id!r} was pruned. Use another --id.")
    return found, launch
