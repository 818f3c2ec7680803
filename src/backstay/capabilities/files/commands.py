"""The `execute` tool, and the one way in which a run's commands are run and reported."""

import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any
from weakref import WeakSet

import anyio
from pydantic import Field
from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.workspaces import (
    CommandResult,
    SupportsCommands,
    WorkspaceOutputLimitError,
    WorkspaceTimeoutError,
)

from backstay.capabilities.approvals.handler import ASKS_WITH, can_ask
from backstay.capabilities.backends.local import LocalBackend
from backstay.capabilities.files.change_log import logging_command
from backstay.capabilities.files.paths import OnThisMachine, backend_of, explaining_errors
from backstay.capabilities.shell.sandbox import level_for, shortfall
from backstay.capabilities.shell.session import (
    CommandCall,
    ShellSession,
    current_call,
    current_session,
    in_shell,
)
from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.terminal_text import last_frame
from backstay.core.text import one_line, well_formed
from backstay.runtime.context_vars import bound
from backstay.runtime.run import Run
from backstay.store import runs, scans

Seconds = Annotated[float, Field(gt=0, le=limits.MAX_COMMAND_SECONDS)]

OUTSIDE = "ask_outside"

_SEARCHED_CHARS = 20_000
_NOT_WRITABLE = r"read-only file system|EROFS|resource busy|could not (?:lock|write) config"
_NOT_ALLOWED = r"permission denied|operation not permitted|EACCES|EPERM"
_NO_NETWORK = (
    r"network is unreachable|name resolution|resolve host|name or service not known|dial tcp"
    r"|ENETUNREACH|EAI_AGAIN|\bENOTFOUND|ECONNREFUSED|connection refused|(?:n.t|not|to) connect"
    r"|ProxyError|(?-i:ConnectionError|ConnectError|URLError)"
)
_PATH = re.compile(r"""(?<![\w.:/-])(?:~|\$HOME)?/[^\s'"`:;&|<>()]+""")
_LEVEL_NAMES = {"bubblewrap": "bubblewrap", "landlock": "Landlock"}

_warned: WeakSet[LocalBackend] = WeakSet()


@dataclass(frozen=True)
class CommandOutcome:
    """A command's output, and how it ended."""

    ending: str
    exit_code: int | None = None
    """None if it was killed."""
    is_flood: bool = False
    """Whether it was killed for printing too much."""
    output: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.output, f"[{self.ending}]")))


@dataclass
class RunCommands:
    """The state of the commands of a top-level run and its sub-agents."""

    session: ShellSession | None = None
    unseen: set[tuple[str | None, str | None]] = field(default_factory=set)
    """The run and id of each call that was approved by a rule, and not by a person."""

    @classmethod
    def of(cls, ctx: RunContext[Any]) -> "RunCommands":
        return Run.of(ctx).root.state(cls)


async def execute(
    ctx: RunContext[Any],
    command: str,
    timeout: Seconds = limits.COMMAND_SECONDS,
    ask_outside: bool = False,
) -> str:
    """Run a bash command in the working folder. Each call has a new shell, and no input. End a
    server's command with & to keep it running.

    Args:
        timeout: Seconds until the command is killed.
        ask_outside: Wait for a person to let it run outside the sandbox. A last resort.
    """
    if "\0" in command or well_formed(command) != command:
        raise ToolFailed("A command cannot contain NUL or broken Unicode.")
    is_unseen = (ctx.run_id, ctx.tool_call_id) in RunCommands.of(ctx).unseen
    is_approved = ctx.tool_call_approved and not is_unseen
    if ask_outside and not is_approved and _is_confined(ctx):
        raise ToolFailed("Nobody can be asked in this run to lift the sandbox. Nothing was run.")
    with explaining_errors(one_line(command, 80)):
        return (await run_command(ctx, command, timeout=timeout, is_approved=is_approved)).text


