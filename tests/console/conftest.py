"""A console on each database, and one for tests that need only one."""

import pytest

from backstay import (
    Artifact,
    Store,
)
from tests.support.console import Console


class Release(Artifact):
    name: str


@pytest.fixture
def console(store):
    with Console(store, types={"releases/*": Release}) as console:
        yield console


@pytest.fixture
def one(tmp_path):
    """For what does not depend on the database."""
    with Console(Store(tmp_path / "runs.db")) as console:
        yield console
