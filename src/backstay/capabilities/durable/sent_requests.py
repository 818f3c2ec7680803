"""Recording what the model is sent. `store/sent.py` describes the record, and reads it.

A request mostly repeats the one before it. So each of its items is compared with a snapshot of
that one's, which for unchanged text compares pointers, and only new items are masked and encoded.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelResponse
from pydantic_ai.models import Model

from backstay.core import secret_names
from backstay.core.codec import Damaged
from backstay.runtime import fingerprints, tokens
from backstay.runtime.journal import Record, running_step
from backstay.runtime.masking import masked
from backstay.runtime.model_layer import ModelCall, ModelLayer
from backstay.runtime.models import member_for
from backstay.runtime.notes import WITHHELD_KEY
from backstay.runtime.run import Run, RunPart, active_run
from backstay.store import journal, sent
from backstay.store.journal import Entry
from backstay.store.sent import Item

_HIDDEN = "[not recorded]"
_COMMON = ("text", "tool-call", "tool-return")  # their other fields are None by default
_SHORTEST_SHARED = 200  # a shorter item takes less room than saying where its content is


class NotedModel(ModelLayer):
    """Notes each request as it leaves the wrappers that change it."""

    def outgoing(self, call: ModelCall) -> ModelCall:
        run, step = Run.of(call.ctx) if call.ctx else active_run(), running_step.get()
        if run and run.is_durable:
            # Inside other recorded work, such as a summary, it is not the step's own request.
            if step is None or step.journal is not run.journal or step.kind == "model":
                run.state(SentRequests).in_flight = self.wrapped, call
        return call


@dataclass(slots=True)
class _SentItem:
    """An item of the last recorded request."""

    text: str
    snapshot: object = None


class SentRequests(RunPart):
    """Makes the records of a run's requests, and of the history that it ends with."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._journal = run.stored_journal
        self.in_flight: tuple[Model, ModelCall] | None = None
        self.as_given: tuple[Model, ModelCall] | None = None
        """The request before any model wrapper. It is used if a wrapper bypasses `NotedModel`."""
        self._after: int | None = None
        self._known: list[_SentItem] = []
        self._has_loaded = not self._journal.answered_steps

    async def take(self, number: int, response: ModelResponse) -> Record:
        """The record of the request in flight, to be saved in entry `number` with its response."""
        record: Record = {}
        if request := self.in_flight or self.as_given:
            record, self._known = await self._change(self._items(*request, response))
            self._after, self.in_flight, self.as_given = number, None, None
        self._journal.recent.clear()
        return record

    async def save_unanswered(self) -> None:
        """Record the request that the run has failed on, if there is one."""
        if self.in_flight:
            record, _ = await self._change(self._items(*self.in_flight, None))
            step = self._journal.step(self._journal.current_step, "unanswered")
            await step.save(record, "raised")

    async def save_history(self, messages: list[ModelMessage]) -> None:
        """Record the messages that the run ends with, from which another can go on."""
        step = self._journal.step(self._journal.current_step, "history")
        if step.found or self._journal.is_finished:
            return
        safe = masked(messages, self._journal.masker)
        try:
            dumped = ModelMessagesTypeAdapter.dump_python(safe, mode="json", warnings=False)
        except ValueError:  # a hook put in what JSON cannot hold, so only the steps are there
            return
        record, _ = await self._change((m["kind"], part) for m in dumped for part in m["parts"])
        await step.save({**record, "messages": [{**m, "parts": len(m["parts"])} for m in dumped]})

    def _items(
        self, model: Model, call: ModelCall, response: ModelResponse | None
    ) -> Iterator[tuple[str, Any]]:
        member, parameters = member_for(model, response), call.parameters
        settings = {
            **call.settings_on(member),
            "thinking": parameters.thinking,
            "native_tools": parameters.native_tools or None,
            "output_schema": parameters.output_object and parameters.output_object.json_schema,
        }
        given = {name: value for name, value in settings.items() if value is not None}
        window = model.context_window
        yield "settings", {"model": member.model_id, "window": window, "settings": given}
        for instruction in parameters.instruction_parts or ():
            yield "instructions", {"content": instruction.content}
        for tool in tokens.offered_tools(parameters):
            schema = tool.parameters_json_schema
            yield "tool", {"name": tool.name, "description": tool.description, "parameters": schema}
        for message in call.messages:
            if message.metadata and WITHHELD_KEY in message.metadata:
                message = self._as_shown(message)
            for part in message.parts:
                yield message.kind, part

    def _as_shown(self, message: ModelMessage) -> ModelMessage:
        """The response without what a guard withheld, which only the model may see."""
        given = self.as_given[1].messages if self.as_given else []
        alike = (other for other in reversed(given) if other.metadata == message.metadata)
        return next(alike, ModelResponse([]))

    async def _change(self, items: Iterable[tuple[str, Any]]) -> tuple[Record, list[_SentItem]]:
        """Encode these items as a change to the last request. Returns that, and the items."""
        await self._load()
        before, at = self._known, 0
        places: dict[str, int] = {}
        changes: list[Any] = []
        known: list[_SentItem] = []
        shared = list(_shareable(self._journal.recent))
        for kind, source in items:
            fields = source if isinstance(source, dict) else vars(source)
            if at < len(before) and _is_same(before[at].snapshot, fields):
                known.append(before[at])
            else:
                item = self._encoded(kind, source)
                known.append(_SentItem(text := _text_of(item), _snapshot(fields)))
                places = places or {each.text: place for place, each in enumerate(before)}
                if text not in places:
                    is_short = len(text) < _SHORTEST_SHARED
                    changes.append(item if is_short else _without_shared(item, shared))
                    continue
                at = at if at < len(before) and before[at].text == text else places[text]
            if changes and isinstance(changes[-1], list) and changes[-1][1] == at:
                changes[-1][1] += 1
            else:
                changes.append([at, at + 1])
            at += 1
        return {"sent": {"after": self._after, "items": changes}}, known

    def _encoded(self, kind: str, source: Any) -> Item:
        is_dumped = isinstance(source, dict) and "part_kind" in source  # and masked before that
        part = dict(source) if is_dumped else _jsonable(masked(source, self._journal.masker))
        for name in ("timestamp",) if is_dumped else ("timestamp", "metadata"):  # neither is sent
            part.pop(name, None)
        if part.get("part_kind") in _COMMON:
            part = {name: it for name, it in part.items() if it is not None or name == "content"}
        if is_dumped:
            return {"kind": kind, "tokens": 0, "part": part}
        if kind == "settings":
            return {"kind": kind, "tokens": 0, "part": _without_credentials(part)}
        if isinstance(source, dict):
            size = tokens.PART_TOKENS + tokens.of_text(" ".join(map(str, source.values())))
            return {"kind": kind, "tokens": size, "part": part}
        return {"kind": kind, "tokens": tokens.of_part(source), "part": part}

    async def _load(self) -> None:
        """Read the last request of an earlier attempt, so that a resume does not repeat it."""
        if self._has_loaded:
            return
        own, self._has_loaded = self._journal, True
        entries = await own.store.read(journal.load, own.run_id)
        own.recent[:] = [entry for entry in entries if entry.step >= own.answered_steps]
        with suppress(Damaged):  # then this request is recorded whole
            self._after, items = sent.latest(entries)
            self._known = [_SentItem(_text_of(item)) for item in items]


