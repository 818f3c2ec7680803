"""A run as one JSON Lines file: writing it, and reading it back. `Recording` has the format.

pydantic-ai is imported only where it is used, since it takes longer to load than a run to write.
"""

import json
import os
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, field_validator

from backstay.core import limits
from backstay.core.errors import InvalidExport
from backstay.core.masking import Masker
from backstay.core.money import Spend
from backstay.core.secret_fields import FieldMasker
from backstay.core.text import TextFile, one_line, with_newlines
from backstay.store import checks, journal, ledger, runs, schedule, secret_digests, sent, timeline
from backstay.store.database import Transaction
from backstay.store.journal import OPAQUE, Entry

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage, UserContent

FORMAT, VERSION = "backstay.run", 1

Record = dict[str, Any]
_PLAIN = {
    "ok": ("tool_return", "result"),
    "tool failed": ("tool_failed", "message"),
    "model retry": ("model_retry", "message"),
}
# These are in the file in another form, or hold what a guard refused or a hook read from a file.
_LEFT_OUT = (
    *("model", "tool", "history", "unanswered", "shared"),
    *("guard", "input_guard", "workspace"),
)


class RecordedCall(BaseModel):
    """A tool call, and how it went."""

    id: str
    tool: str
    args: Any = None
    outcome: str
    result: str = ""
    ran: bool
    shown: str | bool = False
    """What the model then got: True for the result, another text, or False if that is unknown."""
    records: list[Record] = []
    """How pydantic-ai encodes each of its outcomes, unless the result says it all."""

    def outcomes(self) -> list[Record]:
        if self.records or not self.ran:
            return list(self.records)
        kind, field = _PLAIN.get(self.outcome, _PLAIN["tool failed"])
        return [{"value": {field: self.result, "kind": kind}}]

    @field_validator("records")
    @classmethod
    def _readable(cls, records: list[Record]) -> list[Record]:
        try:
            for record in records:
                outcome_of(record)
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"one is not an outcome ({error})") from None
        return records


class RecordedStep(BaseModel):
    """A model request and the calls in its response."""

    type: Literal["step"] = "step"
    run: str
    step: int
    messages: list[str] = []
    text: str = ""
    calls: list[RecordedCall] = []
    responses: list[Record] = Field(min_length=1)
    records: dict[str, Record] = {}

    @field_validator("responses")
    @classmethod
    def _loadable(cls, responses: list[Record]) -> list[Record]:
        from pydantic_ai.durable_exec import JSON_CODEC
        from pydantic_ai.messages import ModelResponse

        JSON_CODEC.load(list[ModelResponse], responses)
        return responses


class Recording(BaseModel):
    """An exported run: its `prompt`, its `steps`, its `output`, and its `subagents`.

    Each line of its file is a JSON object with a `type`. A `run` line is followed by its `step`
    lines, and then by those of each sub-agent. The last is `{"type": "end", "lines": N}`, which
    counts the lines before it. A damaged file raises `InvalidExport`.

    A `run` has `format` ("backstay.run") and `version` (1). Its `id`, `status`, `model`,
    `context_window`, `folder`, `usd`, `output`, `error` and `check` are as `backstay show` has
    them. `parent`, `parent_step` and `parent_call` name the call in which a sub-agent ran.
    `from_command`, `prompt` and `history` say how it began. Only follow-ups, chats and named agents
    have a history, and only if it holds no secret.

    A `step` has its `run` and `step`, the `messages` that people sent, the model's `text`,
    pydantic-ai's `responses`, other `records` such as people's answers, and `calls`. Each call has
    `id`, `tool`, `args`, `outcome`, whether it `ran`, its `result` as text, and `records` if that
    is more than text. `shown` is what the model got: true for the result, another text, or false if
    that is unknown.
    """

    type: Literal["run"] = "run"
    format: str = FORMAT
    version: int = VERSION
    id: str
    parent: str | None = None
    parent_step: int | None = None
    parent_call: str | None = None
    status: str
    model: str | None = None
    context_window: int | None = Field(None, gt=0)
    folder: str | None = None
    from_command: bool = False
    prompt: Any
    history: list[Record] = []
    output: Any = None
    error: str | None = None
    usd: float | None = None
    check: Record | None = None
    steps: list[RecordedStep] = Field([], exclude=True, repr=False)
    subagents: list["Recording"] = Field([], exclude=True, repr=False)

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> "Recording":
        """Read what `backstay export` wrote. Raises `InvalidExport` for any other file."""
        try:
            with Path(file).open("rb") as opened:
                if os.fstat(opened.fileno()).st_size > limits.EXPORT_BYTES:
                    raise ValueError(f"It is over the limit of {limits.EXPORT_BYTES:,} bytes.")
                decoded = TextFile.decode(opened.read(limits.EXPORT_BYTES))
            if decoded is None:
                raise ValueError("It is not text.")
            return _assembled(_lines(with_newlines(decoded.text)))
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InvalidExport(f"{file} cannot be read as an exported run. {reason}") from None

    def start(self) -> "tuple[str | list[UserContent] | None, list[ModelMessage]]":
        """The prompt and the history, as `agent.run` takes them."""
        from pydantic_ai.durable_exec import JSON_CODEC
        from pydantic_ai.messages import ModelMessage, UserContent

        prompt = JSON_CODEC.load(str | list[UserContent] | None, self.prompt)
        return prompt, JSON_CODEC.load(list[ModelMessage], self.history)


