"""The options of `run`, `resume` and `chat`, and what they change in a launch."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click

from backstay.cli import providers
from backstay.cli.commands.options import number, together
from backstay.cli.exits import UsageError
from backstay.cli.inputs import read_text
from backstay.cli.launch import Launch
from backstay.core.money import parse_usd

start_options = together(
    click.option(
        "--dir",
        "folder",
        metavar="FOLDER",
        type=click.Path(exists=True, file_okay=False, resolve_path=True),
        default=".",
        help="The folder to work in. By default, this one.",
    ),
    click.option("--spec", metavar="FILE", type=Path, help="A pydantic-ai agent spec."),
    click.option("--agent", metavar="MODULE:NAME", help="Your own agent."),
)
resume_options = together(
    click.option(
        "--model",
        "-m",
        metavar="PROVIDER:NAME",
        help="Such as anthropic:claude-sonnet-5-6. A new run's default depends on your keys.",
    ),
    click.option("--budget", metavar="USD", help="A hard cap on the whole run, or the whole chat."),
    click.option(
        "--price", metavar="IN,OUT", help="USD per million tokens, for a model of unknown price."
    ),
    number("--context-window", 1_000, 10**8, None, "The model's window in tokens, if not its own."),
    click.option(
        "--allow",
        metavar="PATTERN",
        multiple=True,
        help="Allow commands like this: 'pytest *'. Repeatable.",
    ),
    click.option("--allow-all", is_flag=True, help="Allow any command. Commands are not confined."),
    click.option(
        "--reveal", metavar="TOOL", multiple=True, help="Give this tool the real values of secrets."
    ),
    click.option(
        "--mcp", metavar="FILE", multiple=True, help="Use the MCP servers in this mcpServers file."
    ),
)
unattended_options = together(
    click.option(
        "--no-ask", is_flag=True, help="Never wait for a person: refuse what is not allowed."
    ),
    click.option(
        "--verbose", "-v", is_flag=True, help="When piped, write progress to standard error."
    ),
)


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The values of the options that `run`, `resume` and `chat` share."""

    model: str | None
    budget: str | None
    price: str | None
    context_window: int | None
    allow: Sequence[str]
    allow_all: bool
    reveal: Sequence[str]
    mcp: Sequence[str]
    no_ask: bool = False
    spec: Path | None = None
    agent: str | None = None

    def applied_to(self, launch: Launch) -> Launch:
        """A new or stored launch, with the options that are given now."""
        if self.spec and self.agent:
            raise UsageError("Give --spec or --agent, not both.")
        if self.spec or self.agent:
            text = read_text(self.spec) if self.spec else None
            launch = replace(launch, spec=text, agent=self.agent, import_from=os.getcwd())
            launch = replace(launch, spec_file=str(self.spec or launch.spec_file))
        model = self.model or launch.model
        if not (model or launch.spec is not None or launch.agent):
            model = providers.default_model()  # now, so that a missing key is reported at once
        is_same = model == launch.model
        return replace(
            launch,
            model=model,
            budget=launch.budget if self.budget is None else _usd(self.budget, "--budget"),
            price=_prices(self.price) or (launch.price if is_same else None),
            context_window=self.context_window or (launch.context_window if is_same else None),
            allow=[*launch.allow, *map(_pattern, self.allow)],
            allow_all=self.allow_all or launch.allow_all,
            reveal=[*launch.reveal, *self.reveal],
            ask=launch.ask and not self.no_ask,
            endpoints=launch.endpoints | providers.endpoints(),
            mcp={str(Path(path).expanduser().absolute()): None for path in self.mcp} or launch.mcp,
        )


def _usd(text: str, option: str) -> str:
    try:
        return str(parse_usd(text.strip(), option))
    except ValueError as error:
        raise UsageError(str(error)) from error


def _prices(text: str | None) -> list[str] | None:
    if text is None:
        return None
    if text.count(",") != 1:
        raise UsageError("--price takes the prices of input and output, such as 0.25,1.50")
    return [_usd(part, "--price") for part in text.split(",")]


def _pattern(pattern: str) -> str:
    try:
        shlex.split(pattern)
    except ValueError as error:
        raise UsageError(f"--allow {pattern!r}: {error}") from error
    return pattern
