"""The turns of a chat."""

import asyncio
import json
import signal
import sys
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from decimal import Decimal

from pydantic_ai.exceptions import ContentFilterError, OutputTokenLimitExceeded
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelResponse

from backstay.capabilities.durable.starts import Start
from backstay.cli import exits, launches
from backstay.cli.driving import agents, execution
from backstay.cli.inputs import user_name
from backstay.cli.launches import Launch
from backstay.cli.terminal import advice, request_view
from backstay.cli.terminal.approval_prompt import ApprovalPrompt
from backstay.cli.terminal.editor import KEYS, Editor
from backstay.cli.terminal.output import complain, format_spend
from backstay.cli.terminal.progress import ChatProgress
from backstay.cli.terminal.reporter import Exit, spent_by
from backstay.core import errors
from backstay.core.money import Spend, format_usd
from backstay.core.requests import AlreadyDecided, Decision
from backstay.core.text import counted, one_line, well_formed
from backstay.runtime import model_errors
from backstay.runtime.history import unanswered_from, without_last_input
from backstay.store import SqlStore, chats, requests, runs, schedule
from backstay.store.chats import Chat
from backstay.store.database import Transaction
from backstay.workspace import forking

_KEPT_OPEN = ("paused", "budget", "price", "key", "provider")
"""The causes that end the chat and keep its turn for later. Other errors end only the turn."""


class _LeaveChat(Exception):
    """Ends the chat with its turn unfinished. Continuing the chat resumes that turn."""

    def __init__(self, ending: Exit) -> None:
        self.ending = ending


def run_chat(chat: Chat, launch: Launch, store: SqlStore, first: str | None) -> int:
    loop, code, needs = _ChatLoop(chat, launch, store), exits.DONE, ""
    try:
        asyncio.run(loop.run(first))
        code = loop.code
    except _LeaveChat as leave:
        complain(leave.ending.reason)
        code, needs = leave.ending.code, leave.ending.needs
    except KeyboardInterrupt:
        code = exits.by_signal()
    if store.read_sync(chats.get, chat.id):
        complain(f"To go on: {advice.chat_command(chat.id, store)} {needs}".rstrip())
    return code