class _End(BaseModel):
    type: Literal["end"] = "end"
    lines: int
    """How many come before it. A file that was cut short lacks this line."""


_Line = Recording | RecordedStep | _End
_LINE: TypeAdapter[_Line] = TypeAdapter(Annotated[_Line, Field(discriminator="type")])


def export(tx: Transaction, run_id: str, masker: Masker) -> str:
    """A run and its sub-agents as JSON Lines, masked by `masker` even if it had no `Redact`."""
    top = runs.get(tx, run_id)
    own = secret_digests.masker_for(tx, top.root)

    def mask(value: Any) -> Any:
        safe = FieldMasker(masker).mask(_with_files_masked(value, masker))
        return own.mask_json(masker.mask_json(safe))

    lines: list[_Line] = []
    for run in (top, *runs.descendants(tx, run_id)):
        entries = journal.load(tx, run.id)
        lines += [_heading(tx, run, entries, mask), *_steps(tx, run.id, entries, mask)]
    lines.append(_End(lines=len(lines)))
    return "".join(json.dumps(line.model_dump()) + "\n" for line in lines)


def _heading(
    tx: Transaction, run: runs.RunRow, entries: list[Entry], mask: Callable[[Any], Any]
) -> Recording:
    launch = runs.detail(tx, run.root, "launch") or {}
    outcome, check = runs.detail(tx, run.id, "outcome") or {}, checks.latest(tx, run.id)
    prompt, history = (not run.parent and launch.get("task")) or runs.task_of(tx, run), []
    if isinstance(start := schedule.start_of(tx, run.id), dict):  # and so it is not encrypted
        prompt = start["prompt"][0]["parts"][0]["content"] if start["prompt"] else None
        history = [{k: v for k, v in m.items() if k != "workspace_ref"} for m in start["history"]]
    _, first = sent.latest([entry for entry in entries if entry.step <= 1])
    usd = Spend.total(ledger.of_run(tx, run.id, run.root, "model").values()).usd
    place = journal.place_of(entries)
    return Recording(
        **{name: getattr(run, name) for name in ("id", "parent", "parent_step", "parent_call")},
        status=run.status,
        model=(runs.detail(tx, run.id, "setup") or {}).get("model"),
        context_window=launch.get("context_window")
        or (first and first[0]["part"]["window"])
        or None,
        folder=place.id if place and place.is_folder else None,
        from_command=bool(launch),
        prompt=mask(prompt),
        history=[_masked_message(message, mask) for message in history],
        output=mask(outcome.get("output")),
        error=mask(outcome.get("error")),
        usd=None if usd is None else float(usd),
        check=mask(asdict(check)) if check else None,
    )


def _steps(
    tx: Transaction, run_id: str, entries: list[Entry], mask: Callable[[Any], Any]
) -> Iterator[RecordedStep]:
    at: dict[int, list[tuple[Entry, Record]]] = defaultdict(list)
    for entry in entries:
        at[entry.step].append((entry, entry.content()))
    by_number = {entry.number: entry for entry in entries}
    for step in timeline.with_answers(tx, run_id, timeline.steps_of(entries)):
        if not step["step"]:  # it has only calls that the given history had left open
            continue
        here = at[step["step"]]
        following = [content for entry, content in at[step["step"] + 1] if entry.kind == "model"]
        shown = sent.new_results(following[0], by_number) if following else {}
        records = {
            entry.key: content
            for entry, content in here
            if entry.state == "done" and entry.kind not in _LEFT_OUT and OPAQUE not in content
        }
        for content in records.values():
            content.pop("inputs", None)  # a side request's has what a guard withheld
        responses = [content["value"] for entry, content in here if entry.kind == "model"]
        yield RecordedStep.model_construct(
            run=run_id,
            step=step["step"],
            messages=mask(step["messages"]),
            text=mask(step["text"]),
            calls=[_call(call, here, shown.get(call["id"]), mask) for call in step["calls"]],
            responses=[_masked_message(response, mask) for response in responses],
            records=mask(records),
        )


