"""Telling the user how a run ended."""

import json
import sys
from dataclasses import dataclass

from backstay.cli import answering
from backstay.cli.common import DONE, WAITING, command_for, complain, print_json, say
from backstay.store import Store, folders, requests, runs


@dataclass
class Reporter:
    """Each method reports one kind of ending, and returns the exit code."""

    store: Store
    run_id: str
    as_json: bool
    name_store: bool

    def done(self, *, already_shown: bool = False) -> int:
        output = self.store.read_sync(runs.detail, self.run_id, "outcome")["output"]
        text = output if isinstance(output, str) else json.dumps(output, indent=2)
        diffs = self.store.read_sync(folders.diffs, self.run_id)
        staged = sorted({each.path for each in diffs if each.state == "staged"})
        if self.as_json:
            review = {"staged": staged} if staged else {}
            print_json({"id": self.run_id, "status": "done", "output": output} | review)
        elif not sys.stdout.isatty():
            print(text)  # a pipe or a file gets the answer exactly
        elif not (already_shown and isinstance(output, str)):
            say(text)
        if staged:
            verbs = ("diff", "accept", "discard")
            next_steps = (
                command_for(v, self.run_id, self.store, name_store=self.name_store) for v in verbs
            )
            complain("\n  ".join(["The changes wait for your review:", *next_steps]))
        return DONE

    def waiting(self) -> int:
        reason = self.store.read_sync(runs.detail, self.run_id, "outcome")["error"]
        pending = self.store.read_sync(requests.pending, self.run_id)
        if pending:
            complain(answering.listing(pending, self.store, name_store=self.name_store) + "\n")
        listed = [answering.as_fields(request) for request in pending]
        return self.ended("waiting", reason, WAITING, requests=listed)

    def ended(
        self, status: runs.Status, reason: str, code: int, *, add: str = "", **more: object
    ) -> int:
        command = command_for("resume", self.run_id, self.store, name_store=self.name_store)
        if self.as_json:
            print_json(
                {"id": self.run_id, "status": status, "error": reason, "resume": command} | more
            )
        complain(f"{reason}\nTo go on: {command} {add}".rstrip())
        return code
