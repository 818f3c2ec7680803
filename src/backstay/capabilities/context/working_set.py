"""Which steps the model still needs, judged by what it uses and by what it had to fetch again."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, ToolReturnPart

from backstay.capabilities.backends.archive import FOLDER
from backstay.capabilities.context import outlines
from backstay.core import limits, volatile
from backstay.core.codec import digest
from backstay.runtime import tokens
from backstay.runtime.history import path_in

_SMALL_TOKENS = 100  # a result that is this short is not worth keeping, or learning from
_CHANGES = re.compile("edit|write|patch|replace|insert|append")
_MUCH_TOKENS = 8_000  # fetched again between two folds: the model is not seeing all it needs
# What it is worth to keep a step, in tokens times steps. One refetch costs about 50,000.
_FOR_A_TOUCHED_FILE, _FOR_AN_OUTDATED_COPY = 5_000, 60_000
_DIGEST_CHARS = 7
_ROOM_PER_REFETCH = 4  # for each token that was fetched again, since more is likely to follow


class Need(IntEnum):
    """How much the model still needs a step. The lowest is folded first."""

    STALE = 0
    NONE = 1
    IN_USE = 2
    REFETCHED = 3


@dataclass(frozen=True)
class Fetch:
    """A tool call and its result, by their digests."""

    call: str
    result: str
    text: str
    path: str | None
    is_large: bool
    changes: bool
    overwrites: bool

    @cached_property
    def gist(self) -> str:
        """The digest of the result without its times and request ids."""
        return _short(volatile.without_accidents(volatile.without_times(self.text)))


@dataclass(frozen=True, eq=False)
class HistoryStep:
    """A response, and the requests that answered it."""

    response: ModelResponse
    fetches: list[Fetch]
    size: int
    """The tokens that folding it would take out."""

    @classmethod
    def of(cls, messages: Sequence[ModelMessage]) -> "HistoryStep":
        response = messages[0]
        assert isinstance(response, ModelResponse)
        parts = [part for m in messages for part in m.parts if not outlines.stays(part, m)]
        results = {p.tool_call_id: p for p in parts if isinstance(p, ToolReturnPart)}
        fetches = [
            _fetch(call, result)
            for call in response.tool_calls
            if (result := results.get(call.tool_call_id)) and result.outcome == "success"
        ]
        return cls(response, fetches, sum(map(tokens.of_part, parts)))


@dataclass
class Memory:
    """What earlier folds have learned. It travels with the history, in the fold's preface."""

    windows: dict[str, int] = field(default_factory=dict)
    """By model, the window that an overflow has shown it to have."""
    folded: str = ""
    """The digests of the calls and results that were taken out of view, newest last."""
    ages: list[int] = field(default_factory=list)
    """For each step that the last fold left whole, how many steps had come after it."""
    outlined: int = 0
    """How many of those are in the outlines too."""
    extra: int = 0
    """Tokens of old steps to keep, since the model had to fetch so much again."""


