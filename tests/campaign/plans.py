"""Which fault comes when."""

import random
import re
from collections import Counter

from tests.campaign.faults import AFTER, BEFORE, FAULTS, FULL, RESTART
from tests.campaign.rounds import Round

_LONGEST_GAP = 24  # writes


class Plan:
    def __init__(self, limit):
        self.counts, self.rounds, self.limit = Counter(), 0, limit
        self.leaps = 0

    @property
    def total(self):
        return self.counts.total()

    @property
    def is_spent(self):
        return self.total >= self.limit

    def count(self, fault):
        self.counts[fault.name] += 1

    def play(self, ground, seed, breakage=None):
        self.rounds += 1
        round = Round(ground, random.Random(f"{seed} {self.rounds}"), self, breakage)
        round.play()
        self.leaps += round.evidence.leaps


class Sweep(Plan):
    """Kills at each write in turn, those of recovery too, before its commit and then after it."""

    def __init__(self, limit, faults=(BEFORE, AFTER), at=""):
        super().__init__(limit)
        self.struck, self.is_complete, self._faults = set(), False, faults
        self._at = at

    def fault_at(self, write):
        if self.is_spent or not re.search(self._at, str(write)):
            return None
        for fault in self._faults:
            if (write, fault) not in self.struck:
                self.struck.add((write, fault))
                return fault
        return None

    def run(self, ground, seed, breakage=None):
        """A kill changes what follows it, so it takes rounds until one meets no new write."""
        while not (self.is_spent or self.is_complete):
            before = self.total
            self.play(ground, seed, breakage)
            self.is_complete = self.total == before
            yield


class Mix(Plan):
    """Faults of all kinds, dealt from a shuffled deck, a few writes apart."""

    def __init__(self, limit, seed, only=None):
        super().__init__(limit)
        self._chance, self._only = random.Random(seed), only
        self._deck, self._gap = [], 0

    def fault_at(self, write):
        self._gap -= 1
        if self._gap > 0 or self.is_spent:
            return None
        self._gap = self._chance.randint(1, _LONGEST_GAP)
        if not self._deck:
            self._deck = [fault for fault in self._kinds for _ in range(fault.weight)]
            self._chance.shuffle(self._deck)
        return self._deck[-1]

    def count(self, fault):
        super().count(fault)
        self._deck.pop()  # one that was not felt is tried again

    def run(self, ground, seed, breakage=None):
        impossible = [RESTART] * (not ground.server) + [FULL] * (not ground.can_fill)
        self._kinds = [
            f for f in FAULTS if f not in impossible and f.name in (self._only or [f.name])
        ]
        while self._kinds and not self.is_spent:
            self.play(ground, seed, breakage)
            yield
