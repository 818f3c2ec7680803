"""Showing a run as it happens."""

import time
from collections.abc import AsyncIterable
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import (
    AgentStreamEvent,
    CompactionEndEvent,
    FunctionToolCallEvent,
    FunctionToolResultEvent,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolReturnPart,
)
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from backstay.agent.cost.tracking import Meter
from backstay.agent.durable.scope import recorder_of
from backstay.agent.stack import find
from backstay.core.money import format_usd
from backstay.core.text import printable
from backstay.store import Store, ledger, runs
from backstay.store.timeline import describe_call, describe_result


class Progress:
    """Prints finished lines. With `live`, the line in progress and a status follow below them."""

    def __init__(self, run_id: str, *, live: bool) -> None:
        self.mid_response = False
        self.showed_answer = False
        self._console = Console(stderr=not live, highlight=False)
        self._run_id = run_id
        self._began = time.monotonic()
        self._partial = ""
        self._status = "starting"
        self._replayed = 0
        self._spinner = Spinner("dots", style="cyan")
        self._live = (
            Live(console=self._console, get_renderable=self._footer, transient=True)
            if live
            else None
        )
        self.note(f"Run {run_id}")
        if self._live:
            self._live.start()

    async def follow(self, ctx: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
        recorder = recorder_of(ctx)
        recorded = recorder.answered_steps if recorder else 0
        # The last recorded step may have calls that are still to be made.
        calls = recorder.unclaimed(ctx.run_step, "tool") if recorder else []
        finished = {entry.content()["id"] for entry in calls if entry.state == "done"}
        status = _status_of(ctx) if ctx.run_step >= recorded else ""
        if self._live:
            self._live.start()
        async for event in events:
            is_open_call = (
                isinstance(event, FunctionToolCallEvent | FunctionToolResultEvent)
                and event.tool_call_id not in finished
            )
            if ctx.run_step < recorded or (ctx.run_step == recorded and not is_open_call):
                self._status, self._replayed = f"replaying step {ctx.run_step}", recorded
                continue
            if self._replayed:
                self.note(f"Replayed {self._replayed} recorded steps.")
                self._replayed = 0
            self._status = status
            self._show(event)
        self.mid_response = False

    def sum_up(self, store: Store) -> None:
        run, usd = (
            store.read_sync(runs.get, self._run_id),
            store.read_sync(ledger.run_usd, self._run_id),
        )
        self.note(f"Done in {run.steps} steps. Cost: {format_usd(usd)}.")

    def note(self, text: str, style: str = "dim") -> None:
        self._console.print(Text(printable(text), style), soft_wrap=True)

    def close(self) -> None:
        self._flush()
        if self._live:
            self._live.stop()

    def _show(self, event: AgentStreamEvent) -> None:
        self.mid_response |= isinstance(event, PartStartEvent)
        match event:
            case PartStartEvent(part=TextPart(content=text)):
                self._write(text)
            case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                self._write(text)
            case PartEndEvent():
                self._flush()
            case CompactionEndEvent():
                self.note("Folded older steps out of the context.")
            case FunctionToolCallEvent(part=call):
                self.showed_answer = False
                self.note(f"● {describe_call(call.tool_name, call.args)}", "cyan")
            case FunctionToolResultEvent(part=ToolReturnPart() as result):
                style = "dim" if result.outcome == "success" else "yellow"
                text = result.model_response_str(wrap_if_error=False)
                self.note(f"  {describe_result(text)}", style)

    def _write(self, text: str) -> None:
        self.showed_answer = self._live is not None
        *lines, self._partial = (self._partial + text).split("\n")
        for line in lines:
            self.note(line.removesuffix("\r"), "")

    def _flush(self) -> None:
        line, self._partial = self._partial, ""
        if line:
            self.note(line, "")

    def _footer(self) -> RenderableType:
        seconds = int(time.monotonic() - self._began)
        self._spinner.text = Text(f"{self._status} · {seconds} s · Ctrl-C stops", "dim")
        partial = [Text(printable(self._partial))] if self._partial else []
        return Group(*partial, self._spinner)


def _status_of(ctx: RunContext[Any]) -> str:
    facts = [f"step {ctx.run_step}"]
    meter = next(iter(find(ctx.root_capability, Meter)), None)
    if meter and meter.payer:
        # Not the ledger's figure, which holds the worst case of the request in flight.
        cost = format_usd(ctx.usage.cost) if ctx.usage.cost is not None else "cost unknown"
        budget = meter.payer.budget
        facts += [cost if budget is None else f"{cost} of {format_usd(budget)}"] * (
            ctx.run_step > 1
        )
    if (used := ctx.context_window_used) is not None:
        facts.append(f"context {used:.0%}")
    return " · ".join(facts)
