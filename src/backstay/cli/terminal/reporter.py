"""`Reporter`, which tells the user how a run ended."""

import json
import sys
from dataclasses import asdict, dataclass

from backstay.cli.exits import DONE
from backstay.cli.terminal import advice, request_view
from backstay.cli.terminal.output import complain, format_spend, print_json, say, spend_fields
from backstay.core.money import Spend
from backstay.core.text import counted
from backstay.store import SqlStore, checks, folder_log, ledger, requests, runs
from backstay.store.database import Transaction


@dataclass(frozen=True)
class Exit:
    """What the command says and returns when an attempt ends before the run is done."""

    status: runs.Status
    reason: str
    code: int
    needs: str = ""
    """What the command that resumes the run must add, such as `--budget MORE`."""


@dataclass
class Reporter:
    """Prints how a run ended. `done` and `ended` return the exit code."""

    store: SqlStore
    run_id: str
    as_json: bool

    def done(self, *, already_shown: bool = False) -> int:
        output = self.store.read_sync(runs.detail, self.run_id, "outcome")["output"]
        text = output if isinstance(output, str) else json.dumps(output, indent=2)
        staged = self._files("staged")
        if self.as_json:
            self._print_json("done", output=output, **({"staged": staged} if staged else {}))
        elif not sys.stdout.isatty():
            print(text)  # a pipe or a file gets the answer exactly
        elif not (already_shown and isinstance(output, str)):
            say(text)
        if (check := self.store.read_sync(checks.latest, self.run_id)) and check.altered:
            complain(f"The check {check.describe()}")
        if self.store.read_sync(folder_log.awaits_review, self.run_id):
            complain(advice.how_to_review(self.run_id, self.store))
        return DONE

    def ended(self, ending: Exit) -> int:
        command, more = advice.command("resume", self.run_id, self.store), {}
        if ending.status == "waiting":
            pending = self.store.read_sync(requests.pending, self.run_id, of_people=False)
            more = {"requests": list(map(request_view.as_fields, pending))}
            if pending:
                complain(request_view.listing(pending, self.store) + "\n")
        if self.as_json:
            self._print_json(ending.status, error=ending.reason, resume=command, **more)
        complain(f"{ending.reason}\nTo go on: {command} {ending.needs}".rstrip())
        return ending.code

    def summary(self) -> str:
        steps = counted(self.store.read_sync(runs.get, self.run_id).steps, "step")
        if inside := sum(run.steps for run in self.store.read_sync(runs.descendants, self.run_id)):
            steps += f", and {inside:,} of sub-agents"
        cost = format_spend(self.store.read_sync(spent_by, self.run_id))
        text = f"Done in {steps}. Cost: {cost}."
        if written := self._files("written"):
            command = advice.command("diff", self.run_id, self.store)
            text += f"\nChanged {counted(len(written), 'file')}: {command}"
        return text

    def _files(self, state: folder_log.State) -> list[str]:
        return self.store.read_sync(folder_log.changed_paths, self.run_id, state)

    def _print_json(self, status: runs.Status, **facts: object) -> None:
        cost = spend_fields(self.store.read_sync(spent_by, self.run_id))
        if check := self.store.read_sync(checks.latest, self.run_id):
            facts["check"] = asdict(check)
        print_json({"id": self.run_id, "status": status, **facts, "cost": cost})


def spent_by(tx: Transaction, *roots: str) -> Spend:
    """What these runs spent, including their sub-agents."""
    return Spend.total(s for id in roots for s in ledger.of_run(tx, id, id, "model").values())
