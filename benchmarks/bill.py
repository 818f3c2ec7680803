"""The bill for a real coding conversation, beside pydantic-ai with its cache on.

    python -m benchmarks.bill DATA_FOLDER [--times N]

The model's turns and the tools' results are recorded, so a harness decides only what is sent. It
is sent through Anthropic's client to the tests' loopback server, which bills it. Where an edit
quotes a line that the harness has taken out of view, the model rereads it first, and pays for that.

The server counts a token per four bytes of each block's JSON. A million tokens cost $0.30 read from
the cache, $3.75 written to it, $3 as other input and $15 as output. The window is 200,000 tokens
and the cache never expires. Unanswered calls are left out, and a turn that was cut short gets a
closing line.
"""

import argparse
import asyncio
import gzip
import json
import os
from pathlib import Path

from pydantic_ai import Agent, UsageLimits

from backstay import ContextManagerCapability, create_deep_agent
from tests.support.careful import CarefulProvider
from tests.support.recorded import Recording

WINDOW = 200_000


def ours(model, tools):
    context = ContextManagerCapability(context_window=WINDOW)
    return create_deep_agent(model, tools=tools, context_manager=context)


def peer(model, tools):
    return Agent(model, tools=tools, model_settings={"cache": True})


async def play(recording, build):
    with CarefulProvider(recording, window=WINDOW, keep_bodies=False) as provider:
        agent = build(provider.model(), provider.tools())
        await recording.converse(agent, usage_limits=UsageLimits(request_limit=None))
    sizes = [exchange.usage.input for exchange in provider.exchanges if exchange.usage]
    print(
        f"{build.__name__}: ${provider.bill:.2f}, {len(sizes)} requests "
        f"({len(provider.rereads)} rereads, {len(sizes) - len(provider.served)} summaries, "
        f"{len(provider.refusals)} refused), "
        f"{sum(sizes) // len(sizes):,} tokens on average and {max(sizes):,} at most"
    )
    return provider.bill


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("--times", type=int, default=1, help="repeat the conversation; ours only")
    options = parser.parse_args()
    with gzip.open(options.data / "runs-coding.jsonl.gz") as file:
        recording = Recording.of(json.loads(file.readline())["turns"] * options.times)
    bill = await play(recording, ours)
    if options.times == 1:
        print(f"ratio: {bill / await play(recording, peer):.2f}")


if __name__ == "__main__":
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    asyncio.run(main())
