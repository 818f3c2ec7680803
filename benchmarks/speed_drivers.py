"""One job on Backstay and on its peers: a model with no latency calls a tool N times.

    python -m benchmarks.speed_drivers NAME (run | resume) N FOLDER

`run` reports when the model gets its last request, and then kills itself. Each library is imported
only in its own environment.

The window is 200,000 tokens, and the model reports a token per four characters to every library.
"""

import asyncio
import base64
import json
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

WINDOW = 200_000
PRICED_AS = "claude-sonnet-4-6"


def fetch(n: int) -> str:
    """Fetch page n."""
    return base64.b64encode(random.Random(n).randbytes(1536)).decode()


def tokens(texts):
    """What the model reports to have read: the same rule for every library."""
    return 1_000 + sum(10 + len(text) // 4 for text in texts)


class Job:
    def __init__(self, mode, steps, folder):
        self.resumes, self.steps, self.folder = mode == "resume", int(steps), Path(folder)

    def start(self):
        self.cpu, self.wall = time.process_time(), time.perf_counter()

    def next_page(self, last):
        """The page that the model asks for after `last`, or None when it is done."""
        if last < self.steps:
            return last + 1
        if not self.resumes:
            self.report(
                cpu_ms=1000 * (time.process_time() - self.cpu) / self.steps,
                wall_ms=1000 * (time.perf_counter() - self.wall) / self.steps,
                disk_mb=sum(file.stat().st_size for file in self.folder.iterdir()) / 1e6,
                peak_mb=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
            )
            os.kill(os.getpid(), signal.SIGKILL)
        return None

    def finish(self, output):
        assert output == "done", output
        self.report(resume_s=time.perf_counter() - self.wall)

    def report(self, **figures):
        print(json.dumps(figures), flush=True)


def pydantic_model(job):
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    async def answer(messages, info):
        last = next((m for m in reversed(messages) if m.kind == "response"), None)
        page = info.function_tools and job.next_page(last.parts[0].args["n"] if last else 0)
        part = ToolCallPart("fetch", {"n": page}, f"call_{page}") if page else TextPart("done")
        read = tokens(text_of(sent) for message in messages for sent in message.parts)
        return ModelResponse([part], usage=RequestUsage(input_tokens=read, output_tokens=20))

    def text_of(part):
        content = getattr(part, "content", "")
        return content if isinstance(content, str) else content[0].content

    return FunctionModel(answer, model_name=PRICED_AS, profile={"context_window": WINDOW})


async def backstay(job):
    from backstay import Durable, create_deep_agent

    durable = Durable(job.folder / "runs.db")
    agent = create_deep_agent(pydantic_model(job), tools=[fetch], durable=durable)
    job.start()
    job.finish((await agent.run("go", run_id="job")).output)


async def bare(job):
    from pydantic_ai import Agent, UsageLimits

    agent = Agent(pydantic_model(job), tools=[fetch])
    job.start()
    await agent.run("go", usage_limits=UsageLimits(request_limit=None))


async def dbos(job):
    from dbos import DBOS, SetWorkflowID
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    url = f"sqlite:///{job.folder}/dbos.db"
    DBOS(config={"name": "job", "system_database_url": url, "run_admin_server": False})
    tool = DBOS.step()(fetch)
    agent = Agent(pydantic_model(job), name="job", tools=[tool], capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def workflow():
        return (await agent.run("go", usage_limits=UsageLimits(request_limit=None))).output

    DBOS.launch()
    job.start()
    with SetWorkflowID("job"):
        job.finish(await workflow())
    DBOS.destroy()


async def deepagents(job):
    from deepagents import create_deep_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langgraph.checkpoint.sqlite import SqliteSaver

    class Model(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **options):
            return self.bind(has_tools=True)

        def _generate(self, messages, stop=None, run_manager=None, has_tools=False, **options):
            last = next((m for m in reversed(messages) if m.type == "ai"), None)
            page = has_tools and job.next_page(last.tool_calls[0]["args"]["n"] if last else 0)
            calls = [{"name": "fetch", "args": {"n": page}, "id": f"call_{page}"}] if page else []
            read = tokens(message.content for message in messages)
            usage = {"input_tokens": read, "output_tokens": 20, "total_tokens": read + 20}
            said = AIMessage("" if page else "done", tool_calls=calls, usage_metadata=usage)
            return ChatResult(generations=[ChatGeneration(message=said)])

    with SqliteSaver.from_conn_string(str(job.folder / "checkpoints.db")) as saver:
        model = Model(profile={"max_input_tokens": WINDOW})
        agent = create_deep_agent(model, tools=[fetch], checkpointer=saver)
        config = {"configurable": {"thread_id": "job"}, "recursion_limit": 10**6}
        job.start()
        given = None if job.resumes else {"messages": [("user", "go")]}
        job.finish(agent.invoke(given, config, durability="sync")["messages"][-1].content)


DRIVERS = {driver.__name__: driver for driver in (backstay, bare, dbos, deepagents)}

if __name__ == "__main__":
    asyncio.run(DRIVERS[sys.argv[1]](Job(*sys.argv[2:])))
