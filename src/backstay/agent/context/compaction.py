"""One rewrite of a history: as mild as will do."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequestPart,
    ModelResponse,
    TextPart,
    UserPromptPart,
)

from backstay.agent import notes, tokens
from backstay.agent.backends.archive import Archive
from backstay.agent.context import outlines, previews
from backstay.agent.history import is_result, swapped
from backstay.agent.patching.mending import as_attachment
from backstay.core import limits

# Shares of the room. Each cut goes well below what caused it, so the next one is far off.
_OUTLINES_MAY_TAKE, _SUMMARY_TAKES = 0.15, 0.08
_MESSAGES_MAY_TAKE, _MESSAGES_CUT_TO = 0.95, 0.4
_STEPS_MAY_TAKE, _STEPS_CUT_TO = 0.8, 0.5

Summariser = Callable[[str, int], Awaitable[str]]


class Compaction:
    """A `head` of the user's messages and outlines, then the newest messages `kept` whole."""

    def __init__(self, messages: Sequence[ModelMessage], archive: Archive) -> None:
        self.head: list[ModelRequestPart] = []
        self.kept = list(messages)
        self._archive = archive

    @property
    def size(self) -> int:
        return _size(self.head) + sum(map(tokens.of_message, self.kept))

    def keep_steps(self, count: int) -> None:
        """Fold all but the newest steps. A step is a response and what answered it."""
        starts = self._step_starts()
        self._fold_before(starts[-count:][0] if starts else len(self.kept) - 1)

    async def squeeze(self, room: int, summarise: Summariser) -> None:
        """Make the history fit in `room` tokens, with space to grow."""
        self._cut_messages(room)
        free = room - _size(self._said())
        if self._step_size() > _STEPS_MAY_TAKE * (free - self._outline_share(free)):
            self._cut_steps(int(_STEPS_CUT_TO * free))
        if _size(self._outlines()) > _OUTLINES_MAY_TAKE * free and self.size > room - free // 2:
            await self._condense(int(_SUMMARY_TAKES * free), summarise)
        if self.size > room:
            self._cut_last_step(room)

    def bound_outlines(self) -> None:
        """However large the window, each step pays in time and money for the outlines before it."""
        oldest = self._outlines()
        if _size(oldest) <= limits.OUTLINE_TOKENS:
            return
        left = limits.OUTLINE_TOKENS // 2
        while (left := left - tokens.of_part(oldest[-1])) >= 0:
            oldest.pop()
        record = "\n".join(previews.content_of(part)[0] for part in oldest)
        path = self._archive.add("outline", record.encode())
        pointer = outlines.outline("The outlines of your oldest steps are in this file.", path)
        self._swap({**dict.fromkeys(map(id, oldest)), id(oldest[0]): pointer})

    def _cut_messages(self, room: int) -> None:
        """If the user's messages alone outgrow the room, the task and the newest stay."""
        said = [part for part in self._said() if isinstance(part, UserPromptPart)]
        if not said or _size(said) <= _MESSAGES_MAY_TAKE * room:
            return
        share = int(_MESSAGES_CUT_TO * room)
        ends = said[:1] + said[1:][-1:]
        swaps: dict[int, Any] = {}
        if _size(ends) > _MESSAGES_MAY_TAKE * room:
            for part in ends:
                if tokens.of_part(part) > share:
                    swaps[id(part)] = previews.shorten(
                        part, self._archive, share // 2, media=share // 4
                    )
        left = share - _size([swaps.get(id(part), part) for part in ends])
        dropped = []
        for part in reversed(said[1:-1]):
            left -= tokens.of_part(part)
            if left < 0:
                dropped.append(part)
                swaps[id(part)] = None
        if dropped:
            texts = [outlines.in_full(part, self._archive) for part in reversed(dropped)]
            path = self._archive.add("messages", "\n".join(texts).encode())
            swaps[id(dropped[-1])] = outlines.outline(
                f"{len(dropped)} of the user's messages.", path
            )
        self._swap(swaps)

    def _cut_steps(self, room: int) -> None:
        starts = self._step_starts()
        excess = self._step_size() - room
        cut = 0
        for start, cut in pairwise(starts):
            excess -= self._step_size(start, cut)
            if excess <= 0:
                break
        self._fold_before(cut)

    def _cut_last_step(self, room: int) -> None:
        """The last resort: results that the model has not seen become previews."""
        unseen = [p for message in self.kept for p in message.parts if previews.is_output(p)]
        sizes = list(map(tokens.of_part, unseen))
        free = room - _size(self.head) - _size([p for p in self._said() if p not in self.head])
        if sum(sizes) > free:
            fitted = previews.fit(unseen, sizes, int(_STEPS_CUT_TO * free), self._archive)
            self._swap(dict(zip(map(id, unseen), fitted, strict=True)))
        response, *requests = self.kept
        if self.size > room and isinstance(response, ModelResponse):
            # The response itself is too large. Its results are still shown, without their calls.
            self._fold_before(1)
            stub = replace(response, parts=[TextPart("(My response is folded above.)")])
            results = {id(p): as_attachment(p) for m in requests for p in m.parts if is_result(p)}
            self.kept = [stub, *(swapped(message, results) for message in requests)]

    async def _condense(self, room: int, summarise: Summariser) -> None:
        """Replace the outlines by a summary or, failing that, by their newest lines."""
        record = "\n".join(
            previews.content_of(part)[0]
            if notes.kind_of(part)
            else f"User: {previews.content_of(part)[0]}"
            for part in self.head
            if isinstance(part, UserPromptPart)
        )
        path = self._archive.add("outline", record.encode())
        text = await summarise(record, room)
        if not text:
            lines = "\n".join(previews.content_of(part)[0] for part in self._outlines())
            text = tokens.clip(lines[::-1], room)[::-1].partition("\n")[2]
        self.head = [part for part in self.head if notes.kind_of(part) != "outline"]
        self.head.append(outlines.outline(text, path))

    def _fold_before(self, index: int) -> None:
        self.head += outlines.fold(self.kept[:index], self._archive)
        del self.kept[:index]

    def _swap(self, swaps: dict[int, Any]) -> None:
        self.head = [new for part in self.head if (new := swaps.get(id(part), part)) is not None]
        self.kept = [swapped(message, swaps) for message in self.kept]

    def _step_starts(self) -> list[int]:
        return [at for at, message in enumerate(self.kept) if isinstance(message, ModelResponse)]

    def _step_size(self, start: int = 0, end: int | None = None) -> int:
        messages = self.kept[start:end]
        return _size([p for m in messages for p in m.parts if not outlines.stays(p, m)])

    def _said(self) -> list[Any]:
        """Everything that folding leaves as it is, but for outlines."""
        staying = [p for m in self.kept for p in m.parts if outlines.stays(p, m)]
        return [part for part in (*self.head, *staying) if notes.kind_of(part) is None]

    def _outlines(self) -> list[ModelRequestPart]:
        return [part for part in self.head if notes.kind_of(part) == "outline"]

    def _outline_share(self, free: int) -> float:
        size = _size(self._outlines())
        return size if size <= _OUTLINES_MAY_TAKE * free else _SUMMARY_TAKES * free


def _size(parts: Sequence[object]) -> int:
    return sum(map(tokens.of_part, parts))
