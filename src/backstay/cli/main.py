"""The `backstay` command."""

import os
import sys

import click

from backstay.cli import (
    answering,
    changes,
    chatting,
    costs,
    demo,
    reports,
    running,
    serving,
    steering,
    upkeep,
    workspaces,
)
from backstay.cli.common import FAILED, USAGE, UsageError, complain, print_json
from backstay.core.errors import BackstayError


@click.group(
    epilog="Exit codes: 0 done, 1 failed, 2 usage, 3 waiting for a person, "
    "4 stopped by a person, budget, loop or guard.",
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        running.run,
        running.resume,
        chatting.chat,
        steering.say,
        steering.stop,
        answering.pending,
        answering.approve,
        answering.deny,
        answering.answer,
        reports.runs,
        reports.show,
        changes.diff,
        changes.undo,
        changes.accept,
        changes.discard,
        costs.cost,
        workspaces.workspace,
        serving.serve,
        serving.token,
        serving.mcp,
        upkeep.prune,
        upkeep.backup,
        demo.demo,
    ],
)
@click.version_option(package_name="backstay")
def app() -> None:
    """Run an agent on a folder. Kill it anywhere, and it resumes from there."""


def main() -> None:
    # The model is the only thing that we contact.
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="backstay")
    except (BackstayError, UsageError) as error:
        if "--json" in sys.argv:
            print_json({"error": str(error), "code": getattr(error, "code", "usage")})
        complain(str(error))
        sys.exit(USAGE if isinstance(error, ValueError | LookupError) else FAILED)
