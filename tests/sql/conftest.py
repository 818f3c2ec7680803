import pytest

from tests.sql.shop import Shop


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def shop(request):
    return Shop(request.param, request)


@pytest.fixture(scope="module")
def pg(request):
    return Shop("postgres", request)


@pytest.fixture(params=["sqlite", "postgres"])
def own_shop(request):
    return Shop(request.param, request)
