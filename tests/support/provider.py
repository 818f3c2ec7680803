"""A loopback server that speaks the Anthropic and OpenAI protocols as strictly as they do."""

import json
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass, field, replace
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from backstay.testing import Call
from tests.support import wire
from tests.support.responses import Responses
from tests.support.wire import Reply, Thought, Usage

KEY = "test-key"
SUMMARY = "Summary of the earlier work. " + "note " * 1190  # 1,500 tokens
_NO_ANSWER = ("(No answer.)", ())
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@dataclass
class Fault:
    """An HTTP status with an optional `body`, or one of these:

    - "drop": no answer. "overload": a stream with nothing but an error. "ping": only pings.
    - "cut", "close", "error", "stall": half a stream, then a broken connection, one that is closed
      in good order, an error event, or only pings.
    - "said": an answer of `text`, which stops for `reason` ("length", "refusal" or "window").
    - "uncounted": the answer, without usage.
    """

    kind: int | str
    headers: dict = field(default_factory=dict)
    body: object = None
    text: str = ""
    reason: str | None = None

    @property
    def serves_nothing(self):
        return isinstance(self.kind, int) or self.kind in ("drop", "overload", "ping")


@dataclass
class Exchange:
    body: dict
    at: float
    turn: int | None = None
    usage: Usage | None = None
    refusal: str | None = None


