"""One attempt at the run, in a process of its own. It asks before each write to the store."""

import asyncio
import logging
import os
import re
import signal
import sys
import threading
import traceback
from collections import Counter
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from types import SimpleNamespace

from pydantic_ai import CallToolsNode
from pydantic_ai.capabilities import AbstractCapability

from backstay import Store
from backstay.core.errors import StoreError
from tests.campaign import story
from tests.campaign.breakages import BREAKAGES
from tests.support.provider import Provider

_place = ContextVar("place", default=())
_label = ContextVar("label")
_POLLS = 3  # a write that is repeated while waiting is not a new one each time


@dataclass
class Orders:
    location: str
    url: str
    cap: Decimal
    way: str
    breakage: str | None = None


class Line:
    """To the campaign. What was sent arrives, even if the process dies the moment after."""

    def __init__(self, pipe):
        self._pipe, self._sending, self._asking = pipe, threading.Lock(), threading.Lock()

    def tell(self, *message):
        with self._sending:
            self._pipe.send(message)

    def ask(self, *message):
        with self._asking:
            self.tell(*message)
            return self._pipe.recv()


class AskingStore(Store):
    """Names each write by its place in the run and the code that makes it."""

    def __init__(self, location, line):
        # A short lease, so that a rival soon takes over from a frozen worker.
        super().__init__(location, lease_timeout=1)
        self._line, self._previous, self._counts = line, {}, Counter()

    async def write(self, work, *args, **kwargs):
        self._announce(work)
        return await super().write(work, *args, **kwargs)

    async def write_inline(self, work, *args, **kwargs):
        self._announce(work)
        return await super().write_inline(work, *args, **kwargs)

    def _announce(self, work):
        place, name = _place.get(), _name(work)
        label = place, self._previous.get(place), name
        self._previous[place] = name
        self._counts[label] += 1
        _label.set((*label, min(self._counts[label], _POLLS)))

    async def _in_thread(self, work):
        return await super()._in_thread(partial(copy_context().run, work))

    def _commit(self, work, wait="patiently"):
        order = self._line.ask("write", _label.get())

        def then_commit(tx):
            try:
                return work(tx)
            finally:
                _die_if(order == "kill before a commit")

        try:
            _fail_if(order == "refused write")
            # A write that gave up on a busy store would escape its fault.
            result = super()._commit(then_commit, "patiently" if order else wait)
            _fail_if(order == "unanswered commit")
            return result
        except StoreError:
            self._line.tell("refused")
            raise
        finally:
            _die_if(order == "kill after a commit")


def _name(work):
    callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(2)))
    ours = [code.co_name for code in callers if "/backstay/" in code.co_filename]
    return "<".join([getattr(work, "__name__", "work"), *ours[:4]])


def _die_if(it_is_time):
    if it_is_time:
        os.kill(os.getpid(), signal.SIGKILL)


def _fail_if(it_is_time):
    if it_is_time:
        raise StoreError("The connection was lost.")


class Witness(AbstractCapability):
    """Tells what the run has been handed as recorded, and keeps track of where it is."""

    checkpointed = ()

    def __init__(self, line):
        self._line, self._step = line, 0

    async def before_run(self, ctx):
        self._line.tell("began")

    async def wrap_node_run(self, ctx, *, node, handler):
        who = re.search(r"Job (\w+)", ctx.prompt)[1]
        if who == "main" and isinstance(node, CallToolsNode):
            self._tell_state(ctx, node.model_response)
        return await _at((who, ctx.run_step, type(node).__name__), handler(node))

    async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
        about = args.get("prompt", args.get("words"))
        result = await _at((*_place.get(), call.tool_name, about), handler(args))
        if receipt := re.match(r"Receipt for (\w+ \w+)", str(result)):
            self._line.tell("receipt", receipt[1])
        return result

    async def after_model_request(self, ctx, *, request_context, response):
        self._line.tell("reply", _serial(response))
        return response

    def _tell_state(self, ctx, response):
        """It must be the same whether the run came here live, by replay or by a leap."""
        if ctx.run_step > self._step + 1:
            self._line.tell("leapt", ctx.run_step)
        self._step = ctx.run_step
        said = [_gist(part) for message in ctx.messages for part in message.parts]
        self._line.tell("state", (_serial(response), [ctx.run_step, ctx.usage.requests, *said]))


def _serial(response):
    return int(story.SERIAL.search(response.text)[1])


def _gist(part):
    return repr([getattr(part, name, None) for name in ("part_kind", "args", "content", "outcome")])


async def _at(place, work):
    token = _place.set(place)
    try:
        return await work
    finally:
        _place.reset(token)


class _Telling(logging.Handler):
    def __init__(self, line):
        super().__init__()
        self._line = line

    def emit(self, record):
        self._line.tell("logged", self.format(record))


async def attempt(orders, line):
    return await story.run(
        AskingStore(orders.location, line),
        Provider.model(SimpleNamespace(url=orders.url)),
        cap=orders.cap,
        way=orders.way,
        effect=partial(line.tell, "effect"),
        capabilities=[Witness(line)],
    )


def main(orders, pipe):
    line = Line(pipe)
    logging.root.addHandler(_Telling(line))
    if orders.breakage:
        BREAKAGES[orders.breakage].apply()
    try:
        line.tell("ended", "done", asyncio.run(attempt(orders, line)))
    except BaseException as error:
        line.tell("ended", type(error).__name__, "".join(traceback.format_exception(error)))
    os._exit(0)
