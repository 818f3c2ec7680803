"""A seeded campaign of faults against a run that uses everything at once.

`python -m tests.campaign --faults 1000 --seed 1 --database sqlite`. Linux only.

`story.py` is the run, `faults.py` what is done to it, `plans.py` when, and `checks.py` what must
hold. The process under test asks the campaign before each write, and tells it of each effect, so
the checks need not trust the store. `unattended.py` strikes workers on `night_story.py`.
"""
