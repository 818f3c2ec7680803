import argparse
import signal
import sys

from tests.campaign.breakages import BREAKAGES
from tests.campaign.faults import FAULTS
from tests.campaign.ground import Ground
from tests.campaign.plans import Mix, Sweep

parser = argparse.ArgumentParser(prog="python -m tests.campaign")
parser.add_argument("--faults", type=int, default=1_000)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--database", choices=["sqlite", "postgres"], default="sqlite")
parser.add_argument("--only", action="append", choices=[f.name for f in FAULTS], help="no sweep")
parser.add_argument("--break", dest="breakage", choices=BREAKAGES, help="see a check fail")
given = parser.parse_args()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the disk is unmounted

with Ground(given.database) as ground:
    if not ground.can_fill:
        print("No small disk could be mounted, so none is filled.")
    sweep = Sweep(0 if given.only else given.faults * 2 // 3)
    for _ in sweep.run(ground, given.seed, given.breakage):
        print(f"{sweep.total} faults", file=sys.stderr)
    mix = Mix(given.faults - sweep.total, given.seed, given.only)
    for _ in mix.run(ground, given.seed, given.breakage):
        print(f"{sweep.total + mix.total} faults", file=sys.stderr)

counts = sweep.counts + mix.counts
for fault in FAULTS:
    print(f"{counts[fault.name]:6}  {fault.name}")
print(f"{counts.total():6}  faults in {sweep.rounds + mix.rounds} runs. Every check held.")
extent = "That was all of them." if sweep.is_complete else "It needs more faults to reach all."
print(f"The sweep struck {len({write for write, _ in sweep.struck})} writes. {extent}")
