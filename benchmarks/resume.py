"""How long `backstay resume` takes after a kill at the last step of `speed_drivers`' job.

python -m benchmarks.resume [N]
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import speed_drivers


def agent():
    """What the command loads. The model streams, as it does when progress is shown."""
    from backstay import create_deep_agent
    from backstay.testing import ScriptedModel

    job = speed_drivers.Job(*os.environ["JOB"].split(maxsplit=2))
    model = speed_drivers.pydantic_model(job)

    class Streaming(ScriptedModel):
        request = staticmethod(model.request)

    job.start()
    priced = f"anthropic:{speed_drivers.PRICED_AS}"
    return create_deep_agent(Streaming([], model=priced), tools=[speed_drivers.fetch])


def command(folder, steps, verb, *arguments):
    """The seconds that it took, and those of CPU, from the start of the process."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "backstay", verb, *arguments, "-v", "--store", f"{folder}/runs.db"],
        env=os.environ | {"JOB": f"{verb} {steps} {folder}"},
        capture_output=True,
        text=True,
    )
    assert verb == "run" or done.stdout == "done\n", done.stderr
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - began, sum(after[:2]) - sum(before[:2])


def main(steps=1_000):
    from backstay import Store
    from backstay.core import limits

    with tempfile.TemporaryDirectory() as root:
        work, leaps, replays = (Path(root, name) for name in ("work", "leaps", "replays"))
        work.mkdir()
        leaps.mkdir()
        options = "--id", "job", "--agent", "benchmarks.resume:agent", "--dir", str(work)
        command(leaps, steps, "run", "go", *options)
        time.sleep(limits.LEASE_SECONDS)
        shutil.copytree(leaps, replays)
        forget = "DELETE FROM backstay_checkpoints"
        Store(replays / "runs.db").write_sync(lambda tx: tx.execute(forget))
        for name, folder in (("From a checkpoint", leaps), ("Replayed in full", replays)):
            wall, cpu = command(folder, steps, "resume", "job")
            print(f"{name}: {wall:.1f} s, {cpu:.1f} s of CPU")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
