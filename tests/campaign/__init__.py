"""A seeded campaign of faults against a run that uses everything at once.

`python -m tests.campaign --faults 2500 --seed 1 --database sqlite`. Linux only.

`story.py` is the run, `faults.py` what is done to it, `plans.py` when, and `checks.py` what must
hold. The process under test asks the campaign before each write, and tells it of each effect, so
the checks need not trust the store. `unattended.py` strikes workers on `night_story.py`.

A sweep kills at each write in turn, before and after its commit, until a whole run meets no new
one. The other faults are dealt at random, a few writes apart. The seed fixes the deal but not the
timing, so the counts vary a little. Half of the attempts stream. The run writes a checkpoint every
two steps; one attempt in eight, and the last, replays in full.

A request is finished once its response is recorded: a kill just before that pays for it again, and
so may a frozen process that had already reserved for it. The bill leaves out the answers of streams
that broke off. A dead process's leases are expired for it, and a frozen one's are waited out. No
process is left frozen while it holds SQLite's write lock.
"""
