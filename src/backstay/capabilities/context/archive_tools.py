"""What eviction and compaction share: tools to read the archive, and tracking of cut pages."""

import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

from pydantic_ai import (
    BinaryContent,
    CallToolsNode,
    ModelRequestNode,
    RunContext,
    Tool,
    ToolDefinition,
)
from pydantic_ai.capabilities import AgentNode, NodeResult, ValidatedToolArgs
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    TextContent,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import Model
from pydantic_ai.toolsets import FunctionToolset

from backstay.capabilities.backends.archive import FOLDER
from backstay.capabilities.builtin_tools import READ_ONLY, user_tool_names
from backstay.capabilities.files import read_tracking, versioned
from backstay.capabilities.files.capability import Files
from backstay.capabilities.files.paths import Place, archive_place, explaining_errors, locate
from backstay.capabilities.files.reading import Positive, read_place
from backstay.capabilities.files.searching import grep_place
from backstay.core import limits
from backstay.core.codec import digest
from backstay.runtime import notes, tokens, upstream
from backstay.runtime.history import last_response, unanswered
from backstay.runtime.masking import texts_in
from backstay.runtime.model_layer import ModelCall, ModelLayer
from backstay.runtime.run import Feature, Run, capabilities_of_type

READERS = ("read", "grep", "archive_read", "archive_grep")

_SAVED = rf"{re.escape(FOLDER)}/\w+-[0-9a-f]{{10}}\."
_STAND_IN = re.compile(
    rf"left out[^\n]{{0,80}}{_SAVED}|<folded_steps file=\"{_SAVED}"
    r"|\n\[Lines? \d[^\n]{0,60}Continue with offset=[^\n]{0,40}\]\s{0,9}\Z"
)
_SMALL_TOKENS = 200


@dataclass
class ArchiveTools(Feature):
    """Offers `read` and `grep` for `.backstay/` where the agent has none that reach it.

    Without file tools, the model is sent them only once something has been put there.
    """

    _may_offer = True
    _has_files = True

    def copy_for_run(self, ctx: RunContext[Any]) -> Self:
        own = replace(self)
        vars(own)["_readers"] = self._readers  # durable engines want the very same toolset
        # A toolset costs time at every step, even one that offers nothing.
        own._has_files = bool(capabilities_of_type(ctx.root_capability, Files))
        own._may_offer = not own._has_files or bool({"read", "grep"} & user_tool_names(ctx))
        return own

    def get_toolset(self) -> FunctionToolset[Any] | None:
        return self._readers if self._may_offer else None

    def get_wrapper_model(self, model: Model) -> Model | None:
        return None if self._has_files else _ReadersOnDemand(model, f"{self.id}_readers")

    async def before_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
    ) -> ValidatedToolArgs:
        is_harmless = tool_def.annotations is not None and tool_def.annotations.read_only
        if not is_harmless and any(map(_STAND_IN.search, texts_in(call.args_as_dict()))):
            raise ToolFailed(
                "This call was not run: its arguments hold a marker for text that was left out, "
                "not that text. Read what the marker points to, and use the real content."
            )
        return args

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: "AgentNode[Any]", result: "NodeResult[Any]"
    ) -> "NodeResult[Any]":
        # Only here can what tools attached be told from the user's words, which must stay.
        if isinstance(node, CallToolsNode) and isinstance(result, ModelRequestNode):
            if node.tool_call_results is None:
                result.request.parts = list(map(_mark_attachment, result.request.parts))
        return result

    @cached_property
    def _readers(self) -> FunctionToolset[Any]:
        tools = list(map(copy, _tools()))
        for tool in tools:
            tool.prepare = self._offer
        return FunctionToolset(tools, id=f"{self.id}_readers")

    def _offer(self, ctx: RunContext[Any], tool: ToolDefinition) -> ToolDefinition | None:
        if (run := Run.of(ctx)).all(ArchiveTools)[0].id != self.id:
            return None
        if tool.name in user_tool_names(ctx):
            return replace(tool, name=f"archive_{tool.name}")
        return None if run.all(Files) else tool


