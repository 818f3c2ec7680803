"""How a run was started. It is stored with the run, which is why `resume` needs only an id."""

import os
from dataclasses import asdict, dataclass, field, replace

from backstay.cli.exits import UsageError
from backstay.core import limits
from backstay.core.command_patterns import denied, unallowed
from backstay.core.errors import UnknownRun
from backstay.store import batches, journal, runs
from backstay.store import launches as stored
from backstay.store.database import Transaction
from backstay.store.launches import driver as driver

CHAT_ACCOUNT = "chat "
"""The prefix of a chat's account. `--budget` sets the cap of no other account."""
_SEARCHED_RUNS = 1_000


@dataclass(frozen=True)
class Launch:
    """The task and options that a run was started with."""

    task: str
    folder: str
    model: str | None = None
    spec: str | None = None
    """The text of the spec file, which may change or move before the run is resumed."""
    spec_file: str = "the spec"
    """Its name, for messages."""
    agent: str | None = None
    import_from: str = field(default_factory=os.getcwd)
    allow: list[str] = field(default_factory=list)
    allow_all: bool = False
    deny: list[str] = field(default_factory=list)
    sandbox: bool | None = None
    """True allows any command, confined. False confines none. None confines where it can."""
    network: bool = False
    writable: list[str] = field(default_factory=list)
    env: list[str] = field(default_factory=list)
    """The names of variables for commands. Their values may be secret, so are not stored."""
    reveal: list[str] = field(default_factory=list)
    ask: bool = True
    review: bool = False
    origin: str | None = None
    """For a run in a worktree of its own, the folder that it was started for."""
    always: list[str] = field(default_factory=list)
    """What a person has answered with "always"."""
    verify: str | None = None
    """The command that has to pass. Like `spec`, it is stored encrypted if it holds a secret."""
    verify_retries: int = limits.CHECK_RETRIES
    verify_timeout: float = limits.CHECK_SECONDS
    timeout: float | None = None
    budget: str | None = None
    price: list[str] | None = None
    """USD per million tokens of input and of output."""
    context_window: int | None = None
    endpoints: dict[str, str] = field(default_factory=dict)
    mcp: dict[str, str | None] = field(default_factory=dict)
    """The path of each `mcpServers` file and, once it has been read, its digest."""
    waits: bool = False
    detach: bool = False
    notify: list[str] = field(default_factory=list)
    """URLs to subscribe to the run. They are secrets, so are not stored with the launch."""
    chat: str | None = None
    """The chat that the run is a turn of."""
    after: str | None = None
    """The finished run that this one, or its chat, goes on from."""

    def __post_init__(self) -> None:
        if self.review and (self.allow or self.allows_any):
            raise UsageError("Commands would change the folder, so --review cannot allow any.")
        if self.review and self.verify:
            raise UsageError("--review leaves the folder alone, so --verify has nothing to check.")

    def with_bounds_of(self, known: "Launch") -> "Launch":
        """Start from an existing run's caps and check, so that leaving an option out drops none."""
        bounds = ("budget", "timeout", "verify", "verify_retries", "verify_timeout")
        return replace(self, **{name: getattr(known, name) for name in bounds})

    @property
    def allows_any(self) -> bool:
        return self.allow_all or bool(self.sandbox)

    @property
    def may_run_commands(self) -> bool:
        return self.ask or self.allows_any or bool(self.allow)

    def allows(self, command: str) -> bool:
        return self.unallowed_part(command) is None and denied(command, self.deny) is None

    def unallowed_part(self, command: str) -> str | None:
        if self.allows_any or command.strip() == self.verify:  # the check runs anyway
            return None
        return unallowed(command, self.allow, self.folder, os.path.realpath)


def register(tx: Transaction, run_id: str, launch: Launch) -> None:
    """Create a run with this launch, or check that the launch fits the existing run."""
    if launch.after and not launch.chat:
        from backstay.workspace import forking

        if forking.follow_up(tx, launch.after, run_id, launch.task):
            save(tx, run_id, launch)
    runs.create(tx, run_id)  # its task is set by its driver, which knows what to mask
    known = load(tx, run_id)
    if known is None and runs.get(tx, run_id).status == "new":
        save(tx, run_id, launch)
    elif known and known.task != launch.task:
        raise runs.mismatch(run_id)
    elif known and known.origin and not launch.origin:
        raise UsageError(f"Run {run_id!r} began with --worktree. Go on so, or use a new id.")
    elif known and known.folder != launch.folder:
        raise UsageError(f"Run {run_id!r} works in {known.folder}. Use that --dir, or a new id.")
    elif known and known.review != launch.review:
        began = "with" if known.review else "without"
        raise UsageError(f"Run {run_id!r} began {began} --review. Go on so, or use a new id.")


def save(tx: Transaction, run_id: str, launch: Launch) -> None:
    stored.save(tx, run_id, asdict(launch))


def load(tx: Transaction, run_id: str) -> Launch | None:
    fields = stored.load(tx, run_id)
    return Launch(**fields) if fields else None


def load_own(tx: Transaction, run_id: str) -> Launch:
    """Load a launch that this user has signed. Anyone who writes to the store can forge one."""
    if not stored.is_own(tx, run_id):
        raise UsageError(
            f"The options of run {run_id!r} were not set by this user on this machine. If you "
            "trust them, use `backstay resume`."
        )
    return Launch(**stored.load(tx, run_id))


def for_follow_up(tx: Transaction, run_id: str, folder: str | None, *, has_agent: bool) -> Launch:
    """The launch that `--after` begins from: the finished run's. Another `folder` is refused."""
    from backstay.workspace import forking

    forking.finished(tx, run_id)
    if (launch := load(tx, run_id)) is None:
        place = journal.place(tx, run_id)
        if not has_agent:
            raise UsageError(f"Run {run_id!r} was started from Python, so give its --agent.")
        if place and not place.is_folder:
            raise UsageError(f"Run {run_id!r} had no folder. Go on from it in its program.")
        launch = Launch("", place.id if place else folder or os.path.realpath("."))
    if folder not in (None, own := launch.origin or launch.folder):
        raise UsageError(f"Run {run_id!r} worked in {own}. Go on there, with no --dir.")
    return replace(launch, folder=own, always=[], chat=None, after=run_id)


def find_run(tx: Transaction, run_id: str | None) -> runs.RunRow:
    """The run with this id, or else the latest that was launched in the current folder."""
    if run_id is not None:
        try:
            return runs.get(tx, run_id)
        except UnknownRun:
            if not batches.exists(tx, run_id):
                raise
        raise UsageError(
            f"{run_id!r} is a batch, whose rows are runs such as {batches.run_id(run_id, 1)!r}. "
            "To go on with it, give its `backstay batch` command again."
        )
    here = os.path.realpath(".")
    for run in runs.recent(tx, _SEARCHED_RUNS):
        if (launch := load(tx, run.id)) and here in (launch.folder, launch.origin):
            return run
    raise UsageError(f"No recent run worked in {here}. Give an ID: `backstay runs` lists them.")
