"""Driving runs: one attempt to its outcome, and the workers that make attempts when due."""