class _ReadersOnDemand(ModelLayer):
    """Leaves the readers out of a request whose messages do not point into the archive.

    A step's tools are listed before its results are evicted or its history is folded. So only here
    can they arrive together with the first path that needs them.
    """

    def __init__(self, wrapped: Model, toolset_id: str) -> None:
        super().__init__(wrapped)
        self._toolset_id = toolset_id

    def outgoing(self, call: ModelCall) -> ModelCall:
        tools = call.parameters.function_tools
        others = [tool for tool in tools if tool.toolset_id != self._toolset_id]
        if len(others) == len(tools):
            return call
        for at, message in enumerate(call.messages):
            if isinstance(message, ModelRequest) and any(map(_names_archive, message.parts)):
                earlier = map(without_bound_thinking, call.messages[:at])  # it saw other tools
                return call._replace(messages=[*earlier, *call.messages[at:]])
        return call._replace(parameters=replace(call.parameters, function_tools=others))


async def read(
    ctx: RunContext[Any],
    file_path: str,
    offset: Positive = 1,
    limit: Positive = limits.PAGE_LINES,
    column: Positive = 1,
) -> str | BinaryContent:
    """Read a file under .backstay/, which keeps what was taken out of this conversation."""
    return await read_place(ctx, _place(ctx, file_path), file_path, offset, limit, column)


async def grep(ctx: RunContext[Any], pattern: str, path: str = FOLDER) -> str:
    """Search .backstay/, or one file in it, with an RE2 regex."""
    with explaining_errors(path):
        return await grep_place(_place(ctx, path), pattern)


@cache
def _tools() -> list[Tool[Any]]:
    return [Tool(function, annotations=READ_ONLY) for function in (read, grep)]


def _place(ctx: RunContext[Any], path: str) -> Place:
    if (place := archive_place(ctx, path)) is None:
        raise ToolFailed(f"This tool reaches only {FOLDER}/.")
    return place


def _names_archive(part: object) -> bool:
    content = getattr(part, "content", None)
    first = content[0] if isinstance(content, list) and content else content
    text = first.content if isinstance(first, TextContent) else first
    return isinstance(text, str) and f"{FOLDER}/" in text


def _mark_attachment(part: ModelRequestPart) -> ModelRequestPart:
    if not isinstance(part, UserPromptPart) or notes.kind_of(part):
        return part
    if tokens.of_part(part) < _SMALL_TOKENS:
        return part
    return notes.marked(
        "attachment", [part.content] if isinstance(part.content, str) else part.content
    )


async def mark_pages_unread(
    ctx: RunContext[Any], before: Sequence[ModelMessage], after: Sequence[ModelMessage]
) -> None:
    """Mark as unread the file pages that a rewrite of the history cut before they were sent."""
    run = Run.of(ctx)
    if run.journal.is_replayed(ctx) or not run.all(Files) or "read" in user_tool_names(ctx):
        return
    lost = {call for call, _ in _unsent_pages(before).items() - _unsent_pages(after).items()}
    reads = [c.args_as_dict() for c in last_response(before).tool_calls if c.tool_call_id in lost]

    async def take_back() -> None:
        for args in reads:
            with suppress(ToolFailed, KeyError, ValueError), explaining_errors(""):
                place = await locate(ctx, args["file_path"])
                start = int(args.get("offset", 1)), int(args.get("column", 1))
                if artifacts := versioned.artifacts_of(ctx):
                    await artifacts.not_shown(place, start)
                else:
                    await read_tracking.mark_unread(ctx, place, start)

    if reads:
        await run.journal.once(ctx, f"unread:{digest(sorted(lost))}", take_back)


def _unsent_pages(messages: Sequence[ModelMessage]) -> dict[str, int]:
    results = (part for part in unanswered(messages) if isinstance(part, ToolReturnPart))
    return {
        part.tool_call_id: id(part.content)
        for part in results
        if part.tool_name == "read" and part.outcome == "success"
    }


def without_bound_thinking(message: ModelMessage) -> ModelMessage:
    """Drop thinking that the newest Claude models refuse once what came before it changes."""
    if not isinstance(message, ModelResponse):
        return message
    if not upstream.claude_profile(message.model_name or "").get("anthropic_binds_thinking_blocks"):
        return message
    return replace(message, parts=[p for p in message.parts if not isinstance(p, ThinkingPart)])
