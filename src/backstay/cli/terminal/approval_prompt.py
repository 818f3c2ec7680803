"""Asking about a request on the terminal."""

import asyncio
import os
import sys
import termios
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from backstay.cli.exits import UsageError
from backstay.cli.inputs import user_name
from backstay.cli.terminal.output import complain
from backstay.cli.terminal.request_view import command_of, describe, edited
from backstay.core.rejections import InvalidInput
from backstay.core.requests import Decision, Request, checked

_LINE_BYTES = 65_536


class ApprovalPrompt:
    """A handler for `Approvals`. Without a terminal it only approves what is in `always`."""

    def __init__(self) -> None:
        self.suspend_output: Callable[[], AbstractContextManager[object]] = nullcontext
        self.always: set[str] = set()
        self._turn = asyncio.Lock()

    async def __call__(self, request: Request) -> Decision | None:
        async with self._turn:  # sub-agents ask side by side
            if request.kind == "approval" and _scope(request) in self.always:
                return Decision("approved", user_name(), "Always allowed in this run.")
            if not _on_terminal():
                return None
            with self.suspend_output():
                complain(f"\n{describe(request)}")
                try:
                    return await self._ask_until_valid(request)
                except EOFError:
                    complain("")
                    return None
                except asyncio.CancelledError:
                    complain("\nNo longer waiting for an answer here.")
                    raise

    async def _ask_until_valid(self, request: Request) -> Decision:
        ask = self._approval if request.kind == "approval" else self._question
        while True:
            try:
                if decision := await ask(request):
                    return checked(request, decision)
            except (UsageError, InvalidInput) as error:
                complain(str(error))

    async def _question(self, request: Request) -> Decision | None:
        text = await _read("Your answer (Ctrl-D leaves it for later): ")
        return Decision("answered", user_name(), text) if text else None

    async def _approval(self, request: Request) -> Decision | None:
        what = "tool" if command_of(request) is None else "command"
        line = await _read(f"Allow? [o]nce, [a]lways this {what}, [n]o [reason], [e]dit, [l]ater: ")
        word, _, rest = line.partition(" ")
        match word.lower().rstrip(",.:"), rest:
            case ("n" | "no", _):
                return Decision("denied", user_name(), rest)
            case ("o" | "once" | "y" | "yes", ""):  # "yes, but not ..." is no plain yes
                return Decision("approved", user_name())
            case ("a" | "always", ""):
                self.always.add(_scope(request))
                return Decision("approved", user_name())
            case ("e" | "edit", ""):
                return await _edit(request)
            case ("l" | "later", ""):
                raise EOFError
        complain("Answer with one of these letters. Only n takes more words, as its reason.")
        return None


async def _edit(request: Request) -> Decision | None:
    if command_of(request) is not None:
        command = await _read("Run this instead: ")
        changes = [f"command={command}"] if command else []
    else:
        changes = []
        while change := await _read("NAME=VALUE, or nothing to finish: "):
            changes.append(change)
    return Decision("approved", user_name(), args=edited(request, changes)) if changes else None


def _scope(request: Request) -> str:
    command = command_of(request)
    return request.tool if command is None else f"{request.tool} {command}"


def _on_terminal() -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    try:  # a background job that reads its terminal is frozen
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:  # it is not this process's controlling terminal
        return True


async def _read(question: str) -> str:
    """A line from the terminal. Unlike `input`, this can be cancelled."""
    loop, terminal, ready = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Event()
    termios.tcflush(terminal, termios.TCIFLUSH)  # what was typed ahead is no answer to this
    print(question, end="", file=sys.stderr, flush=True)
    loop.add_reader(terminal, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(terminal)
    line = os.read(terminal, _LINE_BYTES)
    if not line.endswith(b"\n"):
        raise EOFError
    return line.decode(sys.stdin.encoding, "replace").strip()
