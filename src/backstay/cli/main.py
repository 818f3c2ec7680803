"""The `backstay` command."""

import errno
import os
import sys
import traceback
from typing import Any

import click

from backstay.cli import process
from backstay.cli.commands import (
    approve,
    batch,
    changes,
    chat,
    config_options,
    cost,
    looking_back,
    prune,
    run,
    runs,
    say,
    serve,
    show,
    tokens,
    worker,
    workspaces,
)
from backstay.cli.demo.command import demo
from backstay.cli.exits import FAILED, USAGE, UsageError
from backstay.cli.terminal.output import complain, print_json
from backstay.core.errors import BackstayError, StoreError

_SECTIONS: dict[str, list[click.Command]] = {
    "Work": [
        demo,
        run.run,
        run.resume,
        chat.chat,
        batch.batch,
        looking_back.fork,
        say.send,
        say.stop,
        worker.worker,
        config_options.trust,
    ],
    "Answer": [approve.pending, approve.approve, approve.deny, approve.answer, worker.signal],
    "Look": [
        runs.runs,
        show.show,
        changes.diff,
        cost.cost,
        looking_back.compare,
        looking_back.export,
    ],
    "Settle changes": [changes.undo, changes.accept, changes.discard],
    "Share": [serve.serve, tokens.token, workspaces.workspace, serve.mcp],
    "Look after the store": [prune.prune, prune.backup],
}

# These run none of a user's code, so an unexpected error in one is likely a damaged row.
_READERS = {command.name for command in (*_SECTIONS["Look"], approve.pending)}
_BAD_DATA = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _App(click.Group):
    """The top-level command, with help in sections and advice on common mistakes."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:9}", c.get_short_help_str(65)) for c in commands])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args[:1] == ["help"]:
            args = [*args[1:], "--help"]
        elif args and (option := args[0].partition("=")[0]) in ("--store", "--json"):
            ctx.fail(f"{option} goes after the command, as in: backstay runs {option} ...")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            _print_json_error(error.format_message(), "usage")
            if "unexpected extra argument" not in error.message:
                raise
            advice = "Put a task, message or pattern of several words in quotes."
            raise click.UsageError(f"{error.message}. {advice}", error.ctx) from None


@click.group(
    cls=_App,
    commands=[command for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 done, 1 failed, 2 usage, 3 waiting for a person, "
    "4 stopped by a person, budget, timeout, loop or guard, 5 unverified.",
)
@click.version_option(package_name="backstay")
def app() -> None:
    """Run an agent on a folder. Kill it anywhere, and it resumes from there."""


def main() -> None:
    process.set_up()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _run()
    except (BackstayError, UsageError) as error:
        _print_json_error(str(error), getattr(error, "code", "usage"))
        complain("\n".join([str(error), *getattr(error, "__notes__", ())]))
        lacks_extra = isinstance(error.__cause__, ImportError)
        sys.exit(USAGE if lacks_extra or isinstance(error, ValueError | LookupError) else FAILED)


def _run() -> None:
    """Run the command. An error in reading the store's data is reported in one line."""
    try:
        app(prog_name="backstay")
    except (BackstayError, UsageError):
        raise
    except Exception as error:
        is_bad_time = isinstance(error, OSError) and error.errno == errno.EOVERFLOW
        is_bad_data = is_bad_time or isinstance(error, _BAD_DATA)
        if not is_bad_data or sys.flags.dev_mode or _READERS.isdisjoint(sys.argv[1:2]):
            raise
        where = traceback.extract_tb(error.__traceback__)[-1]
        raise StoreError(
            f"What the store holds cannot be shown ({type(error).__name__}: {error}, at "
            f"{os.path.basename(where.filename)}:{where.lineno}). A row may be damaged: restore "
            "a backup. If none is, this is a bug in Backstay. PYTHONDEVMODE=1 shows the traceback."
        ) from error


def _print_json_error(error: str, code: str) -> None:
    if "--json" in sys.argv:  # which may not have been parsed yet
        print_json({"error": error, "code": code})