class WorkingSet:
    """The steps of a history, each with its age and with how much it is needed."""

    def __init__(self, steps: Sequence[HistoryStep], memory: Memory) -> None:
        self.steps, self._memory = steps, memory
        earlier = memory.ages if len(memory.ages) <= len(steps) else []
        self.new = len(steps) - len(earlier)
        """How many steps have come since the last fold."""
        ages = [*(age + self.new for age in earlier), *reversed(range(self.new))]
        self.ages = dict(zip(steps, ages, strict=True))
        self.outlined = steps[: memory.outlined] if earlier else []
        self._folded = set(memory.folded.split())
        self.needs = self._judge()
        regret = sum(step.size for step in steps[len(earlier) :] if self._was_missed(step))
        grown = memory.extra + _ROOM_PER_REFETCH * regret
        self._extra = grown if regret >= _MUCH_TOKENS else memory.extra // 2

    def survivors(self, keep: int) -> set[HistoryStep]:
        """The steps that a fold leaves whole while the window has room."""
        kept, for_files, extra = set(self.steps[-keep:]), limits.WORKING_SET_TOKENS, self._extra
        for step in reversed(self.steps[:-keep]):
            need = self.needs[step]
            if need == Need.IN_USE and step.size <= for_files:
                for_files -= step.size
            elif need != Need.REFETCHED:
                if need == Need.STALE or not step.fetches or (extra := extra - step.size) < 0:
                    continue
            kept.add(step)
        return kept

    def least_needed(self, among: Iterable[HistoryStep]) -> list[HistoryStep]:
        """The steps in the order in which to fold them, without the newest."""
        others = (step for step in among if step is not self.steps[-1])
        return sorted(others, key=lambda step: (self.needs[step], -self.ages[step]))

    def after_fold(
        self, kept: Sequence[HistoryStep], outlined: int, windows: Mapping[str, int], *, gists: bool
    ) -> Memory:
        in_view = {name for step in kept for name in _digests(step, gists)}
        gone = (n for step in self.steps for n in _digests(step, gists) if n not in in_view)
        folded = list(dict.fromkeys([*self._memory.folded.split(), *gone]))
        return Memory(
            dict(windows),
            " ".join(folded[-limits.REMEMBERED_FETCHES :]),
            [self.ages[step] for step in kept],
            outlined,
            self._extra,
        )

    def _judge(self) -> dict[HistoryStep, Need]:
        touched = {f.path: self.ages[step] for step in self.steps for f in step.fetches if f.path}
        recent = self.steps[-limits.WORKING_SET_STEPS :]
        in_work = {f.path for step in recent for f in step.fetches if f.changes}
        needs = {}
        calls: set[str] = set()
        changed: set[str | None] = set()
        overwritten: set[str | None] = set()
        for step in reversed(self.steps):
            current = [f for f in step.fetches if f.call not in calls and f.path not in overwritten]
            idle = min((touched[f.path] for f in current if f.path), default=None)
            if step.fetches and not current:
                needs[step] = Need.STALE
            elif any(self._stays_after_refetch(step, f, f.path in changed) for f in current):
                needs[step] = Need.REFETCHED
            elif any(f.path in in_work for f in current) or (
                idle is not None and idle * step.size < _FOR_A_TOUCHED_FILE
            ):
                needs[step] = Need.IN_USE
            else:
                needs[step] = Need.NONE
            calls.update(fetch.call for fetch in step.fetches)
            changed.update(fetch.path for fetch in step.fetches if fetch.changes)
            overwritten.update(fetch.path for fetch in step.fetches if fetch.overwrites)
        return needs

    def _stays_after_refetch(self, step: HistoryStep, fetch: Fetch, is_outdated: bool) -> bool:
        """Whether a refetched result is still kept. A large, outdated copy goes sooner."""
        steps = limits.WORKING_SET_STEPS + _FOR_AN_OUTDATED_COPY // step.size
        lasts = steps if is_outdated else max(steps, limits.REFETCHED_STEPS)
        return self.ages[step] < lasts and self._is_refetch(fetch)

    def _is_refetch(self, fetch: Fetch) -> bool:
        is_archived = fetch.path is not None and fetch.path.startswith(f"{FOLDER}/steps-")
        is_known = fetch.call in self._folded or self._was_seen(fetch)
        return fetch.is_large and (is_known or is_archived)

    def _was_missed(self, step: HistoryStep) -> bool:
        """Whether the step brought back just what had been folded away, and nothing new."""
        return any(map(self._was_seen, step.fetches))

    def _was_seen(self, fetch: Fetch) -> bool:
        return bool(fetch.is_large and self._folded and {fetch.result, fetch.gist} & self._folded)


def _fetch(call: ToolCallPart, result: ToolReturnPart) -> Fetch:
    text = "".join(p if isinstance(p, str) else p.identifier for p in tokens.pieces(result))
    path, args = path_in(call), call.args_as_dict()
    return Fetch(
        digest(ascii([call.tool_name, sorted(args.items())]))[:_DIGEST_CHARS],
        _short(text),
        text,
        path,
        is_large=tokens.of_part(result) >= _SMALL_TOKENS,
        changes=path is not None and bool(_CHANGES.search(call.tool_name)),
        overwrites=path is not None and "write" in call.tool_name and "content" in args,
    )


def _short(text: str) -> str:
    return digest(text.encode(errors="replace"))[:_DIGEST_CHARS]


def _digests(step: HistoryStep, gists: bool) -> list[str]:
    large = (f for f in step.fetches if f.is_large)
    return [name for f in large for name in (f.call, f.gist if gists else f.result)]
