"""What `Redact` finds and what it changes needlessly, and how its time grows.

    python -m benchmarks.guards DATA_FOLDER

A labelled value counts as found only if none of its letters and digits is left.
"""

import argparse
import gzip
import json
import os
import time
from collections import Counter
from pathlib import Path

from pydantic_ai import Agent, UsageLimits

from backstay.guards import Redact
from backstay.testing import Call, ScriptedModel

KINDS = ["EMAIL_ADDRESS", "CREDIT_CARD", "IBAN_CODE", "US_SSN", "IP_ADDRESS", "PHONE_NUMBER"]
SECRET = "a" * 20 + "\\" * 8 + "b"
AWKWARD = [
    *(
        "a",
        "1",
        " ",
        "\\",
        "1 ",
        "1.",
        "1-",
        "1:",
        "a@",
        "@a.",
        "a.",
        "+1 ",
        "(1)",
        "1234 ",
        "ab12 ",
    ),
    *("eyJ", "eyJaaaaaaaa.", "sk-", "sk-a-", "SG.", "://a:", "Bearer ", "YWFh", "[REDACTED:"),
    *("PRIVATE KEY-----\n", "a" * 20 + "\\" * 40, "card 4111 ", "call me 1 ", "a@b.cd "),
    *("key", "token=", "password: ", 'secret="', "password=a(", "--password\n", "<secret>"),
    *("password: |\n ", "kind: Secret\ndata:\n", "mysql ", "aB3" * 21 + "x\n", "\\n", "END "),
    *(
        "password = Field(",
        'setPassword("',
        '"password", ',
        "a,password\n",
        'kty: "d":',
        "| token | ",
    ),
]


def load(folder, name):
    with gzip.open(folder / f"{name}.jsonl.gz") as file:
        return [json.loads(line) for line in file]


def redact(**options):
    return Redact([SECRET], key="benchmark", **options)


def seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def masking_time(*texts, **options):
    maskers = [redact(**options) for _ in range(2)]  # each remembers the texts that it has seen
    return min(seconds(lambda masker=masker: list(map(masker.mask, texts))) for masker in maskers)


def accuracy(texts, prompts):
    masker, found, labelled = redact(pii=True).masker, Counter(), Counter()
    for row in texts:
        text = row["text"]
        hidden = {at for start, end, _ in masker.spans(text) for at in range(start, end)}
        for kind, start, end in row["spans"]:
            labelled[kind] += 1
            found[kind] += all(at in hidden for at in range(start, end) if text[at].isalnum())
    for kind in KINDS:
        print(f"{kind}: {found[kind]} of {labelled[kind]}")
    changed = sum(masker.mask(prompt) != prompt for prompt in prompts)
    print(f"benign prompts changed: {changed} of {len(prompts)}")


def tool_results(folder):
    runs = (run for kind in ("coding", "repair", "airline") for run in load(folder, f"runs-{kind}"))
    calls = (call for run in runs for turn in run["turns"] for call in turn.get("calls", ()))
    results = [call["result"] for call in calls if call["result"]]
    masker = redact().masker
    changed = [
        line
        for result in results
        if masker.spans(result)
        for line in set(result.split("\n")) - set(masker.mask(result).split("\n"))
    ]
    lines = sum(result.count("\n") + 1 for result in results)
    speed = len("".join(results)) / 1e6 / masking_time(*results)
    print(f"tool results: {len(changed)} of {lines} lines change, {speed:.0f} MB a CPU second")
    for line in changed:
        print(" ", line)


def growth(texts):
    prose = "\n".join(row["text"] for row in texts) * 20
    for pii in (False, True):
        print(f"pii={pii}: {len(prose) / 1e6 / masking_time(prose, pii=pii):.1f} MB a CPU second")
    times = {
        unit: [masking_time(unit * (size // len(unit)), pii=True) for size in (20_000, 200_000)]
        for unit in AWKWARD
    }
    steepest = max(times, key=lambda unit: times[unit][1] / times[unit][0])
    slowest = max(times, key=lambda unit: times[unit][1])
    short, long = times[steepest]
    print(f"ten times the length takes at most {long / short:.1f} times as long ({steepest!r})")
    print(f"slowest: {0.2 / times[slowest][1]:.2f} MB a CPU second ({slowest!r})")


def overhead(prompts):
    def look(page: int) -> str:
        return "\n".join(prompts[page * 30 : page * 30 + 30])

    def run(*capabilities):
        model = ScriptedModel([*(Call("look", page=page) for page in range(100)), "done"])
        agent = Agent(model, tools=[look], capabilities=capabilities)
        return seconds(lambda: agent.run_sync("go", usage_limits=UsageLimits(request_limit=None)))

    run()
    print(f"100 steps with Redact(pii=True): {run(redact(pii=True)) / run():.2f} times the CPU")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    texts, prompts = load(folder, "pii-texts"), load(folder, "benign-prompts")
    accuracy(texts, prompts)
    tool_results(folder)
    growth(texts)
    overhead(prompts)


if __name__ == "__main__":
    main()
