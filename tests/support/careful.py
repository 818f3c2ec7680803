"""A replayed model that does not edit blind: it rereads what it quotes and can no longer see."""

import json

from pydantic_ai import RunContext

from backstay.testing import Call
from tests.support.provider import Provider
from tests.support.wire import Reply

_SHORTEST_LINE = 12


class CarefulProvider(Provider):
    """Before an edit that quotes a line out of view, it repeats the latest call that gave it.

    For a line that it wrote, it reads the file. Either is a step, and is billed.
    """

    def __init__(self, recording, **options):
        super().__init__(recording.script, **options)
        self.recording = recording
        self.rereads = {}
        """By the id of the repeated call, its result."""
        self._next = 0

    def tools(self):
        """The recording's tools, which also answer the rereads."""

        def answering(tool):
            def call(ctx: RunContext, **args):
                return self.rereads.get(ctx.tool_call_id) or tool.function(ctx, **args)

            schema = tool.function_schema
            return type(tool).from_schema(
                call, tool.name, tool.description, schema.json_schema, takes_ctx=True
            )

        return list(map(answering, self.recording.tools()))

    def _reply(self, protocol, body, exchange):
        said = protocol.last_said(body)
        if said and said[1] and said[1][0] in self.rereads:
            self._turn_after[said] = self._next
            return super()._reply(protocol, body, exchange)
        reply = super()._reply(protocol, body, exchange)
        if exchange.turn is None or not (source := self._lost(reply, exchange.turn, body)):
            return reply
        call, result = source
        self._next, call_id = exchange.turn, f"toolu_reread_{len(self.rereads)}"
        self.rereads[call_id] = result
        return Reply("", [(call_id, call.tool, call.args)])

    def _lost(self, reply, turn, body):
        quoted = [
            line.strip()
            for _, tool, args in reply.calls
            for line in str(args.get("oldText", "") if tool == "edit" else "").splitlines()
            if len(line.strip()) >= _SHORTEST_LINE
        ]
        request = json.dumps(body["messages"], ensure_ascii=False) if quoted else ""
        lost = (
            line for line in quoted if json.dumps(line, ensure_ascii=False)[1:-1] not in request
        )
        return next(filter(None, (self._source_of(line, turn) for line in lost)), None)

    def _source_of(self, line, turn):
        """The latest call that gave or wrote the line, and what repeating it returns."""
        for (index, place), result in reversed(self.recording.results.items()):
            call = self.script[index][place]
            if index < turn and line in result:
                return call, result
            written = call.args.get("content") or call.args.get("newText") or ""
            if index < turn and line in written:
                return Call("read", path=call.args["path"]), written
        return None
