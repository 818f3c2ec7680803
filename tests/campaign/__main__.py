import argparse
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.campaign.breakages import BREAKAGES
from tests.campaign.faults import FAULTS
from tests.campaign.ground import Ground
from tests.campaign.plans import Mix, Sweep

BATCH = 48

parser = argparse.ArgumentParser(prog="python -m tests.campaign")
parser.add_argument("--faults", type=int, default=1_000)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--database", choices=["sqlite", "postgres"], default="sqlite")
parser.add_argument("--jobs", type=int, default=3, help="stores under fault at once")
parser.add_argument("--only", action="append", choices=[f.name for f in FAULTS], help="no sweep")
parser.add_argument("--break", dest="breakage", choices=BREAKAGES, help="see a check fail")
given = parser.parse_args()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the disk is unmounted

plans = []


def carry_out(plan, seed):
    try:
        if not plan.is_spent:
            with Ground(given.database) as ground:
                for _ in plan.run(ground, seed, given.breakage):
                    print(f"{sum(each.total for each in plans)} faults", file=sys.stderr)
    except BaseException:
        call_off()
        raise


def call_off():
    for plan in plans:
        plan.limit = 0


def begin(plan):
    plans.append(plan)
    return pool.submit(carry_out, plan, f"{given.seed} {len(plans)}")


def begin_mixes(faults):
    sizes = [min(BATCH, faults - done) for done in range(0, faults, BATCH)]
    return [begin(Mix(size, f"{given.seed} {len(plans)}", given.only)) for size in sizes]


with ThreadPoolExecutor(given.jobs) as pool:
    try:
        # The sweep may take two thirds of the faults. What it leaves goes to the mix.
        sweep = Sweep(share := 0 if given.only else given.faults * 2 // 3)
        sweeping, mixing = begin(sweep), begin_mixes(given.faults - share)
        sweeping.result()
        for job in [*mixing, *begin_mixes(sweep.limit - sweep.total)]:
            job.result()
    finally:
        call_off()

counts = sum((plan.counts for plan in plans), Counter())
for fault in FAULTS:
    print(f"{counts[fault.name]:6}  {fault.name}")
print(f"{counts.total():6}  faults in {sum(plan.rounds for plan in plans)} runs. Every check held.")
print(f"{sum(plan.leaps for plan in plans):6}  attempts leapt to a checkpoint.")
extent = "That was all of them." if sweep.is_complete else "It needs more faults to reach all."
print(f"The sweep struck {len({write for write, _ in sweep.struck})} writes. {extent}")