async def offer(ctx: RunContext[Any], tool: ToolDefinition) -> ToolDefinition | None:
    """Offer `execute` if the workspace runs commands, with `ask_outside` if it can be granted."""
    if ctx.workspace.read_only or not isinstance(backend_of(ctx.workspace), SupportsCommands):
        return None
    if _is_confined(ctx) and can_ask(Run.of(ctx)):
        return replace(tool, metadata={**(tool.metadata or {}), ASKS_WITH: OUTSIDE})
    schema = tool.parameters_json_schema
    others = {name: it for name, it in schema["properties"].items() if name != OUTSIDE}
    return replace(tool, parameters_json_schema={**schema, "properties": others})


async def run_command(
    ctx: RunContext[Any],
    command: str,
    *,
    timeout: float,
    backend: LocalBackend | None = None,
    is_approved: bool = False,
) -> CommandOutcome:
    """Run a command in the run's workspace, or in `backend`, even if the model may run none.

    Args:
        is_approved: A person has looked at it, so it is not confined.
    """
    call = CommandCall(is_approved)
    async with command_scope(ctx), logging_command(ctx, timeout, lambda: _has_jobs(ctx)):
        try:
            with bound(current_call, call):
                done = await _start(ctx, command, timeout, backend)
            streams = done.stdout, done.stderr
            outcome = CommandOutcome(f"Exit code {done.exit_code}", done.exit_code)
        except WorkspaceTimeoutError as cut:
            streams = cut.stdout, cut.stderr
            outcome = CommandOutcome(f"Timed out after {timeout:g} s, and was killed")
        except WorkspaceOutputLimitError as cut:
            streams = cut.stdout, cut.stderr
            said = f"Killed for printing over {cut.limit:,} bytes; send such output to a file"
            outcome = CommandOutcome(said, is_flood=True)
    stdout, stderr = await asyncio.to_thread(lambda: [last_frame(each) for each in streams])
    if call.undone:
        await _report_undone(Run.of(ctx), call)
        call.notices.append(f"The sandbox undid changes to {one_line(', '.join(call.undone), 300)}")
    tails = f"{stdout[-_SEARCHED_CHARS:]}\n{stderr[-_SEARCHED_CHARS:]}"
    if cause := next(_likely_causes(call, command, tails, outcome.exit_code), None):
        way = f"call again with {OUTSIDE}" if can_ask(Run.of(ctx)) else "say so in your answer"
        call.notices.append(f"The sandbox may be the cause: {cause}. If you need that, {way}")
    parts = [stdout, stderr and f"[stderr]\n{stderr}", *(f"[{it}]" for it in call.notices)]
    return replace(outcome, output=well_formed("\n".join(p.removesuffix("\n") for p in parts if p)))


@asynccontextmanager
async def command_scope(ctx: RunContext[Any]) -> AsyncIterator[None]:
    """Hold the run's shell session open. Background jobs end with the outermost such scope."""
    shared, root = RunCommands.of(ctx), Run.of(ctx).root
    if shared.session:
        with bound(current_session, shared.session):
            yield
        return
    store = root.journal.store if root.is_durable else None
    shared.session = session = ShellSession(digest([store.name, root.id])[:12] if store else None)
    is_done = False
    try:
        if store and session.was_cut_off:
            watches = await store.read(scans.of_run, root.id)
            until = max((it.until for it in watches if it.step == watches[-1].step), default=0)
            await _report_undone(root, await asyncio.to_thread(session.recover, until))
        with bound(current_session, session):
            yield
        is_done = True
    finally:
        shared.session = None
        close = partial(session.close, keep_temp=not is_done)
        if session.is_used:  # the thread goes on if this task is cancelled
            with anyio.CancelScope(shield=True):
                await asyncio.shield(asyncio.to_thread(close))
        else:
            close()


