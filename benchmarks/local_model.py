"""A dozen small tasks on a real model, every other one streamed, with a budget and kills.

    python -m benchmarks.local_model http://127.0.0.1:8911/v1

The server's window is not declared, and several files are larger than it. With a weak model this
shows how runs end on a real wire and with real mistakes, not whether tasks are solved.

Three tasks are killed and resumed, and answers have at most 80 tokens.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.local_model import TASKS, play


def main(url):
    endings = Counter()
    for number, task in enumerate(TASKS):
        with tempfile.TemporaryDirectory() as home:
            (folder := Path(home, "work")).mkdir()
            _, result, errors = play(task, url, folder, streamed=number % 2 == 0)
        status = "traceback" if "Traceback" in errors else result["status"]
        endings[status] += 1
        said, cost = result.get("output", result.get("error")), result["cost"]
        print(f"{status:8} {cost['requests']:2} requests ${cost['usd']:.4f} ", end="")
        print(f"{task.prompt[:30]!r}: {said[:160]!r}", flush=True)
    print(dict(endings))


if __name__ == "__main__":
    main(sys.argv[1])
