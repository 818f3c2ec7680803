"""The turns of a chat."""

import asyncio
import json
import signal
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from pydantic_ai import RunContext
from pydantic_ai.capabilities import TRANSIENT_MODEL_ERRORS, AbstractCapability, AgentNode
from pydantic_ai.exceptions import ModelAuthenticationError
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter

from backstay.agent import notes
from backstay.agent.durable.steering import naming_stops
from backstay.cli import agents, answering, costs, execution
from backstay.cli import launch as launches
from backstay.cli.common import DONE, FAILED, STOPPED, USAGE, WAITING, complain, user_name
from backstay.cli.launch import Launch
from backstay.cli.progress import ChatProgress
from backstay.cli.prompt import Prompt
from backstay.core import errors
from backstay.core.money import Spend, format_usd
from backstay.core.requests import AlreadyDecided, Decision, RunPaused
from backstay.core.text import one_line, well_formed
from backstay.store import Store, chats, ledger, requests, runs
from backstay.store.chats import Chat
from backstay.store.database import Transaction

_KEYS = "Enter sends, Alt-Enter starts a new line, Ctrl-C interrupts a turn, Ctrl-D leaves."
_REFUSALS = (errors.RunBusy, errors.RunDeposed, errors.RunMismatch, errors.StoreError)


class _Leave(Exception):
    """The turn stays open, and going on with the chat resumes it."""

    def __init__(self, reason: str, code: int, add: str = "") -> None:
        super().__init__(reason)
        self.code, self.add = code, add


class _Reached(AbstractCapability[Any]):
    """The history of a run, however that ends."""

    messages: Sequence[ModelMessage] = ()
    checkpointed = ()

    def for_subagent(self, ctx: RunContext[Any]) -> None:
        return None

    async def before_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]"
    ) -> "AgentNode[Any]":
        self.messages = ctx.messages  # the run goes on adding to this list
        return node


def converse(
    chat: Chat, launch: Launch, store: Store, first: str | None, *, name_store: bool
) -> int:
    conversation, code, add = _Conversation(chat, launch, store, name_store), DONE, ""
    try:
        asyncio.run(conversation.hold(first))
    except _Leave as leave:
        complain(str(leave))
        code, add = leave.code, leave.add
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    if store.read_sync(chats.get, chat.id):
        command = launches.chat_command(chat.id, store, name_store=name_store)
        complain(f"To go on: {command} {add}".rstrip())
    return code


