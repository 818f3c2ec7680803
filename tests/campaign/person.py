"""Alice, who edits the plan, writes to the run and approves its calls while it works."""

import asyncio
from contextlib import suppress
from itertools import count

from backstay.core.errors import RunFinished, StoreError, UnknownRun
from tests.campaign.story import PLAN, RUN, THREAD, WORKSPACE

_MESSAGES = 6


class Person:
    """Remembers what the store has acknowledged to her."""

    def __init__(self, store, chance):
        self.store, self.workspace = store, store.workspace(WORKSPACE, actor="alice")
        self.wait = (loop := asyncio.new_event_loop()).run_until_complete
        self.close = loop.close
        self.words, self.messages, self.approvals = [], [], {}
        self._chance, self._numbers = chance, count()
        self.wait(self.workspace.write("plan.md", PLAN))
        self.wait(self.workspace.focus(THREAD, ["plan.md"]))
        self._open = self.plan()

    def plan(self):
        return self.wait(self.workspace.read("plan.md"))

    def act(self):
        writes = len(self.messages) < _MESSAGES and self._chance.random() < 0.3
        with suppress(StoreError, RunFinished, UnknownRun):
            self._write_to_run() if writes else self._edit()

    def approve(self):
        for request in self.wait(self.store.pending()):
            self.wait(self.store.approve(request.id, by="alice"))
            self.approvals[request.id] = f"ship {request.args['parcel']}"

    def _edit(self):
        """She saves the copy that she opened after her last edit."""
        word, opened, self._open = f"w{next(self._numbers)}", self._open or self.plan(), None
        text = opened.text.replace("alice:", f"alice: {word}")
        self.wait(self.workspace.write("plan.md", text, base=opened.version))
        self.words.append(word)
        self._open = self.plan()

    def _write_to_run(self):
        number = next(self._numbers)
        # A post that comes after the last request rightly waits for the thread's next turn.
        if not self.approvals and self._chance.random() < 0.5:
            self.wait(self.workspace.post(THREAD, text := f"Post {number}."))
        else:
            self.wait(self.store.say(RUN, text := f"Message {number}.", by="alice"))
        self.messages.append(text)
