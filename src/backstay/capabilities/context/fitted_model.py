"""The last changes to a request, for the limits of the provider that it goes to."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai.exceptions import ModelAPIError, UserError
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.settings import ModelSettings

from backstay.capabilities.context.media import MediaLimits, MediaRequest
from backstay.runtime import model_errors
from backstay.runtime.model_layer import ModelCall, ModelLayer
from backstay.runtime.streams import ShouldRetry, restarted, retried

_NAMES_MEDIA = re.compile(
    r"image|vision|multi-?modal|\bmedia|\bpdf|document|audio|video|bytes|entity|payload",
    re.IGNORECASE,
)


class FittedModel(ModelLayer):
    """Lowers `max_tokens` to what the window has left, and sends only files that can be sent."""

    def __init__(self, wrapped: Model, answer_room: int, media: MediaLimits) -> None:
        super().__init__(wrapped)
        self._answer_room = answer_room
        self._media = media

    async def send(self, call: ModelCall) -> ModelResponse:
        call = call._replace(settings=self._within_window(call.settings))
        if (files := await self._media.request(call.messages)) is None:
            return await call.send(self.wrapped)
        response = await retried(
            lambda: call._replace(messages=files.messages()).send(self.wrapped), _with_fewer(files)
        )
        files.accepted()
        return response

    @asynccontextmanager
    async def stream(self, call: ModelCall) -> AsyncIterator[StreamedResponse]:
        call = call._replace(settings=self._within_window(call.settings))
        if (files := await self._media.request(call.messages)) is None:
            async with call.stream(self.wrapped) as stream:
                yield stream
            return
        async with restarted(
            lambda: call._replace(messages=files.messages()).stream(self.wrapped),
            _with_fewer(files),
            call.ctx.run_step if call.ctx else 0,
        ) as stream:
            yield stream
        files.accepted()

    def _within_window(self, given: ModelSettings | None) -> ModelSettings | None:
        settings: dict[str, Any] = {**(self.settings or {}), **(given or {})}
        # Anthropic refuses a `max_tokens` that is not above the budget for thinking.
        thinking = dict(settings.get("anthropic_thinking") or {}).get("budget_tokens", 0)
        most = max(self._answer_room, thinking + 1)
        is_over = (settings.get("max_tokens") or 0) > most
        return {**(given or {}), "max_tokens": most} if is_over else given


def _with_fewer(files: MediaRequest) -> ShouldRetry:
    async def should_retry(error: Exception) -> bool:
        return _may_be_about_files(model_errors.last_failure(error)) and files.try_fewer()

    return should_retry


def _may_be_about_files(error: Exception) -> bool:
    if not isinstance(error, ModelAPIError):  # pydantic-ai could not put a file into the request
        return isinstance(error, UserError | RuntimeError | ValueError) and bool(
            _NAMES_MEDIA.search(str(error)) or re.search("content|codec", str(error).lower())
        )
    status = getattr(error, "status_code", None)
    if status in (400, 415, 422):
        return not model_errors.is_overflow(error) or bool(_NAMES_MEDIA.search(str(error.body)))
    return status == 413 or bool(_NAMES_MEDIA.search(model_errors.provider_message(error)))