class _ChatLoop:
    """A chat's loop: read a message, run it as a turn, and save the history."""

    def __init__(self, chat: Chat, launch: Launch, store: SqlStore) -> None:
        self._chat, self._store = chat, store
        self._prompt = ApprovalPrompt()
        self._prepared = agents.prepare(launch, store, self._prompt)
        self.code = exits.DONE
        """The exit code of the latest turn."""
        self._is_shown = sys.stdout.isatty()
        self._editor = Editor(self._note, self._help, on_terminal=self._is_shown)

    async def run(self, first: str | None) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        async with AsyncExitStack() as stack:
            for toolset in self._prepared.toolsets:  # a server keeps its state between turns
                await stack.enter_async_context(toolset)
            self._greet()
            if cut_off := self._store.read_sync(launches.load, self._run_id):
                self._note(f"Going on with: {one_line(cut_off.task, 200)}")
                await self._turn(cut_off.task, is_resumed=True)
            message = first or await self._editor.listen()
            while message is not None:
                if text := well_formed(message).replace("\r\n", "\n").strip():
                    await self._turn(text, is_resumed=False)
                message = await self._editor.listen()

    @property
    def _run_id(self) -> str:
        return self._chat.run_id(self._chat.turns + 1)

    def _help(self) -> str:
        if not self._chat.turns:
            return KEYS
        last = self._chat.run_id(self._chat.turns)
        commands = (advice.command(verb, last, self._store) for verb in ("show", "diff", "undo"))
        return "\n  ".join(
            [f"{KEYS}\nEach turn is a run. For the last one, in a shell:", *commands]
        )

    async def _turn(self, text: str, *, is_resumed: bool) -> None:
        prepared, run_id = self._prepared, self._run_id
        task, always = prepared.masker.mask(text), sorted(self._prompt.always)
        prepared.launch = replace(prepared.launch, task=task, always=always)
        history = ModelMessagesTypeAdapter.validate_json(self._chat.history)
        start = Start(task, history, conversation_id=self._chat.id).stored(prepared.masker)
        await self._store.write(_begin, self._chat, run_id, prepared.launch, start)
        progress = self._progress(self._spent().priced_usd)
        if progress:
            self._prompt.suspend_output = progress.suspended
        signals: list[int] = []
        outcome = await execution.attempt(prepared, run_id, progress, signals, history)
        cause, ending = outcome.ending.cause, execution.exit_for(outcome, signals)
        self.code, reached = exits.DONE, list(outcome.messages)
        if outcome.result:
            self._show_answer(run_id, already_shown=bool(progress and progress.showed_answer))
        elif outcome.error is None:
            # Until its replay has caught up, a turn knows less than its journal does.
            if signals != [signal.SIGINT] or not progress or (is_resumed and not progress.is_live):
                raise _LeaveChat(ending)
            self._note("Interrupted.", "yellow")
        elif cause in ("taken", "refused", "store"):
            raise outcome.error
        elif cause in _KEPT_OPEN:
            if pending := await self._store.read(requests.pending, run_id):
                complain(request_view.listing(pending, self._store) + "\n")
            raise _LeaveChat(ending)
        else:
            self._note(ending.reason, "red")
            self.code, reached = ending.code, _without_refused(reached, outcome.error)
        history = reached or history
        dumped = ModelMessagesTypeAdapter.dump_json(history)
        self._chat = await self._store.write(_end, self._chat, run_id, dumped)
        if self._is_shown:
            self._note(f"{self._status_line(progress)}\n")

    def _greet(self) -> None:
        if not self._is_shown:
            return
        launch, chat = self._prepared.launch, self._chat
        self._note(
            f"Chat {chat.id} in {launch.folder}" + f" with {launch.model}" * bool(launch.model)
        )
        self._note(f"{KEYS}\n")
        if chat.turns and (last := self._store.read_sync(launches.load, chat.run_id(chat.turns))):
            self._note(f"> {one_line(last.task, 200)}\n", "bold")
            self._show_answer(chat.run_id(chat.turns), already_shown=False)
            self._note(f"{self._status_line(None)}\n")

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

    def _status_line(self, progress: ChatProgress | None) -> str:
        turns, budget = self._chat.turns, self._prepared.launch.budget
        cost = format_spend(self._spent())
        cap = [f"budget {format_usd(Decimal(budget))}"] if budget else []
        context = [progress.context] if progress and progress.context else []
        return " · ".join([counted(turns, "turn"), f"cost {cost}", *cap, *context])

    def _spent(self) -> Spend:
        return self._store.read_sync(
            spent_by, *map(self._chat.run_id, range(1, self._chat.turns + 1))
        )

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


def _without_refused(messages: list[ModelMessage], error: Exception) -> list[ModelMessage]:
    """Drop what a guard or the provider refused, or each later turn would fail alike."""
    is_unfinished = isinstance(error, ContentFilterError | OutputTokenLimitExceeded)
    if is_unfinished and messages and isinstance(messages[-1], ModelResponse):
        messages = messages[:-1]
    is_rejected = model_errors.is_overflow(error) or model_errors.is_rejection(error)
    if isinstance(error, ContentFilterError) or is_rejected:
        return without_last_input(messages, keep_prompts=False)
    if not isinstance(error, errors.GuardBlocked):
        return messages
    return [] if error.stage == "input" else messages[: unanswered_from(messages) - 1]


def _begin(
    tx: Transaction, chat: Chat, run_id: str, launch: Launch, start: tuple[object, object]
) -> None:
    if launch.after and not chats.get(tx, chat.id):
        forking.continue_conversation(tx, runs.lock(tx, launch.after), chat.id)
    chats.begin_turn(tx, chat, launch.folder)
    launches.register(tx, run_id, launch)
    schedule.keep_start(tx, run_id, *start)  # for a fork of this turn


def _end(tx: Transaction, chat: Chat, run_id: str, history: bytes) -> Chat:
    for request in requests.pending(tx, run_id):
        with suppress(AlreadyDecided):
            requests.decide(tx, request.id, Decision("denied", user_name(), "The chat moved on."))
    return chats.end_turn(tx, chat, history)
