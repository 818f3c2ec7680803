"""A model's stream, masked as it comes."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace

from pydantic_ai.messages import (
    ModelResponse,
    ModelResponsePart,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import StreamedResponse

from backstay.core.masking import Masker, Trickle
from backstay.runtime.masking import masked
from backstay.runtime.upstream import StreamProxy


class MaskedStream(StreamProxy):
    """A masked stream. Text is delayed a little, and other parts are sent once whole."""

    adds_events = True

    def __init__(
        self,
        source: StreamedResponse,
        masker: Masker,
        finish: Callable[[ModelResponse], Awaitable[ModelResponse]],
    ) -> None:
        super().__init__(source)
        self._masker = masker
        self._finish = finish
        self._whole: ModelResponse | None = None
        self._sent = 0
        self._text: Trickle | None = None

    async def events(self) -> AsyncIterator[ModelResponseStreamEvent]:
        async for event in self.source:
            for safe in self._follow(event):
                yield self.applied(safe)
        if self.cancelled:  # what is held back may be the first half of a secret
            return
        whole = await self._finish(self.source.get())
        rest = list(enumerate(whole.parts))[self._sent :]
        for safe in (*self._end_text(), *(PartStartEvent(index=i, part=p) for i, p in rest)):
            yield self.applied(safe)
        self._whole = whole

    def _follow(self, event: ModelResponseStreamEvent) -> Iterator[ModelResponseStreamEvent]:
        match event:
            case PartStartEvent(index=index, part=TextPart() as part) if index >= self._sent:
                earlier = self.source.get().parts[self._sent : index]
                # The arguments of a call may still be growing, so all after it waits for the end.
                if len(earlier) == index - self._sent and not any(map(_may_grow, earlier)):
                    yield from self._end_text()
                    for place, before in enumerate(earlier, self._sent):
                        yield PartStartEvent(index=place, part=masked(before, self._masker))
                    self._sent, self._text = index + 1, Trickle(self._masker)
                    start = replace(part, content=self._text.feed(part.content))
                    yield PartStartEvent(index=index, part=start)
            case PartDeltaEvent(index=index, delta=TextPartDelta(content_delta=piece)):
                if self._text is not None and index == self._sent - 1:
                    yield from self._delta(self._text.feed(piece))

    def _end_text(self) -> Iterator[ModelResponseStreamEvent]:
        text, self._text = self._text, None
        return self._delta(text.finish() if text else "")

    def _delta(self, text: str) -> Iterator[ModelResponseStreamEvent]:
        if text:
            yield PartDeltaEvent(index=self._sent - 1, delta=TextPartDelta(text))

    def get(self) -> ModelResponse:
        if self._whole is not None:  # the source learns its cost only as it is closed
            return replace(self._whole, usage=self.usage)
        so_far = StreamedResponse.get(self)
        return replace(self.source.get(), parts=so_far.parts, state=so_far.state)


def _may_grow(part: ModelResponsePart) -> bool:
    return part.part_kind == "tool-call"
