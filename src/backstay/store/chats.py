"""`backstay chat`: each turn is a run, and the history so far is kept between them."""

from dataclasses import dataclass

from backstay.core.codec import compress, decompress, digest
from backstay.core.errors import RunDeposed
from backstay.store.database import Transaction


@dataclass(frozen=True)
class Chat:
    """A terminal chat: its id, and its history after its finished turns."""

    id: str
    turns: int = 0
    """How many turns have ended. If the next was begun and cut off, its run exists too."""
    history: bytes = b"[]"

    def run_id(self, turn: int) -> str:
        return f"{self.id}.{turn}"


def get(tx: Transaction, chat_id: str) -> Chat | None:
    row = tx.row("SELECT turns, history FROM backstay_terminal_chats WHERE id = ?", chat_id)
    return None if row is None else Chat(chat_id, row[0], decompress(row[1]))


def latest(tx: Transaction, folder: str) -> Chat | None:
    chat_id = tx.value(
        "SELECT id FROM backstay_terminal_chats WHERE folder = ? ORDER BY updated_at DESC LIMIT 1",
        digest(folder),
    )
    return None if chat_id is None else get(tx, chat_id)


def begin_turn(tx: Transaction, chat: Chat, folder: str) -> None:
    tx.execute(
        "INSERT INTO backstay_terminal_chats VALUES (?, ?, 0, ?, {now}) ON CONFLICT DO NOTHING",
        *(chat.id, digest(folder), compress(chat.history)),
    )
    _check_current(tx, chat)


def end_turn(tx: Transaction, chat: Chat, history: bytes) -> Chat:
    _check_current(tx, chat)
    tx.execute(
        "UPDATE backstay_terminal_chats SET turns = turns + 1, history = ? WHERE id = ?",
        *(compress(history), chat.id),
    )
    return Chat(chat.id, chat.turns + 1, history)


def drop_after(tx: Transaction, pruned_run: str) -> str | None:
    """Remove a chat whose latest turn was pruned, as it cannot go on. Returns its id."""
    chat_id = pruned_run.rpartition(".")[0]
    turns = tx.value("SELECT turns FROM backstay_terminal_chats WHERE id = ? {for_update}", chat_id)
    if turns is None:
        return None
    latest = [Chat(chat_id).run_id(turn) for turn in (turns, turns + 1)]
    if tx.row("SELECT 1 FROM backstay_runs WHERE id IN (?, ?)", *latest):
        return None
    tx.execute("DELETE FROM backstay_terminal_chats WHERE id = ?", chat_id)
    return chat_id


def _check_current(tx: Transaction, chat: Chat) -> None:
    touch = "UPDATE backstay_terminal_chats SET updated_at = {now} WHERE id = ? AND turns = ?"
    if not tx.changed(touch, chat.id, chat.turns):
        raise RunDeposed(
            f"Chat {chat.id!r} has gone on in another process, or was pruned. Open it again."
        )