class Provider:
    """Plays a script, as `ScriptedModel` does. A request for a summary gets one."""

    def __init__(self, script=(), *, window=200_000, delay=0.0, keep_bodies=True):
        self.script = list(script)
        self.window = window
        self.delay = delay
        self.summary = SUMMARY
        self.faults = deque()
        self.fault_for = lambda body: None
        self.exchanges = []
        self.lost_output = Decimal(0)
        """The part of the bill for the answers of streams that were cut."""
        self._keep_bodies = keep_bodies
        self._cache = set()
        self._turn_after = {}
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.is_closed = threading.Event()
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_closed.set()
        self._server.shutdown()
        self._server.server_close()

    def play(self, script):
        """Start afresh."""
        self.script, self.exchanges, self._turn_after = list(script), [], {}

    @property
    def served(self):
        return [exchange.turn for exchange in self.exchanges if exchange.turn is not None]

    @property
    def refusals(self):
        return [exchange.refusal for exchange in self.exchanges if exchange.refusal]

    @property
    def bill(self):
        """In USD, at Claude Sonnet's prices."""
        return sum((e.usage.usd for e in self.exchanges if e.usage), Decimal(0))

    def env(self, protocol="anthropic"):
        if protocol == "anthropic":
            return {"ANTHROPIC_BASE_URL": self.url, "ANTHROPIC_API_KEY": KEY}
        return {"OPENAI_BASE_URL": f"{self.url}/v1", "OPENAI_API_KEY": KEY}

    def model(self, protocol="anthropic", *, key=KEY, name=None):
        """A pydantic-ai model that reaches this server through the provider's own client."""
        if protocol == "anthropic":
            from pydantic_ai.models.anthropic import AnthropicModel
            from pydantic_ai.providers.anthropic import AnthropicProvider

            provider = AnthropicProvider(base_url=self.url, api_key=key)
            return AnthropicModel(name or "claude-sonnet-4-6", provider=provider)
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        provider = OpenAIProvider(base_url=f"{self.url}/v1", api_key=key)
        if protocol == "responses":
            return OpenAIResponsesModel(name or "gpt-6.2-sol", provider=provider)
        return OpenAIChatModel(name or "gpt-4o", provider=provider)

    def answer(self, protocol, body):
        exchange = Exchange(body if self._keep_bodies else {}, time.monotonic())
        with self._lock:
            self.exchanges.append(exchange)
            fault = self.faults.popleft() if self.faults else None
            fault = fault or self.fault_for(body) or None
            if fault and fault.serves_nothing:
                return None, fault
            try:
                protocol.check(body)
                blocks = protocol.blocks(body)
                if (size := sum(map(wire.tokens, blocks))) > self.window:
                    raise wire.Refused(protocol.too_long(size, self.window))
            except wire.Refused as refusal:
                exchange.refusal = str(refusal)
                raise
            reply = self._reply(protocol, body, exchange)
            if fault and fault.kind == "said":  # the turn is still to be played
                reply, exchange.turn = Reply(fault.text, stop=fault.reason), exchange.turn - 1
            reply.cut_to(next(filter(None, map(body.get, _OUTPUT_LIMITS)), None))
            if reply.thought:
                reply.thought = replace(reply.thought, bound_to=wire.binding(body, blocks))
            self._turn_after[reply.mark] = (exchange.turn or 0) + 1
            if fault and fault.kind == "said":
                self._turn_after[_NO_ANSWER], exchange.turn = self._turn_after[reply.mark], None
            reply.usage = exchange.usage = wire.bill(blocks, protocol.marks(body), self._cache)
            if protocol is not wire.Anthropic:  # OpenAI neither reports nor bills cache writes
                reply.usage.uncached += reply.usage.written
                reply.usage.written = 0
            reply.usage.output, reply.usage.model = reply.output_tokens, body["model"]
            if fault and fault.kind == "cut" and body.get("stream"):
                self.lost_output += replace(reply.usage, uncached=0, read=0, written=0).usd
        time.sleep(self.delay)
        return reply, fault

    def _reply(self, protocol, body, exchange):
        opening = (
            body.get("system")
            or body.get("instructions")
            or body.get("messages", body.get("input"))[0]
        )
        if "Summarise this record" in json.dumps(opening)[:3000]:
            return Reply(self.summary)
        said = protocol.last_said(body)  # unknown if its ids were changed; then go on in order
        index = exchange.turn = self._turn_after.get(said, len(self.served) if said else 0)
        turn = self.script[index]
        turn = turn(body) if callable(turn) else turn
        said = turn if isinstance(turn, list) else [turn]
        return Reply(
            "".join(item for item in said if isinstance(item, str)),
            [
                (getattr(item, "id", f"toolu_{index:020}_{place}"), item.tool, item.args)
                for place, item in enumerate(said)
                if isinstance(item, Call)
            ],
            next((item for item in said if isinstance(item, Thought)), None),
        )


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients do get killed
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        protocol = wire.Anthropic if "/messages" in self.path else wire.OpenAI
        protocol = Responses if "/responses" in self.path else protocol
        size = int(self.headers["content-length"])
        data = self.rfile.read(size)
        if len(data) < size:
            raise ConnectionError
        body = json.loads(data)
        if KEY not in (self.headers["x-api-key"], (self.headers["authorization"] or "")[7:]):
            self.server.provider.exchanges.append(Exchange(body, time.monotonic(), refusal="key"))
            return self._send(401, protocol.error(401, "invalid x-api-key"))
        try:
            reply, fault = self.server.provider.answer(protocol, body)
        except wire.Refused as refusal:
            return self._send(400, protocol.error(400, str(refusal)))
        kind = fault and fault.kind
        if isinstance(kind, int):
            return self._send(kind, fault.body or protocol.error(kind, "try later"), fault.headers)
        if body.get("stream") and kind != "drop":
            events = list(protocol.stream(reply, body["model"])) if reply else []
            return self._stream(protocol, events, kind)
        if kind in ("overload", "error"):
            return self._send(529, protocol.error(529, "Overloaded"))
        if kind in ("drop", "ping", "stall", "close"):
            self.close_connection = True
            return None
        whole = protocol.whole(reply, body["model"])
        return self._send(
            200, whole | ({"usage": None} if kind == "uncounted" else {}), cut=kind == "cut"
        )

    def _stream(self, protocol, events, kind):
        if kind in ("close", "error", "stall"):
            events = events[: max(3, len(events) // 2 - 1)]
        if kind in ("overload", "error"):
            name = "event: error\n" * (protocol is wire.Anthropic)
            events.append(f"{name}data: {json.dumps(protocol.error(529, 'Overloaded'))}\n\n")
        if kind == "uncounted":
            events = [event for event in events if '"prompt_tokens"' not in event]
        if kind not in ("ping", "stall"):
            headers = {"content-type": "text/event-stream"}
            return self._send(200, "".join(events), headers, cut=kind == "cut")
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write("".join(events).encode())
        self.close_connection = True
        while not self.server.provider.is_closed.wait(0.02):
            self.wfile.write(b": ping\n\n")
        return None

    def _send(self, status, content, headers=None, *, cut=False):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for name, value in {"content-type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) * 2 // 3] if cut else data)
        self.close_connection = cut
