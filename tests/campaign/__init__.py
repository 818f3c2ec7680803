"""A seeded campaign of faults against a run that uses everything at once.

`python -m tests.campaign --faults 1000 --seed 1 --database sqlite`. Linux only.
"""
