"""The `backstay` command."""

import os
import sys

import typer

from backstay.cli import demo, reports, running
from backstay.cli.common import FAILED, USAGE, UsageError, complain
from backstay.core.errors import BackstayError

app = typer.Typer(
    help="Run an agent on a folder. Kill it anywhere, and it resumes from there.",
    epilog="Exit codes: 0 done, 1 failed, 2 usage, 3 waiting for a person, "
    "4 stopped by a budget, loop or guard.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (running.run, running.resume, reports.runs, reports.show, demo.demo):
    app.command()(command)


def main() -> None:
    # The model is the only thing that we contact.
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="backstay")
    except (BackstayError, UsageError) as error:
        complain(str(error))
        sys.exit(USAGE if isinstance(error, ValueError | LookupError) else FAILED)
