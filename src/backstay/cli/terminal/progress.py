"""Showing a run as it happens."""

import os
import time
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import (
    AgentStreamEvent,
    CompactionEndEvent,
    FunctionToolCallEvent,
    FunctionToolResultEvent,
    ModelResponseRejectedEvent,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolReturnPart,
)
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from backstay.cli.terminal import prose
from backstay.cli.terminal.output import DIFF_COLOURS
from backstay.core import limits, plans
from backstay.core.diffs import unified
from backstay.core.money import Spend, format_usd
from backstay.core.text import counted, one_line, printable, well_formed
from backstay.runtime.run import Run
from backstay.store import SqlStore, folder_log, ledger
from backstay.store.timeline import describe_call, describe_result, readable

_STEP_STYLES = {plans.MARKS["done"]: "dim", plans.MARKS["doing"]: "bold"}


class Progress:
    """Prints finished lines. With `live`, the line in progress and a status follow below them.

    Of a sub-agent it prints the calls, marked with the number of its `task`.
    """

    _WITH_DETAILS: tuple[str, ...] = ("todo",)

    def __init__(self, run_id: str, *, live: bool) -> None:
        self.showed_answer = False
        self.is_live = False
        """Whether the run has got past what it replays."""
        self.context = ""
        self._console = Console(stderr=not live, highlight=False)
        self._run_id = run_id
        self._began = time.monotonic()
        self._prose = prose.PlainText()
        self._status, self._cost, self._doing = "starting", "", ""
        self._spent_before = Decimal(0)
        self._replayed = 0
        self._calls: dict[tuple[str | None, str | None], ToolCallPart] = {}
        self._announced: dict[tuple[str | None, str | None], str] = {}
        self._last_line: tuple[str | None, str | None] | None = None
        """The call that was printed last, if no result has been printed since."""
        self._tasks: dict[tuple[str | None, str | None], int] = {}
        self._held: list[RenderableType] | None = None
        self._spinner = Spinner("dots", style="cyan")
        self._is_animated = live
        self._live: Live | None = None

    async def follow(self, ctx: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
        run = Run.of(ctx)
        recorded, is_child = run.journal.answered_steps, run.parent is not None
        # The last recorded step may have calls that are still to be made.
        finished = run.journal.recorded_calls(ctx.run_step, only_done=True)
        if self._is_animated and ctx.run_step >= recorded:
            await self._update_usage(_top_context(ctx))
        async for event in events:
            is_open_call = (
                isinstance(event, FunctionToolCallEvent | FunctionToolResultEvent)
                and event.tool_call_id not in finished
            )
            if ctx.run_step < recorded or (ctx.run_step == recorded and not is_open_call):
                if not is_child and not self.is_live:
                    self._status, self._replayed = f"replaying step {ctx.run_step}", recorded
                continue
            if self._replayed:
                self.note(f"Replayed {counted(self._replayed, 'recorded step')}.")
            self._replayed, self.is_live = 0, True
            if not is_child:
                self._status = f"step {ctx.run_step}"
                self._show_response(event)
            await self._show_call(ctx, event)

    def show_report(self, kind: str, data: dict[str, Any]) -> None:
        if kind == "checking":
            self._print(self._prose.finish())
            self._status = "checking"
            self.note(f"● check {one_line(data['name'], 100)}", "cyan")
        elif kind == "checked":
            self.note(f"  The check {data['result']}.", "green" if data["passed"] else "yellow")
        elif kind == "time_low":
            self.note(f"Told the model to wrap up, with {data['left']} left.", "yellow")

    def note(self, text: str, style: str = "dim") -> None:
        self._print([Text(printable(text), style)])

    def start(self) -> None:
        if self._is_animated and self._live is None:
            # A new one each time: one that is started again erases the lines above it.
            self._live = Live(
                console=self._console,
                get_renderable=self._footer,
                refresh_per_second=8,
                transient=True,
            )
            self._live.start()

    def close(self) -> None:
        self._print(self._prose.finish())
        if self._live:
            self._live.stop()
            self._live = None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Leave the terminal to a question. What sub-agents do meanwhile is shown after it."""
        self.close()
        held: list[RenderableType] = []
        self._held = held
        try:
            yield
        finally:
            self._held = None
            self._print(held)
            self.start()

    def _show_response(self, event: AgentStreamEvent) -> None:
        match event:
            case (
                PartStartEvent(part=TextPart(content=text))
                | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
            ):
                self.showed_answer = self._is_animated
                self._print(self._prose.add(text))
            case PartEndEvent():
                self._print(self._prose.finish())
            case ModelResponseRejectedEvent():
                self._print(self._prose.finish())
                self.note("That response did not count. Asking again.")
            case CompactionEndEvent():
                self.note("Folded older steps out of the context.")
            case FunctionToolCallEvent():
                self.showed_answer = False

    async def _show_call(self, ctx: RunContext[Any], event: AgentStreamEvent) -> None:
        match event:
            case FunctionToolCallEvent(part=call) if call.tool_name in self._WITH_DETAILS:
                self._calls[ctx.run_id, call.tool_call_id] = call  # shown next to its details
            case FunctionToolCallEvent(part=call):
                self._announce(ctx, call)
            case FunctionToolResultEvent(part=ToolReturnPart() as result):
                await self._show_result(ctx, result)

    def _announce(self, ctx: RunContext[Any], call: ToolCallPart) -> None:
        line, margin = describe_call(call.tool_name, call.args), self._margin(ctx)
        if call.tool_name == "task":
            line = f"task {self._number(ctx, call.tool_call_id)}{line.removeprefix('task ')}"
        self._last_line = ctx.run_id, call.tool_call_id
        self._announced[self._last_line] = line
        self.note(f"{margin}● {line}", "dim cyan" if margin else "cyan")

    async def _show_result(self, ctx: RunContext[Any], result: ToolReturnPart) -> None:
        margin, is_fine, details = self._margin(ctx), result.outcome == "success", []
        key = ctx.run_id, result.tool_call_id
        if call := self._calls.pop(key, None):
            self._announce(ctx, call)
            details = await self._details(call, is_own=not margin) if is_fine else []
        self._print(Text(" " * len(margin)) + line for line in details)
        line, is_task = self._announced.pop(key, ""), result.tool_name == "task"
        if details:
            self._last_line = None
        elif is_task or not margin or not is_fine:
            whose = f"{one_line(line, 40)}: " if line and key != self._last_line else ""
            whose = self._number(ctx, result.tool_call_id) if is_task else whose
            said = result.model_response_str(wrap_if_error=False)
            said = describe_result(said if is_fine else readable(said))
            text = Text(printable(f"{margin}  {whose}{said}"), "dim" if is_fine else "yellow")
            if self._is_animated:
                text.truncate(self._console.width, overflow="ellipsis")
            self._print([text])
            self._last_line = None

    def _margin(self, ctx: RunContext[Any]) -> str:
        parent, depth = Run.of(ctx).caller, Run.of(ctx).depth
        return "  " * depth + self._number(parent, parent.tool_call_id) if parent else ""

    async def _details(self, call: ToolCallPart, is_own: bool) -> list[Text]:
        """What to show in place of a call's result."""
        if not (is_own and call.tool_name == "todo"):
            return []
        lines = plans.lines_of(call.args_as_dict()) or []
        self._doing = next((it[4:] for it in lines if it.startswith(plans.MARKS["doing"])), "")
        return [Text(printable(f"  {line}"), _STEP_STYLES.get(line[:3], "")) for line in lines]

    def _number(self, ctx: RunContext[Any], call_id: str | None) -> str:
        return f"[{self._tasks.setdefault((ctx.run_id, call_id), len(self._tasks) + 1)}] "

    def _print(self, things: Iterable[RenderableType]) -> None:
        for thing in things:
            if self._held is None:
                self._console.print(thing, soft_wrap=isinstance(thing, Text))
            else:
                self._held.append(thing)

    async def _update_usage(self, ctx: RunContext[Any]) -> None:
        if (used := ctx.context_window_used) is not None:
            self.context = f"context {used:.0%}"
        if budget := Run.of(ctx).budget:
            payer = next((it for it in budget.chain() if it.account is None), budget)
            by_model = await payer.store.read(ledger.of_run, payer.run, payer.root, "model")
            spend = Spend.total(by_model.values())
            # What is reserved for a request in flight is its worst case, far above its cost.
            usd = self._spent_before + spend.spent_usd
            cost = "cost unknown" if spend.usd is None else format_usd(usd)
            self._cost = cost if payer.budget is None else f"{cost} of {format_usd(payer.budget)}"

    def _footer(self) -> RenderableType:
        seconds = f"{int(time.monotonic() - self._began)} s"
        facts = [self._status, self._cost, self.context, seconds, "Ctrl-C stops"]
        self._spinner.text = Text(" · ".join(filter(None, facts)), "dim")
        doing = [Text(printable(f"[>] {self._doing}"), "dim", no_wrap=True)] * bool(self._doing)
        return Group(*self._prose.unfinished(self._console.height // 2), *doing, self._spinner)


class ChatProgress(Progress):
    """A turn of a chat: text is Markdown, and a change to a file is shown as a diff."""

    _WITH_DETAILS = ("todo", "edit", "write")

    def __init__(self, run_id: str, store: SqlStore, folder: str, spent_before: Decimal) -> None:
        super().__init__(run_id, live=True)
        self._store, self._folder = store, folder
        self._spent_before, self._status = spent_before, "asking"
        self._prose = prose.MarkdownText()

    def show_text(self, text: str) -> None:
        self._print([*self._prose.add(text), *self._prose.finish()])

    async def _details(self, call: ToolCallPart, is_own: bool) -> list[Text]:
        if call.tool_name == "edit":
            return _edit_diff(call.args_as_dict())
        if call.tool_name == "write":
            return await _write_diff(call.args_as_dict(), self._store, self._run_id, self._folder)
        return await super()._details(call, is_own)


def _top_context(ctx: RunContext[Any]) -> RunContext[Any]:
    return _top_context(caller) if (caller := Run.of(ctx).caller) else ctx


def _edit_diff(args: dict[str, Any]) -> list[Text]:
    """An edit's diff, from the model's arguments, which hold nothing that it may not see."""
    old, new = (
        well_formed(str(args.get(name, "")).removesuffix("\n") + "\n").encode()
        for name in ("old_string", "new_string")
    )
    # Line numbers would count from the start of the passage, not of the file.
    body = unified(old, new, "").split("\n")[3:-1]
    return _coloured(["…" if line.startswith("@@") else line for line in body])


async def _write_diff(
    args: dict[str, Any], store: SqlStore, run_id: str, folder: str
) -> list[Text]:
    """A write's diff, from the run's record of the file, which is masked."""
    given = os.path.realpath(os.path.join(folder, str(args.get("file_path"))))
    found = await store.read(folder_log.diffs, run_id, os.path.relpath(given, folder))
    diffs = [each.diff for each in found if os.path.join(folder, each.path) == given]
    return _coloured(diffs[-1].split("\n")[2:-1]) if diffs else []


def _coloured(lines: list[str]) -> list[Text]:
    shown = [
        Text(printable("  " + line.removesuffix("\r")[:500]), DIFF_COLOURS.get(line[:1], "dim"))
        for line in lines[: limits.CHAT_DIFF_LINES]
    ]
    more = len(lines) - len(shown)
    return shown + [Text(f"  ({more:,} more lines)", "dim")] * bool(more)
