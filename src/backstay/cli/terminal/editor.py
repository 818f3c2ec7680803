"""Where a person writes the messages of a chat."""

import re
import sys
from collections.abc import Callable

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings

KEYS = "Enter sends, Alt-Enter adds a line, Ctrl-C interrupts, Ctrl-D leaves, /help."

_COMMAND = re.compile(r"/[a-z?]*")


class Editor:
    """A line editor on a terminal. From a pipe, each line is a message."""

    def __init__(
        self, note: Callable[[str], None], help: Callable[[], str], *, on_terminal: bool
    ) -> None:
        self._note, self._help = note, help
        self._session = _session() if on_terminal and sys.stdin.isatty() else None

    async def listen(self) -> str | None:
        """The next message, or None once the person leaves."""
        while (line := await self._read()) is not None and line.strip() not in ("/exit", "/quit"):
            if not (self._session and _COMMAND.fullmatch(word := line.rstrip())):
                return line
            if word != "/help":  # it would cost a request, and the model would only pretend
                self._note(f"There is no command {word}. To send that, put a space before it.")
            self._note(f"{self._help()}\n")
        return None

    async def _read(self) -> str | None:
        if self._session is None:
            return sys.stdin.buffer.readline().decode("utf-8-sig", "replace") or None
        while True:
            try:
                return await self._session.prompt_async()
            except KeyboardInterrupt:
                self._note("Ctrl-D leaves.")
            except EOFError:
                return None


def _session() -> PromptSession[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession([("bold", "> ")], key_bindings=keys, prompt_continuation="  ")
