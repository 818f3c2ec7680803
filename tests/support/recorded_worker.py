"""Plays `runs-coding` durably, and logs what runs: `recorded_worker.py STORE LOG TURNS`."""

import asyncio
import os
import sys
import time

from backstay import Durable, create_deep_agent
from backstay.testing import ScriptedModel
from tests.support.helpers import public_data
from tests.support.recorded import Recording

recording = Recording.of(public_data("runs-coding")[0]["turns"][: int(sys.argv[3])])
log = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def logged(line, answer):
    os.write(log, f"{line}\n".encode())
    time.sleep(0.01)  # long enough for kills to fall inside
    return answer()


script = [
    lambda _, index=index, turn=turn: logged(f"model {index}", lambda: turn)
    for index, turn in enumerate(recording.script)
]
tools = recording.tools(lambda key, answer: logged(f"tool {key}", answer))
agent = create_deep_agent(ScriptedModel(script), tools=tools, durable=Durable(sys.argv[1]))
asyncio.run(recording.converse(agent))
