"""The `Approvals` capability, and the `ask_user` tool."""

from collections.abc import Awaitable, Callable, Collection
from copy import copy, deepcopy
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cache
from inspect import isawaitable
from math import inf
from typing import Any, Self

from pydantic_ai import RunContext, Tool, ToolDefinition
from pydantic_ai.capabilities import ValidatedToolArgs
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ToolFailed
from pydantic_ai.tools import DeferredToolRequests, DeferredToolResults
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from backstay.capabilities import unknown_tools
from backstay.capabilities.approvals import asking
from backstay.capabilities.approvals.handler import ASKS_WITH, ApprovalHandler, can_ask
from backstay.capabilities.builtin_tools import READ_ONLY, user_tool_names
from backstay.capabilities.files import moving
from backstay.capabilities.files.resolving import resolved
from backstay.core.requests import Decision, Request
from backstay.runtime import callbacks
from backstay.runtime.run import Run

Rule = Callable[[str, dict[str, Any]], bool | Awaitable[bool]]
Answer = Decision | bool | str | None
Handler = Callable[[Request], Answer | Awaitable[Answer]]

_HANDLER = "handler"
_TOOLSET_ID = "backstay_questions"
_OUT_OF_TURN = (
    "This call was not run, because an earlier one in the same response had to wait for approval. "
    "Make it again if it is still needed."
)


async def ask_user(question: str) -> str:
    """Ask a person, and wait. It may take days: use it only if no assumption is safe."""
    raise CallDeferred(kind="question")


@dataclass
class Approvals(ApprovalHandler):
    """Has a person approve tool calls before they run, and answer the model's questions.

    Args:
        ask: The names of tools, with shell wildcards; or a function of a tool's name and its
            validated arguments that says whether to ask.
        handler: Answers a `Request` while the run waits: True, False, text (a question's answer,
            or the reason for a denial) or a `Decision`. With None, a durable run pauses.
        expires_after: Seconds, or a `timedelta`, until an open request counts as denied.
        questions: Give the model the `ask_user` tool.
    """

    ask: Collection[str] | Rule = ()
    _: KW_ONLY
    handler: Handler | None = None
    expires_after: float | timedelta | None = None
    questions: bool = True
    _held_at: int | None = field(default=None, init=False, repr=False, compare=False)
    _is_subagent: bool = field(default=False, init=False, repr=False, compare=False)
    _skipped: bool = field(default=False, init=False, repr=False, compare=False)

    backstay_stage = "approvals"

    def __post_init__(self) -> None:
        if not callable(self.ask):
            self.ask = [self.ask] if isinstance(self.ask, str) else list(self.ask)
            if not all(isinstance(name, str) for name in self.ask):
                raise TypeError(f"`ask` takes tool names or one function, not {self.ask!r}.")
        if (seconds := self.timeout()) is not None and not 0 < seconds < inf:
            raise ValueError(f"`expires_after` must be positive, not {self.expires_after!r}.")

    @classmethod
    def from_spec(
        cls,
        ask: list[str] | str = "",
        *,
        expires_after: float | None = None,
        questions: bool = True,
    ) -> Self:
        return cls(ask or (), expires_after=expires_after, questions=questions)

    def for_subagent(self, ctx: RunContext[Any]) -> Self:
        own = copy(self)
        own._is_subagent = True
        return own

    def get_toolset(self) -> AbstractToolset[Any] | None:
        return FunctionToolset([_tool()], id=_TOOLSET_ID).filtered(self._offers_questions)

    async def needs_approval(self, tool: ToolDefinition, args: dict[str, Any]) -> bool:
        if not callable(self.ask):
            return any(fnmatchcase(tool.name, pattern) for pattern in self.ask)
        verdict = self.ask(tool.name, args)
        return bool(await verdict if isawaitable(verdict) else verdict)

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        """Reject misspelt names, whose tools would run unasked. A sub-agent may lack some."""
        if ctx.run_step == 1 and self.ask and not (callable(self.ask) or self._is_subagent):
            unknown_tools.refuse(self.ask, ctx, tool_defs)
        return tool_defs

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, tool_def: ToolDefinition, args: ValidatedToolArgs, **_: Any
    ) -> ValidatedToolArgs:
        """The run's first `Approvals` applies the rules of all."""
        run = Run.of(ctx)
        if not run.is_first(self) or ctx.tool_call_approved or tool_def.toolset_id == _TOOLSET_ID:
            return args

        async def rule() -> bool:
            if (flag := (tool_def.metadata or {}).get(ASKS_WITH)) and args.get(flag):
                return True
            forms, rules = [args], run.all(Approvals)
            if any(callable(each.ask) for each in rules):
                forms += filter(None, [await resolved(ctx, tool_def, args)])
            calls = [(tool_def, form) for form in forms]
            # Whoever is asked before a file is replaced would not have it deleted unasked.
            if (name := moving.write_tool_for(tool_def)) and any(each.ask for each in rules):
                write = replace(tool_def, name=name)
                calls += [(write, it) for form in forms for it in await moving.as_writes(ctx, form)]
            return any([await each.needs_approval(*call) for call in calls for each in rules])

        # A held call runs last in its response, and sequential ones must not overtake it.
        is_behind = tool_def.sequential and self._held_at == ctx.run_step
        if not (is_behind and self._skipped) and await asking.is_held(ctx, rule):
            if tool_def.sequential:
                self._held_at, self._skipped = ctx.run_step, False
            raise ApprovalRequired
        if is_behind:
            self._skipped = True
            raise ToolFailed(_OUT_OF_TURN)
        return args

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Ask people in a run that is not durable. In a durable one, `RunLifecycle` does."""
        if (run := Run.of(ctx)).is_durable or not run.is_first(self):
            return None
        results = await asking.ask(ctx, requests)
        asking.announce_edits(ctx, results)
        return results

    def timeout(self) -> float | None:
        after = self.expires_after
        return after.total_seconds() if isinstance(after, timedelta) else after

    async def decide(self, request: Request) -> Decision | None:
        if self.handler is None:
            return None
        request = replace(request, args=deepcopy(request.args))
        return _decision(request, await callbacks.call(self.handler, request))

    def _offers_questions(self, ctx: RunContext[Any], tool: ToolDefinition) -> bool:
        run = Run.of(ctx)
        return bool(
            run.is_first(self)
            and can_ask(run)
            and all(each.questions for each in run.all(Approvals))
            and tool.name not in user_tool_names(ctx)
        )


@cache
def _tool() -> Tool[Any]:
    return Tool(ask_user, annotations=READ_ONLY)


def _decision(request: Request, answer: object) -> Decision | None:
    if answer is None or isinstance(answer, Decision):
        return answer
    if isinstance(answer, str):
        return Decision("answered" if request.kind == "question" else "denied", _HANDLER, answer)
    if not isinstance(answer, bool):
        raise TypeError(f"A handler returns True, False, text, a Decision or None, not {answer!r}.")
    if request.kind == "question" and answer:
        return Decision("answered", _HANDLER, "Yes.")
    return Decision("approved" if answer else "denied", _HANDLER)