def _is_same(snapshot: object, fields: Mapping[str, object]) -> bool:
    try:
        return snapshot == fields
    except Exception:  # a value that was put in since may refuse to be compared
        return False


def _snapshot(fields: Mapping[str, object]) -> object:
    try:
        return fingerprints.snapshot(fields)
    except TypeError:
        return None


def _jsonable(source: object) -> Item:
    try:
        return dict(fingerprints.jsonable(source))
    except ValueError:  # such as broken Unicode, which must not cost the run its response
        return {"part_kind": getattr(source, "part_kind", None), "content": ascii(source)}


def _text_of(item: Item) -> str:
    return json.dumps([item["kind"], item["part"]], sort_keys=True)


def _shareable(entries: Iterable[Entry]) -> Iterator[tuple[list[object], object]]:
    """The results, texts and arguments that these entries hold, each with where it is."""
    for entry in entries:
        if entry.state != "done" or entry.kind not in ("model", "tool"):
            continue
        value, path = entry.content()["value"], [entry.number, "value"]
        for place, part in enumerate(value.get("parts", ())):
            for name in {"content", "args"} & part.keys():
                yield [*path, "parts", place, name], part[name]
        for name in {"result", "message"} & value.keys():
            yield [*path, name], value[name]
        if isinstance(result := value.get("result"), dict) and "return_value" in result:
            yield [*path, "result", "return_value"], result["return_value"]


def _without_shared(item: Item, shared: list[tuple[list[object], object]]) -> Item:
    part = item["part"]
    field = "args" if "args" in part else "content"
    path = next((path for path, value in shared if value and value == part.get(field)), None)
    return {**item, "part": {**part, field: None}, "from": [field, *path]} if path else item


def _without_credentials(value: Any, *, is_secret: bool = False) -> Any:
    """Settings without the values of headers and of keys, which `Redact` may not know of."""
    if isinstance(value, dict):
        return {
            name: _without_credentials(
                item, is_secret=is_secret or "headers" in name or bool(secret_names.needs(name))
            )
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_without_credentials(item, is_secret=is_secret) for item in value]
    return _HIDDEN if is_secret and isinstance(value, str) else value
