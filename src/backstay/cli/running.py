"""`backstay run` and `backstay resume`."""

import shlex
from dataclasses import replace
from pathlib import Path
from secrets import token_hex
from typing import Annotated

import typer

from backstay.cli import launch as launches
from backstay.cli.common import JsonOption, RunId, StoreOption, UsageError
from backstay.cli.launch import Launch
from backstay.cli.outcome import Reporter
from backstay.store import Store, runs

Model = Annotated[
    str | None,
    typer.Option(help="Such as anthropic:claude-sonnet-4-6. By default, chosen from your keys."),
]
Allow = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN", help="Allow commands like this, such as 'pytest *'. Repeatable."
    ),
]
AllowAll = Annotated[
    bool, typer.Option("--allow-all", help="Allow any command. Commands are not confined.")
]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="When piped, write progress to standard error.")
]


def run(
    task: Annotated[str | None, typer.Argument(help="What to do; - reads standard input.")] = None,
    file: Annotated[Path | None, typer.Option("--file", "-f", help="Read the task here.")] = None,
    folder: Annotated[
        Path, typer.Option("--dir", exists=True, file_okay=False, help="The folder to work in.")
    ] = Path(),
    model: Model = None,
    run_id: Annotated[
        str | None, typer.Option("--id", help="Names the run. The same id again resumes it.")
    ] = None,
    spec: Annotated[
        Path | None, typer.Option(help="A pydantic-ai agent spec, YAML or JSON.")
    ] = None,
    agent: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="Your own agent.")
    ] = None,
    allow: Allow = None,
    allow_all: AllowAll = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
    verbose: Verbose = False,
) -> None:
    """Give an agent a task. Every step is recorded."""
    if spec and agent:
        raise UsageError("Give --spec or --agent, not both.")
    launch = Launch(
        task=launches.read_task(task, file),
        folder=str(folder.resolve()),
        model=model or (None if spec or agent else launches.default_model()),
        spec=launches.read_text(spec) if spec else None,
        agent=agent,
        allow=_checked(allow),
        allow_all=allow_all,
        endpoints=launches.current_endpoints(),
    )
    run_id = token_hex(4) if run_id is None else run_id
    runs.check_id(run_id)
    _drive(launch, Reporter(Store(store), run_id, as_json, name_store=bool(store)), verbose)


def resume(
    run_id: RunId,
    model: Model = None,
    allow: Allow = None,
    allow_all: AllowAll = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
    verbose: Verbose = False,
) -> None:
    """Go on with a run from where it stopped."""
    reporter = Reporter(Store(store), run_id, as_json, name_store=bool(store))
    if reporter.store.read_sync(runs.get, run_id).status == "done":
        raise typer.Exit(reporter.done())
    launch = reporter.store.read_sync(launches.load, run_id)
    if launch is None:
        raise UsageError(
            f"Run {run_id!r} was started from Python. To resume it, make the same call again."
        )
    launch = replace(
        launch,
        model=model or launch.model,
        allow=[*launch.allow, *_checked(allow)],
        allow_all=allow_all or launch.allow_all,
        endpoints=launch.endpoints | launches.current_endpoints(),
    )
    _drive(launch, reporter, verbose)


def _checked(patterns: list[str] | None) -> list[str]:
    for pattern in patterns or ():
        try:
            shlex.split(pattern)
        except ValueError as error:
            raise UsageError(f"--allow {pattern!r}: {error}") from error
    return patterns or []


def _drive(launch: Launch, reporter: Reporter, verbose: bool) -> None:
    from backstay.cli.execution import execute

    raise typer.Exit(execute(launch, reporter, verbose=verbose))
