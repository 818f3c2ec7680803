"""The wire format and rules of OpenAI's Responses API, without state on the server."""

import hashlib
import json

from tests.support.wire import OpenAI, Thought, pieces, require

_REASONED = "_after_reasoning"


def _kind(item):
    return item.get("type", "message")


def _is_said(item):
    return _kind(item) in ("reasoning", "function_call") or item.get("role") == "assistant"


class Responses:
    error = staticmethod(OpenAI.error)
    too_long = staticmethod(OpenAI.too_long)

    @staticmethod
    def check(body):
        require(body.get("max_output_tokens", 16) >= 16, "max_output_tokens must be at least 16")
        require("previous_response_id" not in body, "previous response not found")
        items = body["input"]
        calls = [item["call_id"] for item in items if _kind(item) == "function_call"]
        ids = [item["id"] for item in items if item.get("id")]
        require(len(set(ids)) == len(ids), "duplicate item found")
        require(len(set(calls)) == len(calls), "call ids must be unique")
        waiting = set()
        for before, item, after in zip([{}, *items], items, [*items[1:], {}], strict=False):
            name = item.get("id") or ""
            if _kind(item) == "function_call":
                require(0 < len(item["call_id"]) <= 64, "a call id has 1 to 64 characters")
                waiting.add(item["call_id"])
            elif _kind(item) == "function_call_output":
                require(item["call_id"] in waiting, "no tool call found for function call output")
                waiting.remove(item["call_id"])
            elif _kind(item) == "reasoning":
                is_stored = body.get("store") is not False
                require(item.get("encrypted_content") or is_stored, f"item {name} not found")
                require(
                    (after.get("id") or "").endswith(name[2:] + _REASONED),
                    f"{name} was provided without its required following item",
                )
            if name.endswith(_REASONED):
                require(_kind(before) == "reasoning", f"{name} lacks its required reasoning item")
        require(not waiting, f"no tool output found for function calls {waiting}")

    @staticmethod
    def blocks(body):
        return [*body.get("tools", []), body.get("instructions"), *body["input"]]

    @classmethod
    def marks(cls, body):
        return [len(cls.blocks(body)) - 1]

    @staticmethod
    def last_said(body):
        said = []
        for item in reversed(body["input"]):
            if _is_said(item):
                said.insert(0, item)
            elif said:
                break
        texts = [item["content"] for item in said if _kind(item) == "message"]
        text = "".join(t if isinstance(t, str) else t[0]["text"] for t in texts)
        return (text, tuple(i["call_id"] for i in said if "call_id" in i)) if said else None

    @staticmethod
    def whole(reply, model):
        stem = "_" + hashlib.sha256(repr((reply.mark, reply.usage)).encode()).hexdigest()[:12]
        items = [
            {
                "type": "function_call",
                "id": f"fc_{place}{stem}",
                "call_id": call_id,
                "name": name,
                "arguments": reply.arguments(place),
                "status": "completed",
            }
            for place, (call_id, name, _) in enumerate(reply.calls)
        ]
        if reply.text:
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            message = {"type": "message", "role": "assistant", "status": "completed"}
            items.insert(0, message | {"id": f"msg{stem}", "content": content})
        if isinstance(thought := reply.thought, Thought):
            for first in items[:1]:
                first["id"] += _REASONED
            summary = [{"type": "summary_text", "text": thought.text}]
            reasoning = {"type": "reasoning", "id": f"rs{stem}", "summary": summary}
            items.insert(0, reasoning | {"encrypted_content": thought.signature})
        usage = reply.usage
        return {
            "id": f"resp{stem}",
            "object": "response",
            "created_at": 1_790_000_000,
            "model": model,
            "status": "incomplete" if reply.cut_at else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if reply.cut_at else None,
            "output": items,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": usage.input,
                "input_tokens_details": {"cached_tokens": usage.read},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.input + usage.output,
            },
        }

    @classmethod
    def stream(cls, reply, model):
        for number, (kind, data) in enumerate(cls._events(cls.whole(reply, model))):
            event = {"type": f"response.{kind}", "sequence_number": number, **data}
            yield f"event: response.{kind}\ndata: {json.dumps(event)}\n\n"

    @staticmethod
    def _events(whole):
        opening = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        yield "created", {"response": whole | opening}
        for index, item in enumerate(whole["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            if item["type"] == "reasoning":
                at["summary_index"], kind = 0, "reasoning_summary_text"
                empty, text = {"summary": [], "encrypted_content": None}, item["summary"][0]["text"]
            elif item["type"] == "message":
                at["content_index"], kind = 0, "output_text"
                empty, text = {"content": []}, item["content"][0]["text"]
            else:
                kind, empty, text = "function_call_arguments", {"arguments": ""}, item["arguments"]
            yield "output_item.added", {"output_index": index, "item": item | empty}
            if item["type"] == "reasoning":
                part = {"type": "summary_text", "text": ""}
                yield "reasoning_summary_part.added", at | {"part": part}
            for piece in pieces(text):
                yield f"{kind}.delta", at | {"delta": piece, "logprobs": []}
            yield "output_item.done", {"output_index": index, "item": item}
        yield whole["status"], {"response": whole}
