"""Rows, a model that repeats its prompt, and the command with short waits."""

import json
import re
import sys
from pathlib import Path

from pydantic_ai import Agent

from backstay import Batch
from backstay.testing import ScriptedModel

SONNET = "anthropic:claude-sonnet-4-6"
QUICK = {
    "WORKER_POLL_SECONDS": 0.01,
    "FIRST_RETRY_SECONDS": 0.001,
    "FILL_JOB_SECONDS": 0.1,
    "FIRST_POLL_SECONDS": 0.03,
    "LONGEST_POLL_SECONDS": 0.05,
    "PARK_SECONDS": 0.02,
    "SUBMIT_SECONDS": 0.2,
    "SUSPECT_SECONDS": 1,
}


def numbered(count):
    return [{"text": f"row{number}"} for number in range(1, count + 1)]


def echo(body):
    """For the loopback provider."""
    return re.findall(r"row\d+", json.dumps(body))[0].upper()


def prompt_of(messages):
    return messages[0].parts[-1].content


def scripted(*turns, **options):
    return Agent(ScriptedModel(turns or [prompt_of], model=SONNET), **options)


def batch(agent, rows, **options):
    return Batch(agent, rows, **{"prompt": "{text}", "id": "b", "out": "out.jsonl", **options})


def output(name="result"):
    return [json.loads(line)[name] for line in Path("out.jsonl").read_text().splitlines()]


def write_rows(count):
    Path("in.csv").write_text("".join(["text\n", *(f"{r['text']}\n" for r in numbered(count))]))
    return ["batch", "in.csv", "--prompt", "{text}", "--out", "out.jsonl", "--id", "b"]


if __name__ == "__main__":
    from backstay.cli.main import main
    from backstay.core import limits

    vars(limits).update(QUICK)
    sys.exit(main())
