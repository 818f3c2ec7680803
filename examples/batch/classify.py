"""Classify each review in a file. Kill it and start it again, and only the rest are run.

python classify.py reviews.csv labels.jsonl
"""

import asyncio
import sys
from collections import Counter
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent

from backstay import Batch


class Label(BaseModel):
    topic: Literal["delivery", "quality", "price", "other"]
    needs_reply: bool


agent = Agent("anthropic:claude-sonnet-5-6", instructions="Classify the review.", output_type=Label)


def classify(reviews: str, out: str) -> bool:
    batch = Batch(
        agent,
        reviews,
        prompt="Product: {product}\nReview: {text}",
        id=Path(out).stem,  # the same id goes on with the same batch
        out=out,
        budget_usd=5,  # for all rows and all starts together
        retry_failed=True,
    )
    info = asyncio.run(batch.run())
    print(info.summary())
    topics = Counter(row.result["topic"] for row in batch.results() if row.status == "done")
    for topic, count in topics.most_common():
        print(f"{count:6} {topic}")
    return info.status == "done"


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit(0 if classify(*sys.argv[1:]) else 1)
