"""How a run was started. It is stored with the run, which is why `resume` needs only an id."""

import os
import shlex
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from backstay.cli.common import UsageError
from backstay.core import limits
from backstay.core.commands import is_allowed
from backstay.core.text import TextFile, well_formed
from backstay.store import Store, runs
from backstay.store.database import Transaction

_MODEL_FOR_KEY = {
    "ANTHROPIC_API_KEY": "anthropic:claude-sonnet-4-6",
    "OPENAI_API_KEY": "openai:gpt-6.2-sol",
    "OPENROUTER_API_KEY": "openrouter:anthropic/claude-sonnet-4.6",
}
# Other servers mostly speak only Chat Completions, over which OpenAI's newest models have no tools.
_COMPATIBLE_MODEL = "openai-chat:gpt-5.5"
_ENDPOINTS = ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "OLLAMA_BASE_URL")
_NO_MODEL = """\
No model was given, and no provider key is set. Do one of these:
  set ANTHROPIC_API_KEY, OPENAI_API_KEY or OPENROUTER_API_KEY
  for a local OpenAI-compatible server, set OPENAI_BASE_URL=http://localhost:8000/v1
    and pass --model openai-chat:NAME
  try `backstay demo`, which needs no key"""


@dataclass(frozen=True)
class Launch:
    task: str
    folder: str
    model: str | None = None
    spec: str | None = None
    """The text of the spec file, which may change or move before the run is resumed."""
    agent: str | None = None
    import_from: str = field(default_factory=os.getcwd)
    allow: list[str] = field(default_factory=list)
    allow_all: bool = False
    reveal: list[str] = field(default_factory=list)
    ask: bool = True
    review: bool = False
    always: list[str] = field(default_factory=list)
    """What a person has answered with "always"."""
    budget: str | None = None
    price: list[str] | None = None
    """USD per million tokens of input and of output."""
    endpoints: dict[str, str] = field(default_factory=dict)
    mcp: dict[str, str | None] = field(default_factory=dict)
    """The path of each `mcpServers` file and, once it has been read, its digest."""
    chat: str | None = None
    """The chat that the run is a turn of."""

    def __post_init__(self) -> None:
        if self.review and (self.allow or self.allow_all):
            raise UsageError("Commands would change the folder, so --review cannot allow any.")

    @property
    def may_run_commands(self) -> bool:
        return self.ask or self.allow_all or bool(self.allow)

    def allows(self, command: str) -> bool:
        return self.allow_all or is_allowed(command, self.allow)


def register(tx: Transaction, run_id: str, launch: Launch) -> None:
    """Make a new run known, or check that this launch is of the run that has the id."""
    runs.create(tx, run_id)  # its task is set by its driver, which knows what to mask
    known = load(tx, run_id)
    if known is None and runs.get(tx, run_id).status == "new":
        save(tx, run_id, launch)
    elif known and known.task != launch.task:
        raise runs.mismatch(run_id)
    elif known and known.folder != launch.folder:
        raise UsageError(f"Run {run_id!r} works in {known.folder}. Use that --dir, or a new id.")
    elif known and known.review != launch.review:
        began = "with" if known.review else "without"
        raise UsageError(f"Run {run_id!r} began {began} --review. Go on so, or use a new id.")


def save(tx: Transaction, run_id: str, launch: Launch) -> None:
    runs.set_detail(tx, run_id, "launch", asdict(launch))


def load(tx: Transaction, run_id: str) -> Launch | None:
    fields: dict[str, Any] | None = runs.detail(tx, run_id, "launch")
    return Launch(**fields) if fields else None


def chat_command(chat_id: str, store: Store, *, name_store: bool) -> str:
    options = ["--store", store.name] if name_store else []
    return shlex.join(["backstay", "chat", "--continue", "--id", chat_id, *options])


def default_model() -> str:
    if model := os.environ.get("BACKSTAY_MODEL"):
        return model
    for key, model in _MODEL_FOR_KEY.items():
        if os.environ.get(key):
            is_compatible = key == "OPENAI_API_KEY" and os.environ.get("OPENAI_BASE_URL")
            return _COMPATIBLE_MODEL if is_compatible else model
    raise UsageError(_NO_MODEL)


def current_endpoints() -> dict[str, str]:
    """Where models are reached, so that a resumed run does not turn to a different server."""
    return {name: url for name in _ENDPOINTS if (url := os.environ.get(name)) and "@" not in url}


def read_task(argument: str | None, file: Path | None) -> str:
    if argument is not None and file is not None:
        raise UsageError("Give the task as an argument or with --file, not both.")
    if file is not None:
        task = read_text(file)
    elif argument == "-" or (argument is None and not sys.stdin.isatty()):
        task = _decode(sys.stdin.buffer, "Standard input")
    else:
        task = well_formed(argument or "")
    if not task.strip():
        raise UsageError("Give a task: as an argument, with --file, or on standard input.")
    return task.replace("\r\n", "\n").strip()


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return _decode(file, str(path))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error


def _decode(source: BinaryIO, name: str) -> str:
    data = source.read(limits.TASK_BYTES + 1)
    if len(data) > limits.TASK_BYTES:
        raise UsageError(f"{name} is over the limit of {limits.TASK_BYTES:,} bytes.")
    file = TextFile.decode(data)
    if file is None:
        raise UsageError(f"{name} is not text. Save it as UTF-8.")
    return file.text