async def report_sandbox(ctx: RunContext[Any], checks_in: LocalBackend | None = None) -> None:
    """Log how the run's commands are confined, and warn if they are less so than they should be.

    Args:
        checks_in: The folder of a check's command, in a run whose model may run none.
    """
    backend, run = checks_in or backend_of(ctx.workspace), Run.of(ctx)
    is_local = isinstance(backend, OnThisMachine)
    if not (is_local and (checks_in or isinstance(backend, SupportsCommands))):
        return
    if run.parent or run.journal.is_finished:
        return
    facts: dict[str, Any] = {"level": "off", "text": "Commands are not confined by Backstay."}
    if isinstance(backend, LocalBackend) and (sandbox := backend.sandbox):
        root, writable = str(backend.root), [well_formed(str(path)) for path in sandbox.writable]
        level, warning = level_for(root), well_formed(shortfall(sandbox, root) or "")
        if warning and backend not in _warned:
            _warned.add(backend)
            logging.getLogger("backstay").warning("%s", warning)
        network = "with" if sandbox.network else "without"
        text = (
            f"Commands are confined by {_LEVEL_NAMES.get(level)}, {network} "
            f"the network{', and may write in ' * bool(writable)}{', '.join(writable)}. "
        )
        text = (text * (level != "none") + warning).strip()
        facts = {"level": level, "text": text, "network": sandbox.network, "writable": writable}
    known = await run.store.read_inline(runs.sandbox_of, run.id) if run.is_durable else None
    if not known or known["text"] != facts["text"]:
        await run.report("sandbox", **facts, step=run.journal.answered_steps)


def _has_jobs(ctx: RunContext[Any]) -> bool:
    """Whether a background job of the run, or of one of its sub-agents, is alive."""
    return bool((session := RunCommands.of(ctx).session) and session.has_jobs)


async def _report_undone(run: Run, call: CommandCall) -> None:
    if call.undone:
        await run.report("undone", paths=list(map(well_formed, call.undone)), kept_in=call.kept_in)


async def _start(
    ctx: RunContext[Any], command: str, timeout: float, backend: LocalBackend | None
) -> CommandResult:
    workspace, own = ctx.workspace, backend or backend_of(ctx.workspace)
    if isinstance(own, LocalBackend) and (backend or not isinstance(own, SupportsCommands)):
        return await own.run_own(command, shell=True, timeout=timeout)
    if isinstance(own, LocalBackend) or workspace.platform == "windows":
        return await workspace.run(command, shell=True, timeout=timeout)
    return await workspace.run(in_shell(command), timeout=timeout)


def _is_confined(ctx: RunContext[Any]) -> bool:
    backend = backend_of(ctx.workspace)
    if not (isinstance(backend, LocalBackend) and backend.sandbox):
        return False
    return level_for(str(backend.root)) != "none"


def _likely_causes(call: CommandCall, command: str, output: str, code: int | None) -> Iterator[str]:
    if (rules := call.rules) is None:
        return
    # A line with several commands can end well although one of them has failed.
    output = output if code != 0 or re.search(r"[|;&\n]", command) else ""
    for typed in _PATH.findall(f"{command[:_SEARCHED_CHARS]} {output}")[:100]:
        path = os.path.normpath(os.path.expanduser(typed.replace("$HOME", "~"))).replace("//", "/")
        is_hidden = rules.access(path) == "none" and path.count("/") > 1
        if is_hidden and os.path.exists(path):
            yield f"it hides {one_line(path, 200)}"
    if call.undone:
        yield "git's hooks and config are read-only"
    if "gpg failed to sign" in output:
        yield "it hides the keys that sign commits"
    is_landlock = call.level == "landlock"
    writes = "it lets commands write only in the working folder and $TMPDIR, and not git's config"
    if not rules.network and re.search(_NO_NETWORK, output, re.IGNORECASE):
        yield "it has no network"
    if re.search(_NOT_WRITABLE, output, re.IGNORECASE):
        yield writes
    if is_landlock and code != 126 and re.search(_NOT_ALLOWED, output, re.IGNORECASE):
        yield writes + ", and has no network" * (not rules.network)