def _call(
    call: Record, entries: list[tuple[Entry, Record]], shown: str | None, mask: Callable[[Any], Any]
) -> RecordedCall:
    records = mask(
        [
            {name: content[name] for name in ("value", "error") if name in content}
            for entry, content in entries
            if entry.kind == "tool" and content["id"] == call["id"]
            if entry.state in ("done", "raised")
        ]
    )
    result = mask(call.get("result", ""))
    if records and call["outcome"] == outcome_of(records[-1])[0]:
        result = outcome_of(records[-1])[1]  # fields are masked by their names, which text lacks
    recorded = RecordedCall(
        id=call["id"],
        tool=call["tool"],
        args=mask(timeline.parsed(call.get("args"))),
        outcome=call["outcome"],
        result=result,
        ran=bool(records),
        shown=False if shown is None else shown == call.get("result") or mask(shown),
    )
    recorded.records = records if records != recorded.outcomes() else []
    return recorded


def outcome_of(record: Record) -> tuple[str, str]:
    """How a call went and its result, from one of its records."""
    found = timeline.outcome_of("raised" if "error" in record else "done", record)
    return found["outcome"], found["result"]


def _masked_message(message: Record, mask: Callable[[Any], Any]) -> Record:
    """Mask what was said, and leave the ids and signatures that providers need."""

    def masked(name: str, value: Any) -> Any:
        if name == "args" and isinstance(args := timeline.parsed(value), dict):
            return value if (safe := mask(args)) == args else safe
        return mask(value) if name in ("args", "content", "instructions", "metadata") else value

    parts = [{name: masked(name, it) for name, it in part.items()} for part in message["parts"]]
    return {**{name: masked(name, it) for name, it in message.items()}, "parts": parts}


def _with_files_masked(value: Any, masker: Masker) -> Any:
    """Mask the text files in JSON, which has them in base64."""
    if isinstance(value, list):
        return [_with_files_masked(item, masker) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("kind") == "binary" and {"data", "media_type"} <= value.keys():
        from pydantic_ai.messages import BinaryContent

        from backstay.runtime.masking import is_text, masked

        if is_text(BinaryContent(b"", media_type=str(value["media_type"]))):
            data = masked(urlsafe_b64decode(value["data"]), masker)
            return {**value, "data": urlsafe_b64encode(data).decode()}
    return {name: _with_files_masked(item, masker) for name, item in value.items()}


def _lines(text: str) -> Iterator[_Line]:
    numbered = ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
    for place, (number, line) in enumerate(numbered):
        try:
            data = json.loads(line)
        except (ValueError, RecursionError):
            raise ValueError(f"Line {number:,} is not JSON.") from None
        if place == 0 and not (isinstance(data, dict) and data.get("format") == FORMAT):
            raise ValueError(f'Its first line lacks "format": "{FORMAT}".')
        if place == 0 and data.get("version") != VERSION:
            version = one_line(repr(data.get("version")), 20)
            raise ValueError(f"Its version is {version}, and this Backstay reads {VERSION}.")
        try:
            yield (found := _LINE.validate_python(data))
            if isinstance(found, Recording):
                found.start()
        except ValidationError as error:
            fault = error.errors()[0]
            said = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".lstrip(": ")
            raise ValueError(f"Line {number:,} is damaged: {one_line(said, 200)}") from None


def _assembled(given: Iterable[_Line]) -> Recording:
    if not (lines := list(given)):
        raise ValueError("It is empty.")
    *body, end = lines
    if not isinstance(end, _End):
        raise ValueError("Its last line is missing, so it was cut short.")
    if end.lines != len(body):
        raise ValueError(f"It should have {end.lines + 1:,} lines, and has {len(lines):,}.")
    known: dict[str | None, Recording] = {}
    for line in body:
        if isinstance(line, Recording) and (not known or line.parent in known):
            if known:
                known[line.parent].subagents.append(line)
            known[line.id] = line
        elif isinstance(line, RecordedStep) and line.run in known:
            if line.step != len(steps := known[line.run].steps) + 1:
                raise ValueError(f"Step {len(steps) + 1:,} of run {line.run!r} is not in place.")
            steps.append(line)
        else:
            raise ValueError("Its lines are out of order.")
    if not known:
        raise ValueError("It has no run.")
    return next(iter(known.values()))
