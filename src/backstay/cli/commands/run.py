"""`backstay run` and `backstay resume`."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from secrets import token_hex
from typing import Any

import click

from backstay.cli import exits, inputs, launches, providers
from backstay.cli.commands import config_options, launch_options, options
from backstay.cli.commands.launch_options import LaunchOptions, for_follow_up
from backstay.cli.commands.worktree import in_worktree
from backstay.cli.exits import UsageError
from backstay.cli.launches import Launch
from backstay.cli.terminal import advice
from backstay.cli.terminal.output import complain, print_json
from backstay.cli.terminal.reporter import Reporter
from backstay.core.names import check_name
from backstay.core.text import well_formed
from backstay.store import SqlStore, batches, runs, schedule


@click.command()
@click.argument("task", required=False)
@click.option(
    "--file", "-f", metavar="FILE", help="Read the task, or more of it, from here. - is the pipe."
)
@click.option("--id", "run_id", metavar="ID", help="Names the run. The same id again resumes it.")
@click.option("--review", is_flag=True, help="Leave the folder alone until you accept the changes.")
@click.option("--worktree", is_flag=True, help="Work on a git branch and worktree of its own.")
@launch_options.start_options
@launch_options.resume_options
@launch_options.unattended_options
@options.store_or_new
@options.as_json
@config_options.from_config
def run(
    task: str | None,
    file: str | None,
    run_id: str | None,
    review: bool,
    worktree: bool,
    folder: str,
    after: str | None,
    verbose: bool,
    store: str | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Give an agent a task, as TASK or on standard input.

    \b
      backstay run "Make the tests pass" --sandbox --verify 'pytest -q' --budget 2
      git diff | backstay run "Review this change" --file -
    """
    launch = Launch(task=inputs.read_task(task, file), folder=folder, review=review)
    if inputs.has_unread_input():
        complain("Standard input is not part of the task. To add it, give --file -")
    run_id = token_hex(4) if run_id is None else check_name(run_id, "run id")
    opened = SqlStore(store)
    known = opened.read_sync(launches.load, run_id)
    if after is not None:
        is_again = known is not None and known.after == after  # its source may be pruned by now
        last = known if known and is_again else for_follow_up(opened, after, folder, chosen)
        own, review = last.origin or last.folder, review or last.review
        launch = replace(last, task=launch.task, folder=own, review=review)
    if known:
        launch, chosen = launch.with_bounds_of(known), config_options.keeping_caps(chosen, known)
    launch = LaunchOptions(**chosen).applied_to(launch)
    isolated = in_worktree(launch, opened, run_id, is_asked=worktree)
    with isolated if worktree or launch.origin else nullcontext(launch) as launch:
        execute_and_exit(launch, Reporter(opened, run_id, as_json), verbose)


@click.command()
@options.optional_run_id
@click.argument("hint", required=False)
@launch_options.resume_options
@launch_options.unattended_options
@options.store_and_json
def resume(
    run_id: str | None,
    hint: str | None,
    verbose: bool,
    store: SqlStore,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Go on with a run from where it stopped.

    With no ID it is this folder's latest run. The model gets HINT as your message.
    """
    found = store.read_sync(launches.find_run, run_id)
    reporter = Reporter(store, found.id, as_json)
    if found.status == "done":
        if hint:
            way_on = advice.how_to_follow_up(found.id, store)
            raise UsageError(f"Run {found.id!r} is done, so it cannot take a hint. {way_on}")
        sys.exit(reporter.done())
    launch = store.read_sync(launches.load, found.id)
    if found.parent is not None:
        raise UsageError(f"This is a sub-agent of run {found.root!r}. Resume that one.")
    if launch is None and store.read_sync(schedule.driver_of, found.id) is None:
        raise UsageError(
            f"Run {found.id!r} was started from Python. To resume it, make the same call again."
        )
    if launch and launch.chat:
        command = advice.chat_command(launch.chat, store)
        raise UsageError(f"Run {found.id!r} is a turn of a chat. To go on: {command}")
    given = LaunchOptions(**chosen)
    if given and not launch:
        owner = "batch" if store.read_sync(batches.of_run, found.id) else "program"
        raise UsageError(f"Run {found.id!r} takes its options from its {owner}. Change them there.")
    launch = launch and given.applied_to(launch)
    if text := masked_hint(hint):
        store.write_sync(runs.send, found.id, text, by=inputs.user_name())
    if launch:
        execute_and_exit(launch, reporter, verbose)
    else:  # only its batch, or a worker with its agent, can drive it
        store.write_sync(schedule.resume, found.id)
        if as_json:
            print_json({"id": found.id, "status": found.status})
        complain(advice.how_to_resume(found.id, store))


def masked_hint(hint: str | None) -> str | None:
    return providers.masker().mask(well_formed(hint)) if hint and hint.strip() else None


def execute_and_exit(launch: Launch, reporter: Reporter, verbose: bool) -> None:
    try:
        from backstay.cli.driving.execution import execute

        sys.exit(execute(launch, reporter, verbose=verbose))
    except KeyboardInterrupt:
        complain("Interrupted before the run began.")
        sys.exit(exits.by_signal())
