"""These tests need Airflow, which `.ci/airflow` installs. Without it they are skipped."""

import atexit
import logging
import os
import shutil
import tempfile
from importlib.util import find_spec

import pytest

if find_spec("airflow"):  # it reads its settings when it is first imported
    home = tempfile.mkdtemp(prefix="backstay-airflow-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    os.mkdir(f"{home}/dags")
    for name in [name for name in os.environ if name.startswith("AIRFLOW")]:
        del os.environ[name]
    os.environ |= {"AIRFLOW_HOME": home, "AIRFLOW__CORE__LOAD_EXAMPLES": "False"}


class _Skipped(pytest.Module):
    def collect(self):
        pytest.skip("Airflow is not installed; .ci/airflow runs these tests")


def pytest_pycollect_makemodule(module_path, parent):
    return None if find_spec("airflow") else _Skipped.from_parent(parent, path=module_path)


@pytest.fixture(scope="session")
def _database():
    from airflow.utils.db import initdb

    initdb()


@pytest.fixture
def airflow(_database, provider, monkeypatch):
    """Airflow in this process, with a connection `llm` to the loopback model server."""
    from tests.airflow.local import Airflow

    return Airflow(provider, monkeypatch)


@pytest.fixture
def log():
    """What Backstay writes to the task's log."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("airflow.task.backstay")
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
