import gc
import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

from backstay import Store
from tests.support import postgres
from tests.support.helpers import missing
from tests.support.provider import Provider

os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"

# Tests reach only loopback, and each HTTP client would spend 30 ms on the system's certificates.
os.environ.pop("SSL_CERT_FILE", None)
os.environ["SSL_CERT_DIR"] = os.path.dirname(__file__)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the libraries have loaded
    gc.set_threshold(20_000)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def _folder(tmp_path_factory):
    """Pytest would number it, by listing the thousands that it has made."""
    (stores := tmp_path_factory.getbasetemp() / "stores").mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(dir=stores))


@pytest.fixture(autouse=True)
def _private_environment(monkeypatch, tmp_path_factory):
    """No test may reach a real provider, or the user's own store and settings."""
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_AUTH_TOKEN")) or name.startswith("BACKSTAY_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "no-config"))
    monkeypatch.setenv("BACKSTAY_REDACT_KEY", "the-key-of-all-tests")
    monkeypatch.setenv("BACKSTAY_STORE", str(_folder(tmp_path_factory) / "default.db"))


@pytest.fixture(scope="session")
def postgres_server():
    if postgres.programs() is None:
        missing("PostgreSQL's server programs are not installed")
    server = postgres.Server()
    yield server
    server.remove()


@pytest.fixture
def own_server(postgres_server):
    """A server that the test may stop, if it starts it again."""
    server = postgres.Server()
    yield server
    server.remove()


@pytest.fixture
def bouncer(request, postgres_server):
    if postgres.pgbouncer() is None:
        missing("PgBouncer is not installed")
    size = getattr(request, "param", 2)
    with closing(postgres.Bouncer(postgres_server.new_database(), size)) as bouncer:
        yield bouncer


@pytest.fixture
def network(postgres_server):
    direct = postgres_server.new_database()
    with closing(postgres.Network(direct)) as network:
        network.direct = direct
        yield network


def _set_up(location):
    with closing(Store(location)) as store:
        store.read_sync(lambda tx: None)
    return location


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    """An empty store. Copying one is much quicker than making its tables."""
    return _set_up(tmp_path_factory.mktemp("template") / "runs.db")


@pytest.fixture(scope="session")
def postgres_template(postgres_server):
    return _set_up(postgres_server.new_database())


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path_factory):
    """A test can also ask for "pgbouncer", by parametrizing this indirectly."""
    if request.param == "sqlite":
        template = request.getfixturevalue("sqlite_template")
        location = shutil.copy(template, _folder(tmp_path_factory))
    elif request.param == "pgbouncer":
        location = request.getfixturevalue("bouncer").url
    else:
        template = request.getfixturevalue("postgres_template")
        location = request.getfixturevalue("postgres_server").new_database(like=template)
    store = Store(location)
    store.location = location
    yield store
    store.close()


@pytest.fixture(params=["sqlite", "postgres"])
def new_store(request, tmp_path_factory):
    """A store whose tables are still to be made."""
    if request.param == "sqlite":
        location = str(_folder(tmp_path_factory) / "runs.db")
    else:
        location = request.getfixturevalue("postgres_server").new_database()
    with closing(Store(location)) as store:
        store.location = location
        yield store


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(params=["anthropic", "openai"])
def protocol(request):
    return request.param


@pytest.fixture
def local(sqlite_template):
    """A store for behaviour that does not depend on the database."""
    if not os.path.exists(default := os.environ["BACKSTAY_STORE"]):
        shutil.copy(sqlite_template, default)
    return Store()
