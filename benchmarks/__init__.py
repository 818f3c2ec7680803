"""Measurements. Run each from the top of the repository: `python -m benchmarks.NAME`."""
