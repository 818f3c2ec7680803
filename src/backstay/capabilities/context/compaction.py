"""Compaction: one rewrite of a history, which removes no more than it must."""

from collections.abc import Awaitable, Callable, Sequence, Set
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

from backstay.capabilities.backends.archive import ContextArchive
from backstay.capabilities.context import outlines, previews
from backstay.capabilities.context.working_set import HistoryStep, Need, WorkingSet
from backstay.capabilities.patching.history_repair import as_attachment
from backstay.core import limits
from backstay.runtime import notes, tokens
from backstay.runtime.history import is_result, swapped

# Shares of the room. Each cut goes well below what caused it, so the next one is far off.
_OUTLINES_MAY_TAKE, _SUMMARY_TAKES = 0.15, 0.08
_MESSAGES_MAY_TAKE, _MESSAGES_CUT_TO = 0.95, 0.4
_STEPS_MAY_TAKE, _STEPS_CUT_TO = 0.8, 0.5
_REFETCHED_MAY_TAKE = 0.9

Summariser = Callable[[str, int], Awaitable[str]]


class Compaction:
    """A history being folded: a `head` of user messages and outlines, then whole steps.

    The whole steps are `pinned`, the older ones that are still needed, and `kept`, the newest.
    """

    def __init__(
        self, messages: Sequence[ModelMessage], working_set: WorkingSet, archive: ContextArchive
    ) -> None:
        self.head: list[ModelRequestPart] = []
        self.pinned: dict[HistoryStep, list[ModelMessage]] = {}
        self.kept = list(messages)
        self.is_crowded = False
        """Whether a step had to go that the model had fetched again."""
        self._set, self._archive = working_set, archive
        self._tail = list(working_set.steps)

    @property
    def steps(self) -> list[HistoryStep]:
        return [*self.pinned, *self._tail]

    @property
    def whole(self) -> list[ModelMessage]:
        return [*(message for step in self.pinned.values() for message in step), *self.kept]

    @property
    def size(self) -> int:
        return _size(self.head) + sum(map(tokens.of_message, self.whole))

    def keep(self, survivors: Set[HistoryStep]) -> None:
        """Fold all other steps. Survivors before the last gap get an outline too, in its place."""
        starts, steps = self._step_starts(), self._tail
        gaps = (at + 1 for at, step in enumerate(steps) if step not in survivors)
        outlined = (at + 1 for at, step in enumerate(steps) if step in self._set.outlined)
        cut = min(max([0, *gaps, *outlined]), len(steps) - 1)
        self.pinned = {step: kept for step, kept in self.pinned.items() if step in survivors}
        folded = self.kept[: starts[0]] if starts else self.kept[:-1]
        for step, (start, end) in zip(steps[:cut], pairwise(starts), strict=False):
            messages = self.kept[start:end]
            if step in survivors and step.fetches:
                self.pinned[step] = _without_what_stays(messages)
            if step not in self._set.outlined:
                folded += messages
        self.head += outlines.fold(folded, self._archive)
        del self.kept[: starts[cut] if starts else -1], steps[:cut]

    async def squeeze(self, room: int, summarise: Summariser) -> None:
        """Make the history fit in `room` tokens, with space to grow."""
        self._cut_messages(room)
        free = room - _size(self._user_parts())
        if self._step_size() > _STEPS_MAY_TAKE * (free - self._outline_share(free)):
            self._cut_steps(int(_STEPS_CUT_TO * free), int(free - self._outline_share(free)))
        if _size(self._outlines()) > _OUTLINES_MAY_TAKE * free and self.size > room - free // 2:
            await self._condense(int(_SUMMARY_TAKES * free), summarise)
        if self.size > room:
            self._cut_last_step(room)

    def bound_outlines(self) -> None:
        """Archive the oldest outlines. Even in a large window, they cost time and money."""
        oldest = self._outlines()
        if _size(oldest) <= limits.OUTLINE_TOKENS:
            return
        left = limits.OUTLINE_TOKENS // 2
        while (left := left - tokens.of_part(oldest[-1])) >= 0:
            oldest.pop()
        record = "\n".join(previews.text_of(part) for part in oldest)
        path = self._archive.add("outline", record.encode())
        pointer = outlines.outline("The outlines of your oldest steps are in this file.", path)
        self._swap({**dict.fromkeys(map(id, oldest)), id(oldest[0]): pointer})

    def _cut_messages(self, room: int) -> None:
        """If the user's messages alone outgrow the room, keep the first and the newest."""
        said = [part for part in self._user_parts() if isinstance(part, UserPromptPart)]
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

    def _cut_steps(self, target: int, most: int) -> None:
        """Fold the least needed steps. What was fetched again goes only if it cannot fit."""
        survivors, size = set(self.steps), self._step_size()
        for step in self._set.least_needed(self.steps):
            is_refetched = self._set.needs[step] == Need.REFETCHED
            can_stay = is_refetched and not self.is_crowded and size <= _REFETCHED_MAY_TAKE * most
            if size <= target or can_stay:
                break
            self.is_crowded |= is_refetched
            survivors.remove(step)
            size -= step.size
        self.keep(survivors)

    def _cut_last_step(self, room: int) -> None:
        """The last resort: results that the model has not seen become previews."""
        self.keep(set(self._tail[-1:]))
        unseen = [p for message in self.kept for p in message.parts if previews.is_output(p)]
        others = [part for part in self._user_parts() if part not in self.head]
        free = room - _size(self.head) - _size(others)
        if _size(unseen) > free:
            fitted = previews.fit(unseen, int(_STEPS_CUT_TO * free), self._archive)
            self._swap(dict(zip(map(id, unseen), fitted, strict=True)))
        response, *requests = self.kept
        if self.size > room and isinstance(response, ModelResponse):
            # The response itself is too large. Its results are still shown, without their calls.
            self.head += outlines.fold([response], self._archive)
            stub = replace(response, parts=[TextPart("(My response is folded above.)")])
            results = {id(p): as_attachment(p) for m in requests for p in m.parts if is_result(p)}
            self.kept = [stub, *(swapped(message, results) for message in requests)]

    async def _condense(self, room: int, summarise: Summariser) -> None:
        """Replace the outlines by a summary or, failing that, by their newest lines."""
        said = (part for part in self.head if isinstance(part, UserPromptPart))
        record = "\n".join("User: " * (not notes.kind_of(p)) + previews.text_of(p) for p in said)
        path = self._archive.add("outline", record.encode())
        text = await summarise(record, room)
        if not text:
            lines = "\n".join(previews.text_of(part) for part in self._outlines())
            text = tokens.clip(lines[::-1], room)[::-1].partition("\n")[2]
        self.head = [part for part in self.head if notes.kind_of(part) != "outline"]
        self.head.append(outlines.outline(text, path))

    def _swap(self, swaps: dict[int, Any]) -> None:
        self.head = [new for part in self.head if (new := swaps.get(id(part), part)) is not None]
        self.kept = [swapped(message, swaps) for message in self.kept]

    def _step_starts(self) -> list[int]:
        return [at for at, message in enumerate(self.kept) if isinstance(message, ModelResponse)]

    def _step_size(self) -> int:
        return sum(step.size for step in self.steps)

    def _user_parts(self) -> list[Any]:
        """The parts that folding leaves as they are, except for outlines."""
        staying = [p for m in self.kept for p in m.parts if outlines.stays(p, m)]
        return [part for part in (*self.head, *staying) if notes.kind_of(part) is None]

    def _outlines(self) -> list[ModelRequestPart]:
        return [part for part in self.head if notes.kind_of(part) == "outline"]

    def _outline_share(self, free: int) -> float:
        size = _size(self._outlines())
        return size if size <= _OUTLINES_MAY_TAKE * free else _SUMMARY_TAKES * free


def _without_what_stays(step: list[ModelMessage]) -> list[ModelMessage]:
    """The step without the user's messages, which go to the head."""
    swaps = {id(part): None for m in step for part in m.parts if outlines.stays(part, m)}
    return [swapped(m, swaps) for m in step if any(id(part) not in swaps for part in m.parts)]


def _size(parts: Sequence[object]) -> int:
    return sum(map(tokens.of_part, parts))
