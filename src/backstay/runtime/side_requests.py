"""Side requests: those that a hook or a tool makes on the run's model.

pydantic-ai gives them none of the run's model wrappers, so `RunModel` adds these three itself.
"""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from typing import Literal, get_args

from pydantic_ai.models import Model, StreamedResponse

from backstay.runtime.context_vars import bound
from backstay.runtime.model_layer import OpenStream

Kind = Literal["mask", "budget", "journal"]
"""The kinds of wrapper, from the innermost to the outermost."""
Layer = tuple[Kind, object]
"""A kind of wrapper, and which of that kind: a run can have several sets of secrets."""
Wrap = Callable[[Model], Model]

BUDGET: Layer = "budget", None
JOURNAL: Layer = "journal", None

_in_force: ContextVar[Mapping[Layer, Wrap]] = ContextVar("backstay_layers")


def wrapping_side_requests(layer: Layer, wrap: Wrap) -> AbstractContextManager[None]:
    """Send the requests that hooks and tools make on the run's model through this layer too."""
    return bound(_in_force, {**_in_force.get({}), layer: wrap})


def passed(layer: Layer) -> AbstractContextManager[None]:
    """Mark a request as having passed this layer, so that it does not pass it twice."""
    return bound(_in_force, {key: wrap for key, wrap in _in_force.get({}).items() if key != layer})


def with_side_layers(model: Model, fallback: Mapping[Layer, Wrap]) -> Model:
    """The model with the layers that the current request has not passed through yet.

    `fallback` is for a thread that was started without the run's context.
    """
    layers = _in_force.get(fallback)
    for layer in sorted(layers, key=lambda layer: get_args(Kind).index(layer[0])):
        model = layers[layer](model)
    return model


@asynccontextmanager
async def opened(stream: OpenStream, layer: Layer) -> AsyncIterator[StreamedResponse]:
    """Open a stream as having `passed` this layer. The body of the `with` is not marked."""
    async with AsyncExitStack() as stack:
        with passed(layer):
            response = await stack.enter_async_context(stream)
        yield response
