"""Batches: one agent over the rows of a file."""
