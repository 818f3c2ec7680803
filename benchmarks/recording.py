"""What recording the requests adds to the CPU of a step, in `speed_drivers`' job.

    python -m benchmarks.recording [STEPS]

Runs with and without it take turns in one process. They have `Redact`, as the command's do.
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from statistics import median
from unittest.mock import patch

from backstay import Durable, create_deep_agent
from backstay.capabilities.durable.sent_requests import SentRequests
from backstay.guards import Redact
from benchmarks import speed_drivers

ROUNDS = 7


async def nothing(*_):
    return {}


def step_ms(steps, *, records):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if not records:
            stack.enter_context(patch.object(Durable, "get_wrapper_model", lambda *_: None))
            stack.enter_context(patch.multiple(SentRequests, take=nothing, save_history=nothing))
        agent = create_deep_agent(
            speed_drivers.pydantic_model(speed_drivers.Job("resume", steps, folder)),
            tools=[speed_drivers.fetch],
            capabilities=[Redact(["a-secret-of-some-length"])],
            durable=Durable(f"{folder}/runs.db"),
        )
        began = time.process_time()
        agent.run_sync("go")
        return 1000 * (time.process_time() - began) / steps


def main(steps=150):
    step_ms(30, records=True)
    pairs = [[step_ms(steps, records=on) for on in (False, True)] for _ in range(ROUNDS)]
    without, with_ = map(median, zip(*pairs, strict=True))
    ratios = sorted(on / off for off, on in pairs)
    print(f"Without: {without:.2f} ms. With: {with_:.2f} ms.")
    print(f"{median(ratios):.3f} x ({ratios[0]:.3f} to {ratios[-1]:.3f})")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
