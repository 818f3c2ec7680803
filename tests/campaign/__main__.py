import argparse
import signal
import sys
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.campaign.breakages import BREAKAGES, NIGHT_BREAKAGES
from tests.campaign.faults import FAULTS
from tests.campaign.ground import Ground
from tests.campaign.plans import Mix, Sweep
from tests.campaign.unattended import Nights

BATCH = 48

parser = argparse.ArgumentParser(prog="python -m tests.campaign")
parser.add_argument("--faults", type=int, default=1_000)
parser.add_argument("--unattended", type=float, default=0.5, help="the share dealt to workers")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--database", choices=["sqlite", "postgres"], default="sqlite")
parser.add_argument("--jobs", type=int, default=3, help="stores under fault at once")
parser.add_argument("--only", action="append", choices=[f.name for f in FAULTS], help="no sweep")
parser.add_argument(
    "--break", dest="breakage", choices=BREAKAGES | NIGHT_BREAKAGES, help="see a check fail"
)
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
        traceback.print_exc()  # now, as the other stores take a while to stop
        call_off()
        raise


def call_off():
    for plan in plans:
        plan.limit = 0


def begin(plan):
    plans.append(plan)
    return pool.submit(carry_out, plan, f"{given.seed} {len(plans)}")


def batches(faults, size):
    return [min(size, faults - done) for done in range(0, faults, size)]


def begin_mixes(faults):
    return [begin(Mix(n, f"{given.seed} {len(plans)}", given.only)) for n in batches(faults, BATCH)]


share = 0 if given.only or given.breakage in BREAKAGES else given.unattended
unattended = round(given.faults * (1 if given.breakage in NIGHT_BREAKAGES else share))
attended = given.faults - unattended
with ThreadPoolExecutor(given.jobs) as pool:
    try:
        # The sweep may take two thirds of the first job's faults. What it leaves goes to the mix.
        sweep = Sweep(0 if given.only else attended * 2 // 3)
        sweeping = begin(sweep)
        others = [begin(Nights(size)) for size in batches(unattended, 5 * BATCH)]
        others += begin_mixes(attended - sweep.limit)
        sweeping.result()
        for job in [*others, *begin_mixes(sweep.limit - sweep.total)]:
            job.result()
    finally:
        call_off()

for title, kinds in (("Resumed by the campaign", (Sweep, Mix)), ("Unattended", Nights)):
    part = [plan for plan in plans if isinstance(plan, kinds)]
    counts = sum((plan.counts for plan in part), Counter())
    print(f"{title}: {counts.total()} faults in {sum(plan.rounds for plan in part)} rounds")
    for name, number in sorted(counts.items()):
        print(f"{number:6}  {name}")
print(f"Every check held. {sum(plan.leaps for plan in plans)} attempts began at a checkpoint.")
extent = "That was all of them." if sweep.is_complete else "It needs more faults to reach all."
print(f"The sweep struck {len({write for write, _ in sweep.struck})} writes. {extent}")
