"""Estimating how many tokens messages take, without a tokenizer."""

import json
from collections.abc import Iterator

from pydantic_ai import ToolDefinition
from pydantic_ai.messages import (
    AudioUrl,
    BaseToolCallPart,
    BaseToolReturnPart,
    BinaryContent,
    CachePoint,
    DocumentUrl,
    ImageUrl,
    ModelMessage,
    TextContent,
    UploadedFile,
    VideoUrl,
)
from pydantic_ai.models import ModelRequestParameters

Media = BinaryContent | ImageUrl | AudioUrl | VideoUrl | DocumentUrl | UploadedFile

PART_TOKENS = 10
IMAGE_TOKENS = 1_600

_as_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


def of_text(text: str) -> int:
    """Estimate tokens: one for four ASCII characters, and about one a character otherwise."""
    return (len(text) + 3) // 4 + (size(text) - len(text)) // 2


def clip(text: str, limit: int) -> str:
    """The start of `text`, within `limit` tokens."""
    text = text[: 4 * max(0, limit)]
    while (excess := of_text(text) - max(0, limit)) > 0:
        text = text[: -max(1, excess // 2)]
    return text


def size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def of_media(media: Media) -> int:
    if not isinstance(media, BinaryContent) or media.is_image:
        return IMAGE_TOKENS
    is_text = media.media_type.startswith("text/") or media.media_type.endswith(("json", "xml"))
    return max(IMAGE_TOKENS, len(media.data) // (4 if is_text else 50))


def of_part(part: object) -> int:
    if isinstance(content := getattr(part, "content", None), str):  # the common case, kept fast
        return PART_TOKENS + of_text(content)
    sizes = (of_text(it) if isinstance(it, str) else of_media(it) for it in pieces(part))
    return PART_TOKENS + sum(sizes)


def of_message(message: ModelMessage) -> int:
    return sum(map(of_part, message.parts))


def of_setup(parameters: ModelRequestParameters) -> int:
    return sum(PART_TOKENS + of_text(text) for text in setup_texts(parameters))


def setup_texts(parameters: ModelRequestParameters) -> Iterator[str]:
    """The texts that every request carries: instructions and tool definitions."""
    yield from (part.content for part in parameters.instruction_parts or ())
    for tool in offered_tools(parameters):
        yield f"{tool.name} {tool.description or ''} {tool.parameters_json_schema}"
    if parameters.output_object:
        yield json.dumps(parameters.output_object.json_schema)


def offered_tools(parameters: ModelRequestParameters) -> list[ToolDefinition]:
    """The tools that the model is shown. Deferred ones are not, until they are revealed."""
    tools = (*parameters.function_tools, *parameters.output_tools)
    return [t for t in tools if not t.defer_loading or t.name in parameters.revealed_tool_names]


def pieces(part: object) -> Iterator[str | Media]:
    """The text and the files of a message part, also of a kind that we have never seen."""
    content = getattr(part, "content", part)
    if isinstance(content, str):
        yield content
    elif isinstance(part, BaseToolCallPart):
        args = part.args or ""
        yield part.tool_name
        yield args if isinstance(args, str) else _as_json(args)
    elif isinstance(part, BaseToolReturnPart):
        yield from _result(part)
    else:
        yield from _items(content)


def _result(part: BaseToolReturnPart) -> Iterator[str | Media]:
    try:
        yield from part.content_items(mode="str", wrap_if_error=False)
    except ValueError:  # broken Unicode, which eviction is about to mend
        yield ascii(part.content)


def _items(content: object) -> Iterator[str | Media]:
    for item in content if isinstance(content, list | tuple) else [content]:
        if isinstance(item, str | Media):
            yield item
        elif isinstance(item, TextContent):
            yield item.content
        elif item is not None and not isinstance(item, CachePoint):
            yield repr(item)
