"""`ScriptedModel`, which plays back a script of responses."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ToolCallPart,
    UserPromptPart,
)
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from backstay.runtime import tokens

_ID_PREFIX = "scripted-"


class Call:
    """A tool call in a script: `Call("write", file_path="a.txt", content="hi")`."""

    def __init__(self, tool: str, /, **args: Any) -> None:
        self.tool = tool
        self.args = args

    def __repr__(self) -> str:
        return f"Call({self.tool!r}, **{self.args!r})"


Said = str | Call | ModelResponsePart
Reply = Said | Sequence[Said]
Turn = Reply | Callable[[list[ModelMessage]], Reply | Awaitable[Reply]]


class ScriptExhausted(AssertionError):
    """The agent asked for more turns than the script has."""


class ScriptedModel(Model):
    """Gives the turns of a script in order, streamed or not.

    It finds its place from the messages that it is sent, so one instance serves concurrent runs,
    and a new process goes on where a killed one stopped.

    Args:
        script: Each turn is text, a `Call`, any response part, a list of these, or a function of
            the messages that returns one. It may be async, and may raise as a provider would.
        tasks: Scripts for sub-agents, by the prompt that `task` gives them.
        model: A name such as `anthropic:claude-sonnet-4-6`, to have that model's prices.
        context_window: The window that it reports, in tokens.
    """

    def __init__(
        self,
        script: Sequence[Turn],
        *,
        tasks: Mapping[str, Sequence[Turn]] | None = None,
        model: str = "backstay:scripted",
        context_window: int = 200_000,
    ) -> None:
        super().__init__(profile=ModelProfile(context_window=context_window))
        self.script = list(script)
        self.played: list[int] = []
        """The index of each turn that was asked for."""
        self.tasks = {
            prompt: ScriptedModel(turns, model=model) for prompt, turns in (tasks or {}).items()
        }
        self._system, _, self._name = model.rpartition(":")

    @property
    def model_name(self) -> str:
        return self._name

    @property
    def system(self) -> str:
        return self._system

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        for prompt in _opening_prompts(messages):
            if child := self.tasks.get(prompt):
                return await child.request(messages, model_settings, model_request_parameters)
        index = _next_turn(messages)
        if index >= len(self.script):
            raise ScriptExhausted(f"The script has {len(self.script)} turns; one more was needed.")
        self.played.append(index)
        turn = self.script[index]
        reply = turn(messages) if callable(turn) else turn
        if isinstance(reply, Awaitable):
            reply = await reply
        said = reply if isinstance(reply, list | tuple) else [reply]
        response = ModelResponse(
            [_part(item, f"call_{index}_{place}") for place, item in enumerate(said)],
            model_name=self._name,
            provider_name=self._system,
            provider_response_id=f"{_ID_PREFIX}{index}",
        )
        sent = tokens.of_setup(model_request_parameters) + sum(map(tokens.of_message, messages))
        response.usage = RequestUsage(input_tokens=sent, output_tokens=tokens.of_message(response))
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        _, prepared = self.prepare_request(model_settings, model_request_parameters)
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(
            response, model_request_parameters=prepared, replay_events=True
        )


def _opening_prompts(messages: list[ModelMessage]) -> list[str]:
    """The prompts in the first message. After a fold, a note of pydantic-ai's comes first."""
    said = (part.content for part in messages[0].parts if isinstance(part, UserPromptPart))
    return [content for content in said if isinstance(content, str)]


def _next_turn(messages: list[ModelMessage]) -> int:
    for message in reversed(messages):
        mark = isinstance(message, ModelResponse) and message.provider_response_id
        if mark and mark.startswith(_ID_PREFIX):
            return int(mark.removeprefix(_ID_PREFIX)) + 1
    return 0


def _part(said: Any, call_id: str) -> ModelResponsePart:
    if isinstance(said, Call):
        return ToolCallPart(said.tool, said.args, call_id)
    return TextPart(said) if isinstance(said, str) else said
