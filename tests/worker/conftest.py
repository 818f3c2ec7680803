import pytest

from backstay.core import limits


@pytest.fixture(autouse=True)
def _quick_and_private(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "WORKER_POLL_SECONDS", 0.02)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.delenv("HTTP_PROXY", raising=False)
    monkeypatch.delenv("http_proxy", raising=False)