class _Conversation:
    def __init__(self, chat: Chat, launch: Launch, store: Store, name_store: bool) -> None:
        self._chat, self._store, self._name_store = chat, store, name_store
        self._prompt = Prompt()
        self._prepared = agents.prepare(launch, store, self._prompt)
        self._is_shown = sys.stdout.isatty()
        self._editor = _editor() if self._is_shown and sys.stdin.isatty() else None

    async def hold(self, first: str | None) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        async with AsyncExitStack() as stack:
            for toolset in self._prepared.toolsets:  # a server keeps its state between turns
                await stack.enter_async_context(toolset)
            self._greet()
            if cut_off := self._store.read_sync(launches.load, self._run_id):
                self._note(f"Going on with: {one_line(cut_off.task, 200)}")
                await self._turn(cut_off.task, is_resumed=True)
            message = first or await self._listen()
            while message is not None and message.strip() not in ("/exit", "/quit"):
                if text := well_formed(message).replace("\r\n", "\n").strip():
                    await self._turn(text, is_resumed=False)
                message = await self._listen()

    @property
    def _run_id(self) -> str:
        return self._chat.run_id(self._chat.turns + 1)

    async def _listen(self) -> str | None:
        if self._editor is None:
            return sys.stdin.buffer.readline().decode("utf-8-sig", "replace") or None
        while True:
            try:
                return await self._editor.prompt_async()
            except KeyboardInterrupt:
                self._note("Ctrl-D leaves.")
            except EOFError:
                return None

    async def _turn(self, text: str, *, is_resumed: bool) -> None:
        prepared, run_id = self._prepared, self._run_id
        task, always = prepared.masker.mask(text), sorted(self._prompt.always)
        prepared.launch = replace(prepared.launch, task=task, always=always)
        await self._store.write(_begin, self._chat, run_id, prepared.launch)
        progress = self._progress(self._spent().priced_usd)
        if progress:
            self._prompt.hush = progress.hushed
        history = ModelMessagesTypeAdapter.validate_json(self._chat.history)
        reached = _Reached()
        received: list[int] = []

        attempt = execution.attempt(
            prepared,
            run_id,
            progress,
            received,
            message_history=history,
            conversation_id=self._chat.id,
            capabilities=[*prepared.options["capabilities"], reached],
        )
        try:
            with naming_stops():
                history = (await asyncio.create_task(attempt)).all_messages()
        except asyncio.CancelledError:
            # Until its replay has caught up, a turn knows less than its journal does.
            if received != [signal.SIGINT] or not progress or (is_resumed and not progress.is_live):
                raise _Leave("Interrupted.", 128 + (received or [signal.SIGINT])[0]) from None
            self._note("Interrupted.", "yellow")
            history = list(reached.messages) or history
        except Exception as error:
            self._leave_if_resumable(error)
            self._note(execution.explain(error), "red")
            history = _without_blocked(list(reached.messages), error) or history
        else:
            self._show_answer(run_id, already_shown=bool(progress and progress.showed_answer))
        dumped = ModelMessagesTypeAdapter.dump_json(history)
        self._chat = await self._store.write(_end, self._chat, run_id, dumped)
        if self._is_shown:
            self._note(f"{self._standing(progress)}\n")

    def _leave_if_resumable(self, error: Exception) -> None:
        """Where the cause lies outside the conversation, the turn's work is kept for later."""
        reason = execution.explain(error)
        if isinstance(error, _REFUSALS):
            raise error
        if isinstance(error, RunPaused):
            pending = self._store.read_sync(requests.pending, self._run_id)
            listing = answering.listing(pending, self._store, name_store=self._name_store)
            raise _Leave(f"{listing}\n\n{reason}", WAITING)
        if isinstance(error, errors.BudgetExceeded):
            raise _Leave(reason, STOPPED, "--budget MORE")
        if isinstance(error, errors.UnpricedModel):
            raise _Leave(reason.partition(" Declare")[0], USAGE, "--price IN,OUT")
        if isinstance(error, (ModelAuthenticationError, *TRANSIENT_MODEL_ERRORS)):
            raise _Leave(reason, FAILED)

    def _greet(self) -> None:
        if not self._is_shown:
            return
        launch, chat = self._prepared.launch, self._chat
        self._note(
            f"Chat {chat.id} in {launch.folder}" + f" with {launch.model}" * bool(launch.model)
        )
        self._note(f"{_KEYS}\n")
        if chat.turns and (last := self._store.read_sync(launches.load, chat.run_id(chat.turns))):
            self._note(f"> {one_line(last.task, 200)}\n", "bold")
            self._show_answer(chat.run_id(chat.turns), already_shown=False)
            self._note(f"{self._standing(None)}\n")

    def _show_answer(self, run_id: str, *, already_shown: bool) -> None:
        outcome = self._store.read_sync(runs.detail, run_id, "outcome") or {}
        output = outcome.get("output")
        if output is None or (already_shown and isinstance(output, str)):
            return
        text = output if isinstance(output, str) else json.dumps(output, indent=2)
        if progress := self._progress():
            progress.show_text(text if isinstance(output, str) else f"```json\n{text}\n```")
        else:
            print(text, flush=True)

    def _standing(self, progress: ChatProgress | None) -> str:
        turns, budget = self._chat.turns, self._prepared.launch.budget
        cost = costs.describe(self._spent())
        cap = [f"budget {format_usd(Decimal(budget))}"] if budget else []
        context = [progress.context] if progress and progress.context else []
        return " · ".join([f"{turns} turn{'s' * (turns != 1)}", f"cost {cost}", *cap, *context])

    def _spent(self) -> Spend:
        return self._store.read_sync(_spent, self._chat)

    def _progress(self, spent_before: Decimal = Decimal(0)) -> ChatProgress | None:
        if not self._is_shown:
            return None
        folder = self._prepared.launch.folder
        return ChatProgress(self._run_id, self._store, folder, spent_before)

    def _note(self, text: str, style: str = "dim") -> None:
        if progress := self._progress():
            progress.note(text, style)
        else:
            complain(text)


def _without_blocked(messages: list[ModelMessage], error: Exception) -> list[ModelMessage]:
    """What a guard kept out stays out."""
    if not isinstance(error, errors.GuardBlocked):
        return messages
    return [] if error.stage == "input" else messages[: notes.unanswered_from(messages) - 1]


def _begin(tx: Transaction, chat: Chat, run_id: str, launch: Launch) -> None:
    chats.begin_turn(tx, chat, launch.folder)
    launches.register(tx, run_id, launch)


def _end(tx: Transaction, chat: Chat, run_id: str, history: bytes) -> Chat:
    for request in requests.pending(tx, run_id):
        with suppress(AlreadyDecided):
            requests.decide(tx, request.id, Decision("denied", user_name(), "The chat moved on."))
    return chats.end_turn(tx, chat, history)


def _spent(tx: Transaction, chat: Chat) -> Spend:
    ids = map(chat.run_id, range(1, chat.turns + 1))
    return Spend.total(s for id in ids for s in ledger.of_run(tx, id, id, "model").values())


def _editor() -> PromptSession[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession([("bold", "> ")], key_bindings=keys, prompt_continuation="  ")
