"""A batch of 1,000 rows under 20 kills, and a batch's memory at two sizes.

    python -m benchmarks.batches [--postgres] [--batch-api] [--rows N] [--kills N]
    python -m benchmarks.batches --memory

The command runs in real processes, through Anthropic's client, against the tests' loopback server,
which keeps the bill. Waits between polls are shortened. It needs Linux.
"""

import argparse
import os
import random
import tempfile
import time
from decimal import Decimal

from backstay import Store
from backstay.store import batches
from tests.batch.support import SONNET, echo, output, write_rows
from tests.support import postgres
from tests.support.batch_provider import BatchProvider
from tests.support.helpers import python

CAP = Decimal(3)
COMMAND = """
import re
from backstay.cli.main import main
from backstay.core import limits
limits.FILL_JOB_SECONDS, limits.FIRST_POLL_SECONDS, limits.PARK_SECONDS = 1, 2, 1
limits.SUBMIT_SECONDS = 2
try:
    main()
finally:
    print(int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) // 1024)
"""


def start(provider, *arguments, **options):
    return python("-c", COMMAND, *arguments, "-m", SONNET, env=provider.env(), **options)


def under_kills(location, options):
    rows, chance, store = options.rows, random.Random(1), Store(location)
    arguments = [*write_rows(rows), "--store", location, "--budget", CAP]
    arguments += ["--batch-api", "--concurrency", rows // options.kills // 2] * options.batch_api
    with BatchProvider([echo], delay=0 if options.batch_api else 0.05) as provider:

        def books():
            info = store.read_sync(batches.get, "b", "default")
            bill = provider.batch_bill if options.batch_api else provider.bill
            assert bill <= info.usd <= CAP, (bill, info)
            return info, bill

        for kill in range(options.kills):
            due = max(rows * (kill + 0.3) / (options.kills + 1), len(provider.exchanges) + 1)
            with start(provider, *arguments) as process:
                while len(provider.exchanges) < due:
                    assert process.poll() is None, process.communicate()
                    time.sleep(0.002)
                time.sleep(chance.uniform(0, 0.1))
                process.kill()
            books()
        with start(provider, *arguments) as process:
            _, errors = process.communicate()
        assert process.returncode == 0, errors
        info, bill = books()
    assert output() == [f"ROW{number}" for number in range(1, rows + 1)]
    counting = "SELECT count(*) FROM backstay_journal WHERE key LIKE ?"
    recorded = store.read_sync(lambda tx: tx.value(counting, "model:%"))
    assert recorded == rows * (1 + options.batch_api)
    again = len(provider.exchanges) - rows
    print(
        f"{rows:,} rows, {options.kills} kills: each row once; {again} requests sent again; bill "
        f"${bill:.4f}, ledger ${info.usd:.4f} (${info.unconfirmed_usd:.4f} unconfirmed), cap ${CAP}"
    )


def memory():
    for rows, budget in ((200, 100), (2_000, 100), (100_000, 0)):  # the last only reads and writes
        arguments = [*write_rows(rows), "--store", f"{rows}.db", "--budget", budget, "--overwrite"]
        provider = BatchProvider([echo], keep_bodies=False)
        with provider, start(provider, *arguments, fresh=True) as process:
            said = process.communicate()[0].splitlines()
        print(f"{said[0]} Peak: {said[-1]} MB")


def main():
    parser = argparse.ArgumentParser()
    for flag in ("--postgres", "--batch-api", "--memory"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--rows", type=int, default=1_000)
    parser.add_argument("--kills", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_DATA_HOME"] = folder
        if options.memory:
            return memory()
        server = postgres.Server() if options.postgres else None
        try:
            return under_kills(server.new_database() if server else f"{folder}/s.db", options)
        finally:
            if server:
                server.remove()


if __name__ == "__main__":
    main()
