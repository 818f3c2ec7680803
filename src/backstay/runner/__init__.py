"""Driving a run to its outcome, for the command, the chat, the console and Airflow."""

from backstay.runner.drive import Outcome, RunSpec, drive

__all__ = ["Outcome", "RunSpec", "drive"]
