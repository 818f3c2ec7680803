import pytest

from tests.support.bank import Bank


@pytest.fixture
def bank(tmp_path):
    bank = Bank(tmp_path)
    yield bank
    bank.stop()
