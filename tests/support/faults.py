"""A process that dies at one of its writes to the store, without the cost of a process."""

from itertools import count

from backstay import Store


class Killed(BaseException):
    pass


class DyingStore(Store):
    """Dies before or after commit number `at`, or the next to succeed. It then writes nothing."""

    def __init__(self, location, at, *, after_commit):
        super().__init__(location)
        self.dead = False
        self._writes, self._at, self._after_commit = count(1), at, after_commit

    def _commit(self, *args):
        if not self.dead and next(self._writes) < self._at:
            return super()._commit(*args)
        if self._after_commit and not self.dead:
            super()._commit(*args)
        self.dead = True
        raise Killed


def lapse_leases(store):
    store.write_sync(lambda tx: tx.execute("DELETE FROM backstay_leases"))
