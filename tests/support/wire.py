"""The two providers' wire formats and rules, and a bill with prompt caching."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import accumulate

IMAGE_TOKENS = 1_500


class Refused(Exception):
    pass


@dataclass
class Thought:
    text: str
    bound_to: str = ""

    @property
    def signature(self):
        return hashlib.sha256(self.text.encode()).hexdigest() + self.bound_to


def binding(body, blocks):
    """The newest Claude models tie a thinking block to all that came before it but thinking."""
    if not body["model"].startswith("claude-opus-5-5"):
        return ""
    before = [block for block in blocks if block.get("type") != "thinking"]
    return hashlib.sha256(json.dumps(before).encode()).hexdigest()


@dataclass
class Usage:
    uncached: int
    read: int
    written: int
    output: int = 0
    model: str = ""

    @property
    def input(self):
        return self.uncached + self.read + self.written

    @property
    def usd(self):
        rates = (200, 10, 250, 1000) if "sonnet-5-6" in self.model else (300, 30, 375, 1500)
        counts = self.uncached, self.read, self.written, self.output
        cents = sum(count * rate for count, rate in zip(counts, rates, strict=True))
        return Decimal(cents) / 100_000_000


@dataclass
class Reply:
    text: str
    calls: list = field(default_factory=list)
    thought: Thought | None = None
    usage: Usage | None = None
    cut_at: int | None = None
    stop: str | None = None

    @property
    def mark(self):
        return self.text, tuple(call_id for call_id, _, _ in self.calls)

    @property
    def output_tokens(self):
        return self.cut_at or sum(map(tokens, Anthropic.content(self)))

    def cut_to(self, limit):
        if limit and self.output_tokens > limit:
            self.cut_at, self.text = limit, self.text[: limit * 4]

    def arguments(self, place):
        """A call's arguments as JSON, which the output limit cuts off in the last call."""
        text = json.dumps(self.calls[place][2])
        return text[: len(text) // 2] if self.cut_at and place == len(self.calls) - 1 else text


def tokens(block):
    """A token per four bytes of the block's JSON, and a flat rate for an image."""
    text = json.dumps(block, ensure_ascii=False)
    text, images = re.subn(r'"data": "[\w+/=]{200,}"|base64,[\w+/=]{200,}', "", text)
    return -(-len(text.encode()) // 4) + images * IMAGE_TOKENS


def bill(blocks, marks, cache):
    """A marked prefix of 1,024 tokens or more is cached. A mark looks back 20 blocks for one."""
    sizes = list(accumulate(map(tokens, blocks)))
    running, prefixes = hashlib.sha256(), []
    for block in blocks:
        running.update(json.dumps(block).encode())
        prefixes.append(running.digest())
    marks = [mark for mark in marks if sizes[mark] >= 1024]
    reachable = {at for mark in marks for at in range(max(0, mark - 20), mark + 1)}
    read = max((sizes[at] for at in reachable if prefixes[at] in cache), default=0)
    written = max((sizes[mark] - read for mark in marks), default=0)
    cache.update(prefixes[mark] for mark in marks)
    return Usage(sizes[-1] - read - written, read, written)


def require(condition, message):
    if not condition:
        raise Refused(message)


def pieces(text):
    return [text[at : at + 12 + len(text) // 8] for at in range(0, len(text), 12 + len(text) // 8)]


class Anthropic:
    @staticmethod
    def turns(body):
        """Neighbouring messages of one role are one turn."""
        turns = []
        for message in body["messages"]:
            content = message["content"]
            content = [{"type": "text", "text": content}] if isinstance(content, str) else content
            role = message["role"]
            if role == "system":  # the newest models take one after a user's turn
                require(
                    re.search("sonnet-5-6|opus-5", body["model"]), "role 'system' is not supported"
                )
                require(turns and turns[-1][0] == "user", "a system entry must follow a user's")
                role = "user"
            if turns and turns[-1][0] == role:
                turns[-1][1].extend(content)
            else:
                turns.append((role, list(content)))
        return turns

    @classmethod
    def check(cls, body):
        turns, used, waiting = cls.turns(body), set(), []
        require(turns and turns[0][0] == turns[-1][0] == "user", "must begin and end with user")
        require(len(cls.marks(body)) <= 4, "at most 4 blocks with cache_control")
        require(body["max_tokens"] >= 1, "max_tokens must be positive")
        thinking = body.get("thinking", {}).get("budget_tokens", 0)
        require(body["max_tokens"] > thinking, "max_tokens must exceed thinking.budget_tokens")
        for role, content in turns:
            require(content, "content must not be empty")
            results = [b["tool_use_id"] for b in content if b["type"] == "tool_result"]
            require(sorted(results) == sorted(waiting), f"results {results} for calls {waiting}")
            first = content[: len(results)]
            require(all(b["type"] == "tool_result" for b in first), "results must come first")
            waiting = [b["id"] for b in content if b["type"] == "tool_use"]
            for block in content:
                if block["type"] == "tool_use":
                    require(role == "assistant" and isinstance(block["input"], dict), "bad call")
                    require(re.fullmatch(r"[\w-]+", block["id"], re.A), f"bad id {block['id']}")
                    require(block["id"] not in used, f"tool_use id {block['id']} is not unique")
                    used.add(block["id"])
                elif block["type"] == "text":
                    require(block["text"].strip(), "text blocks must not be blank")
                elif block["type"] == "thinking":
                    signature = Thought(block["thinking"]).signature
                    require(block["signature"][:64] == signature, "invalid signature in thinking")
        blocks = cls.blocks(body)
        for at, block in enumerate(blocks):
            if block.get("type") == "thinking":
                is_same = block["signature"][64:] == binding(body, blocks[:at])
                require(is_same, "The block is bound to a different conversation")

    @classmethod
    def marked_blocks(cls, body):
        system = body.get("system") or []
        system = [{"type": "text", "text": system}] if isinstance(system, str) else system
        return [*body.get("tools", []), *system, *(b for _, c in cls.turns(body) for b in c)]

    @classmethod
    def blocks(cls, body):
        return [
            {key: value for key, value in block.items() if key != "cache_control"}
            for block in cls.marked_blocks(body)
        ]

    @classmethod
    def marks(cls, body):
        blocks = cls.marked_blocks(body)
        marks = [at for at, block in enumerate(blocks) if block.get("cache_control")]
        return marks + [len(blocks) - 1] * bool(body.get("cache_control"))

    @classmethod
    def last_said(cls, body):
        said = [content for role, content in cls.turns(body) if role == "assistant"]
        return (said and (
            "".join(b["text"] for b in said[-1] if b["type"] == "text"),
            tuple(b["id"] for b in said[-1] if b["type"] == "tool_use"),
        )) or None  # fmt: skip

    @staticmethod
    def too_long(size, window):
        return f"prompt is too long: {size} tokens > {window} maximum"

    @staticmethod
    def error(status, message):
        kinds = {
            400: "invalid_request_error",
            401: "authentication_error",
            429: "rate_limit_error",
            529: "overloaded_error",
        }
        return {
            "type": "error",
            "error": {"type": kinds.get(status, "api_error"), "message": message},
        }

    @staticmethod
    def content(reply):
        blocks = [{"type": "text", "text": reply.text}] if reply.text else []
        if thought := reply.thought:
            blocks.insert(
                0, {"type": "thinking", "thinking": thought.text, "signature": thought.signature}
            )
        calls = ({"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in reply.calls)
        return [*blocks, *calls]

    @classmethod
    def whole(cls, reply, model):
        usage, content = reply.usage, cls.content(reply)
        reasons = {
            "length": "max_tokens",
            "refusal": "refusal",
            "window": "model_context_window_exceeded",
        }
        if reply.cut_at and reply.calls:  # the last argument never came
            content[-1]["input"] = dict(list(content[-1]["input"].items())[:-1])
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": content,
            "stop_reason": reasons.get("length" if reply.cut_at else reply.stop)
            or ("tool_use" if reply.calls else "end_turn"),
            "stop_sequence": None,
            "usage": {
                "input_tokens": usage.uncached,
                "cache_read_input_tokens": usage.read,
                "cache_creation_input_tokens": usage.written,
                "output_tokens": usage.output,
            },
        }

    @classmethod
    def stream(cls, reply, model):
        def event(kind, **data):
            return f"event: {kind}\ndata: {json.dumps({'type': kind, **data})}\n\n"

        whole = cls.whole(reply, model)
        opening = {
            "content": [],
            "stop_reason": None,
            "usage": whole["usage"] | {"output_tokens": 1},
        }
        yield event("message_start", message=whole | opening)
        first_call = len(whole["content"]) - len(reply.calls)
        for index, block in enumerate(whole["content"]):
            if block["type"] == "text":
                empty = {"text": ""}
                deltas = [{"type": "text_delta", "text": p} for p in pieces(block["text"])]
            elif block["type"] == "thinking":
                empty = {"thinking": "", "signature": ""}
                deltas = [
                    {"type": "thinking_delta", "thinking": block["thinking"]},
                    {"type": "signature_delta", "signature": block["signature"]},
                ]
            else:
                empty, text = {"input": {}}, reply.arguments(index - first_call)
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in pieces(text)]
            yield event("content_block_start", index=index, content_block=block | empty)
            yield from (event("content_block_delta", index=index, delta=d) for d in deltas)
            yield event("content_block_stop", index=index)
        ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield event("message_delta", delta=ending, usage={"output_tokens": reply.usage.output})
        yield event("message_stop")


class OpenAI:
    @staticmethod
    def check(body):
        used, waiting = set(), []
        for message in body["messages"]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in waiting, "a tool message answers no call")
                waiting.remove(message["tool_call_id"])
                continue
            require(not waiting, f"calls {waiting} have no tool message")
            for call in message.get("tool_calls") or ():
                require(call["id"] not in used, f"call id {call['id']} is not unique")
                require(0 < len(call["id"]) <= 40, "a call id has 1 to 40 characters")
                used.add(call["id"])
                waiting.append(call["id"])
        require(not waiting, f"calls {waiting} have no tool message")

    @staticmethod
    def blocks(body):
        return [*body.get("tools", []), *body["messages"]]

    @classmethod
    def marks(cls, body):
        return [len(cls.blocks(body)) - 1]  # caching is automatic

    @staticmethod
    def last_said(body):
        for message in reversed(body["messages"]):
            if message["role"] == "assistant":
                ids = tuple(call["id"] for call in message.get("tool_calls") or ())
                return message.get("content") or "", ids
        return None

    @staticmethod
    def too_long(size, window):
        return f"This model's maximum context length is {window} tokens. Yours has {size} tokens."

    @staticmethod
    def error(status, message):
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
        code = "context_length_exceeded" if "maximum context" in message else code
        kind = "invalid_request_error" if status < 429 else "server_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    @staticmethod
    def whole(reply, model):
        message = {"role": "assistant", "content": reply.text or None}
        if reply.calls:
            message["tool_calls"] = [
                {
                    "id": i,
                    "type": "function",
                    "function": {"name": n, "arguments": reply.arguments(p)},
                }
                for p, (i, n, _) in enumerate(reply.calls)
            ]
        reason = "length" if reply.cut_at else "tool_calls" if reply.calls else "stop"
        reason = {"refusal": "content_filter", None: reason}.get(reply.stop, "length")
        usage = reply.usage
        return {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "created": 1_790_000_000,
            "model": model,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": usage.input,
                "prompt_tokens_details": {"cached_tokens": usage.read},
                "completion_tokens": usage.output,
                "total_tokens": usage.input + usage.output,
            },
        }

    @classmethod
    def stream(cls, reply, model):
        whole = cls.whole(reply, model)

        def chunk(delta=None, reason=None, usage=None):
            choices = [] if usage else [{"index": 0, "delta": delta, "finish_reason": reason}]
            data = whole | {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
            return f"data: {json.dumps(data)}\n\n"

        [choice] = whole["choices"]
        yield chunk({"role": "assistant"})
        yield from (chunk({"content": piece}) for piece in pieces(reply.text))
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            function = call["function"]
            opening = call | {"index": index, "function": function | {"arguments": ""}}
            yield chunk({"tool_calls": [opening]})
            for piece in pieces(function["arguments"]):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        yield chunk({}, choice["finish_reason"])
        yield chunk(usage=whole["usage"])
        yield "data: [DONE]\n\n"
