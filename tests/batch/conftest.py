import pytest

from backstay.core import limits
from tests.batch.support import QUICK, echo
from tests.support.batch_provider import BatchProvider


@pytest.fixture(autouse=True)
def _quick_and_private(monkeypatch, tmp_path):
    for name, value in QUICK.items():
        monkeypatch.setattr(limits, name, value)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.delenv("HTTP_PROXY", raising=False)
    monkeypatch.delenv("http_proxy", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def provider():
    with BatchProvider([echo] * 5) as provider:
        yield provider
