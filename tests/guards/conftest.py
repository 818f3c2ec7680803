import pytest
from pydantic_ai import (
    Agent,
)

from backstay import (
    Durable,
    create_deep_agent,
)


@pytest.fixture(params=["plain", "deep and durable"])
def build(request, local):
    def build(model, *guards, **options):
        if request.param == "plain":
            return Agent(model, capabilities=guards, **options)
        return create_deep_agent(model, capabilities=guards, durable=Durable(local), **options)

    return build
