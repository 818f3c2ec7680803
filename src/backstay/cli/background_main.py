"""The entry point of the processes that `background` starts. People do not call it."""

import asyncio
import os
import sys
from contextlib import suppress

from backstay.cli import background, exits, launches, process
from backstay.cli.terminal.reporter import Reporter
from backstay.core.errors import BackstayError
from backstay.store import SqlStore


def main(role: str, run_id: str, ticket: str | None = None) -> int:
    store = SqlStore(os.environ.pop(background.STORE_VARIABLE))
    if role != "attempt":
        asyncio.run(background.run_dedicated_worker(store, run_id, drives=role == "drive"))
        return exits.DONE
    launch = store.read_sync(launches.load_own, run_id)
    with suppress(OSError):  # an --agent may read files from there
        os.chdir(launch.import_from)

    from backstay.cli.driving.execution import execute

    return execute(launch, Reporter(store, run_id, as_json=False), verbose=False, ticket=ticket)


if __name__ == "__main__":
    process.set_up()
    try:
        sys.exit(main(*sys.argv[1:]))
    except (BackstayError, exits.UsageError) as error:
        sys.exit(str(error))
