"""What an output function or validator returns or raises leaves no secret in the store."""

from contextlib import suppress

import pytest
from pydantic import TypeAdapter
from pydantic_ai import ModelRetry

from backstay import Durable, create_deep_agent
from backstay.testing import Call
from tests.guards.hiding import HIDDEN, guard
from tests.support.leaks import SECRET, Spy, holds, raw


@pytest.mark.parametrize("is_validator", [False, True])
@pytest.mark.parametrize("way", ["returns", "retries", "is invalid", "raises"])
async def test_nothing_leaks(local, way, is_validator):
    def finish(text: str) -> str:
        if text == "first" and way == "retries":
            raise ModelRetry(f"Not {SECRET}")
        if text == "first" and way == "is invalid":
            TypeAdapter(int).validate_python(f"{'x' * 10}{SECRET}{'x' * 50}")
        if way == "raises":
            raise LookupError(SECRET)
        return f"Use {SECRET}"

    texts = ["first", "second"]
    model = Spy(texts if is_validator else [Call("final_result", text=text) for text in texts])
    agent = create_deep_agent(
        model,
        output_type=str if is_validator else finish,
        capabilities=guard(),
        durable=Durable(local),
    )
    if is_validator:
        agent.output_validator(finish)
    for _ in range(2):
        with suppress(LookupError):
            assert (await agent.run("go", run_id="r")).output == f"Use {HIDDEN}"
    assert not holds(raw(local))
    assert not holds(model.sent)
