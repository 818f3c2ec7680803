"""`backstay run` and `backstay resume`."""

import shlex
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from secrets import token_hex

import click

from backstay.cli import keys
from backstay.cli import launch as launches
from backstay.cli.common import (
    UsageError,
    complain,
    json_option,
    run_id_argument,
    store_option,
    user_name,
)
from backstay.cli.launch import Launch
from backstay.cli.outcome import Reporter
from backstay.core.money import parse_usd
from backstay.core.names import check_name
from backstay.core.text import well_formed
from backstay.store import Store, runs

folder_option = click.option(
    "--dir",
    "folder",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    default=".",
    help="The folder to work in. By default, this one.",
)
spec_option = click.option("--spec", type=Path, help="A pydantic-ai agent spec, YAML or JSON.")
agent_option = click.option("--agent", metavar="MODULE:NAME", help="Your own agent.")
model_option = click.option(
    "--model", help="Such as anthropic:claude-sonnet-4-6. By default, chosen from your keys."
)
allow_option = click.option(
    "--allow", metavar="PATTERN", multiple=True, help="Allow commands like this: 'pytest *'."
)
allow_all_option = click.option(
    "--allow-all", is_flag=True, help="Allow any command. Commands are not confined."
)
reveal_option = click.option(
    "--reveal", metavar="TOOL", multiple=True, help="Give this tool the real values of secrets."
)
no_ask_option = click.option(
    "--no-ask", is_flag=True, help="Never wait for a person: refuse what is not allowed."
)
mcp_option = click.option(
    "--mcp", metavar="FILE", multiple=True, help="Use the MCP servers in this mcpServers file."
)
budget_option = click.option(
    "--budget", metavar="USD", help="A hard cap on what the run costs, over all its attempts."
)
price_option = click.option(
    "--price", metavar="IN,OUT", help="USD per million tokens, for a model of unknown price."
)
verbose_option = click.option(
    "--verbose", "-v", is_flag=True, help="When piped, write progress to standard error."
)


@click.command()
@click.argument("task", required=False)
@click.option("--file", "-f", type=Path, help="Read the task from this file.")
@folder_option
@model_option
@click.option("--id", "run_id", help="Names the run. The same id again resumes it.")
@spec_option
@agent_option
@click.option("--review", is_flag=True, help="Leave the folder alone until you accept the changes.")
@budget_option
@price_option
@allow_option
@allow_all_option
@reveal_option
@no_ask_option
@mcp_option
@store_option
@json_option
@verbose_option
def run(
    task: str | None,
    file: Path | None,
    folder: str,
    model: str | None,
    run_id: str | None,
    spec: Path | None,
    agent: str | None,
    review: bool,
    budget: str | None,
    price: str | None,
    allow: Sequence[str],
    allow_all: bool,
    reveal: Sequence[str],
    no_ask: bool,
    mcp: Sequence[str],
    store: str | None,
    as_json: bool,
    verbose: bool,
) -> None:
    """Give an agent a task, as TASK or on standard input."""
    if spec and agent:
        raise UsageError("Give --spec or --agent, not both.")
    launch = Launch(
        task=launches.read_task(task, file),
        folder=folder,
        model=model or (None if spec or agent else launches.default_model()),
        spec=launches.read_text(spec) if spec else None,
        agent=agent,
        review=review,
        ask=not no_ask,
    )
    launch = amended(launch, model, budget, price, allow, allow_all, reveal, mcp)
    run_id = token_hex(4) if run_id is None else run_id
    check_name(run_id, "run id")
    _drive(launch, Reporter(Store(store), run_id, as_json, name_store=bool(store)), verbose)


@click.command()
@run_id_argument
@click.argument("hint", required=False)
@model_option
@budget_option
@price_option
@allow_option
@allow_all_option
@reveal_option
@no_ask_option
@mcp_option
@store_option
@json_option
@verbose_option
def resume(
    run_id: str,
    hint: str | None,
    model: str | None,
    budget: str | None,
    price: str | None,
    allow: Sequence[str],
    allow_all: bool,
    reveal: Sequence[str],
    no_ask: bool,
    mcp: Sequence[str],
    store: str | None,
    as_json: bool,
    verbose: bool,
) -> None:
    """Go on with a run from where it stopped. The model gets HINT as your message."""
    reporter = Reporter(Store(store), run_id, as_json, name_store=bool(store))
    found = reporter.store.read_sync(runs.get, run_id)
    if found.status == "done":
        if hint:
            raise UsageError(f"Run {run_id!r} is done, so it cannot take a hint.")
        sys.exit(reporter.done())
    launch = reporter.store.read_sync(launches.load, run_id)
    if found.parent is not None:
        raise UsageError(f"This is a sub-agent of run {found.root!r}. Resume that one.")
    if launch is None:
        raise UsageError(
            f"Run {run_id!r} was started from Python. To resume it, make the same call again."
        )
    if launch.chat:
        command = launches.chat_command(launch.chat, reporter.store, name_store=bool(store))
        raise UsageError(f"Run {run_id!r} is a turn of a chat. To go on: {command}")
    launch = amended(launch, model, budget, price, allow, allow_all, reveal, mcp)
    launch = replace(launch, ask=launch.ask and not no_ask)
    if hint and hint.strip():
        reporter.store.write_sync(runs.send, run_id, keys.mask(well_formed(hint)), by=user_name())
    _drive(launch, reporter, verbose)


def amended(
    launch: Launch,
    model: str | None,
    budget: str | None,
    price: str | None,
    allow: Sequence[str],
    allow_all: bool,
    reveal: Sequence[str],
    mcp: Sequence[str],
) -> Launch:
    """A new or stored launch, with the options that are given now."""
    return replace(
        launch,
        model=model or launch.model,
        budget=_usd(budget, "--budget") or launch.budget,
        price=_prices(price) or (launch.price if model in (None, launch.model) else None),
        allow=[*launch.allow, *_checked(allow)],
        allow_all=allow_all or launch.allow_all,
        reveal=[*launch.reveal, *reveal],
        endpoints=launch.endpoints | launches.current_endpoints(),
        mcp=_files(mcp) or launch.mcp,
    )


def _usd(text: str | None, option: str) -> str | None:
    try:
        return None if text is None else str(parse_usd(text, option))
    except ValueError as error:
        raise UsageError(str(error)) from error


def _prices(text: str | None) -> list[str] | None:
    if text is not None and text.count(",") != 1:
        raise UsageError("--price takes the prices of input and output, such as 0.25,1.50")
    return (
        None if text is None else [str(_usd(part.strip(), "--price")) for part in text.split(",")]
    )


def _files(paths: Sequence[str]) -> dict[str, str | None]:
    return {str(Path(path).expanduser().absolute()): None for path in paths}


def _checked(patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        try:
            shlex.split(pattern)
        except ValueError as error:
            raise UsageError(f"--allow {pattern!r}: {error}") from error
    return list(patterns)


def _drive(launch: Launch, reporter: Reporter, verbose: bool) -> None:
    try:
        from backstay.cli.execution import execute

        sys.exit(execute(launch, reporter, verbose=verbose))
    except KeyboardInterrupt:
        complain("Interrupted before the run began.")
        sys.exit(128 + signal.SIGINT)
