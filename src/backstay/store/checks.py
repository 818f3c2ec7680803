"""The outcome of a run's check, which is an event in its log."""

from dataclasses import dataclass

from backstay.store import events, runs
from backstay.store.database import Transaction


@dataclass(frozen=True)
class Check:
    """How a check went. Its texts are masked."""

    name: str
    """The command, or the name of the function."""
    passed: bool
    result: str
    """Such as "passed", or "failed with exit code 1"."""
    output: str
    """The end of what it printed."""
    altered: list[str]
    """Tests that the run had deleted, or taken lines out of. A pass then proves less."""
    step: int

    def describe(self) -> str:
        text = f"`{self.name}` {self.result}."
        if self.altered:
            text += f" The run altered tests, so review them: {', '.join(self.altered)}"
        return text


def latest(tx: Transaction, run_id: str) -> Check | None:
    """The run's last check. None if it had none, or has done more work since it passed."""
    found = events.latest(tx, runs.stream(run_id), "checked")
    check = Check(**found) if found else None
    return None if check and check.passed and check.step < runs.get(tx, run_id).steps else check
