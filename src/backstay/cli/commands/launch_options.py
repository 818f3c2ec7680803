"""The options of the commands that run an agent, and what they change in a launch."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click
from click.core import ParameterSource

from backstay.cli import launches, providers
from backstay.cli.commands.options import notify, number, together
from backstay.cli.exits import UsageError
from backstay.cli.inputs import read_text
from backstay.cli.launches import Launch
from backstay.core.command_patterns import check_pattern
from backstay.core.durations import parse_duration
from backstay.core.money import parse_usd
from backstay.store import SqlStore

price_option = click.option(
    "--price", metavar="IN,OUT", help="USD per million tokens, for a model of unknown price."
)
agent_options = together(
    click.option("--spec", metavar="FILE", type=Path, help="A pydantic-ai agent spec."),
    click.option("--agent", metavar="MODULE:NAME", help="Your own agent."),
)
start_options = together(
    click.option(
        "--dir",
        "folder",
        metavar="FOLDER",
        type=click.Path(exists=True, file_okay=False, resolve_path=True),
        default=".",
        help="The folder to work in. By default, this one.",
    ),
    click.option("--after", metavar="ID", help="Go on from this finished run, with its options."),
    agent_options,
)
resume_options = together(
    click.option(
        "--model",
        "-m",
        metavar="PROVIDER:NAME",
        help="Such as anthropic:claude-sonnet-5-6. A new run's default depends on your keys.",
    ),
    click.option("--budget", metavar="USD", help="A hard cap on the whole run, or the whole chat."),
    price_option,
    number("--context-window", 1_000, 10**8, None, "The model's window in tokens, if not its own."),
    click.option("--sandbox", is_flag=True, help="Allow any command, confined to the folder."),
    click.option(
        "--allow",
        metavar="PATTERN",
        multiple=True,
        help="Allow commands like this: 'pytest *'. Repeatable.",
    ),
    click.option("--allow-all", is_flag=True, help="Allow any command, confined where possible."),
    click.option(
        "--deny", metavar="PATTERN", multiple=True, help="Never run these: 'git push'. Repeatable."
    ),
    click.option("--network", is_flag=True, help="Let confined commands reach the network."),
    click.option(
        "--writable", metavar="DIR", multiple=True, help="Let confined commands write here too."
    ),
    click.option("--no-sandbox", is_flag=True, help="Do not confine commands."),
    click.option("--env", metavar="NAME", multiple=True, help="Pass this variable to commands."),
    click.option(
        "--reveal", metavar="TOOL", multiple=True, help="Give this tool the real values of secrets."
    ),
    click.option(
        "--mcp", metavar="FILE", multiple=True, help="Use the MCP servers in this mcpServers file."
    ),
)
unattended_options = together(
    click.option("--detach", is_flag=True, help="Return at once, and leave it running."),
    notify,
    click.option("--waits", is_flag=True, help="Let the model sleep, and wait for signals."),
    click.option("--verify", metavar="COMMAND", help="The run is done only if this passes."),
    number("--verify-retries", 0, 1_000, None, "How often a failure goes back to the model."),
    click.option("--verify-timeout", metavar="TIME", help="How long the check may take."),
    click.option("--timeout", metavar="TIME", help="Stop after working this long: 45m, 8h."),
    click.option(
        "--no-ask", is_flag=True, help="Never wait for a person: refuse what is not allowed."
    ),
    click.option(
        "--verbose", "-v", is_flag=True, help="When piped, write progress to standard error."
    ),
)


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    """The values of those options. One that a command lacks has its default."""

    model: str | None = None
    budget: str | None = None
    price: str | None = None
    context_window: int | None = None
    allow: Sequence[str] = ()
    allow_all: bool = False
    reveal: Sequence[str] = ()
    mcp: Sequence[str] = ()
    deny: Sequence[str] = ()
    sandbox: bool = False
    no_sandbox: bool = False
    network: bool = False
    writable: Sequence[str] = ()
    env: Sequence[str] = ()
    verify: str | None = None
    verify_retries: int | None = None
    verify_timeout: str | None = None
    timeout: str | None = None
    no_ask: bool = False
    detach: bool = False
    notify: Sequence[str] = ()
    waits: bool = False
    spec: Path | None = None
    agent: str | None = None

    def __bool__(self) -> bool:
        """Whether any option is given."""
        return self != LaunchOptions()

    def applied_to(self, launch: Launch) -> Launch:
        """A new or stored launch, with the options that are given now."""
        if self.spec and self.agent:
            raise UsageError("Give --spec or --agent, not both.")
        if self.sandbox and self.no_sandbox:
            raise UsageError("Give --sandbox or --no-sandbox, not both.")
        verify = launch.verify if self.verify is None else self.verify.strip() or None
        if launch.verify and not verify:
            raise UsageError("A run keeps its check. Give another, such as --verify true")
        if self.spec or self.agent:
            text = read_text(self.spec) if self.spec else None
            launch = replace(launch, spec=text, agent=self.agent, import_from=os.getcwd())
            launch = replace(launch, spec_file=str(self.spec or launch.spec_file))
        model = self.model or launch.model
        if not (model or launch.spec is not None or launch.agent):
            model = providers.default_model()  # now, so that a missing key is reported at once
        retries = launch.verify_retries if self.verify_retries is None else self.verify_retries
        is_same = model == launch.model
        return replace(
            launch,
            model=model,
            budget=launch.budget if self.budget is None else _usd(self.budget, "--budget"),
            price=_prices(self.price) or (launch.price if is_same else None),
            context_window=self.context_window or (launch.context_window if is_same else None),
            allow=[*launch.allow, *(_pattern(each, "--allow") for each in self.allow)],
            allow_all=self.allow_all or launch.allow_all,
            deny=[*launch.deny, *(_pattern(each, "--deny") for each in self.deny)],
            sandbox=self.sandbox if self.sandbox or self.no_sandbox else launch.sandbox,
            network=self.network or launch.network,
            writable=[*launch.writable, *map(_writable, self.writable)],
            env=[*launch.env, *map(_variable, self.env)],
            reveal=[*launch.reveal, *self.reveal],
            verify=verify,
            verify_retries=retries,
            verify_timeout=_seconds(self.verify_timeout, "--verify-timeout")
            or launch.verify_timeout,
            timeout=_seconds(self.timeout, "--timeout") or launch.timeout,
            ask=launch.ask and not self.no_ask,
            waits=self.waits or launch.waits,
            detach=self.detach,
            notify=list(self.notify),
            endpoints=launch.endpoints | providers.endpoints(),
            mcp={str(Path(path).expanduser().absolute()): None for path in self.mcp} or launch.mcp,
        )


def for_follow_up(store: SqlStore, after: str, folder: str, chosen: Mapping[str, object]) -> Launch:
    """The launch that `--after` begins from."""
    is_typed = click.get_current_context().get_parameter_source("folder") != ParameterSource.DEFAULT
    has_agent = bool(chosen["agent"] or chosen["spec"])
    return store.read_sync(
        launches.for_follow_up, after, folder if is_typed else None, has_agent=has_agent
    )


def _usd(text: str, option: str) -> str:
    try:
        return str(parse_usd(text.strip(), option))
    except ValueError as error:
        raise UsageError(str(error)) from error


def _seconds(text: str | None, option: str) -> float | None:
    try:
        return None if text is None else parse_duration(text, option)
    except ValueError as error:
        raise UsageError(str(error)) from error


def _prices(text: str | None) -> list[str] | None:
    if text is None:
        return None
    if text.count(",") != 1:
        raise UsageError("--price takes the prices of input and output, such as 0.25,1.50")
    return [_usd(part, "--price") for part in text.split(",")]


def _pattern(pattern: str, option: str) -> str:
    try:
        check_pattern(pattern)
    except ValueError as error:
        raise UsageError(f"{option} {pattern!r} can never match. {error}") from error
    return pattern


def _writable(path: str) -> str:
    if not os.path.exists(os.path.expanduser(path)):
        raise UsageError(f"--writable {path!r} does not exist. Create it first.")
    return os.path.realpath(os.path.expanduser(path))


def _variable(name: str) -> str:
    if not name.isidentifier() or name not in os.environ:  # it may be a pasted secret: do not quote
        raise UsageError("--env takes the name of a variable that is set, as in: --env NPM_TOKEN")
    return name
