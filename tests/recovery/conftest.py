import pytest

from backstay.core import limits


@pytest.fixture(autouse=True)
def _no_long_waits(monkeypatch):
    monkeypatch.setattr(limits, "FIRST_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(limits, "STALL_SECONDS", 1)
