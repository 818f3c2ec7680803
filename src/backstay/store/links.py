"""Where the console shows a run, for surfaces that link to it."""

import os
from urllib.parse import quote

PORT = 8470
VARIABLE = "BACKSTAY_CONSOLE_URL"


def run_url(run_id: str, base: str | None = None) -> str:
    """The run's page under `base`, which is by default `BACKSTAY_CONSOLE_URL`."""
    return _page("runs", run_id, base)


def batch_url(batch_id: str, base: str | None = None) -> str:
    return _page("batches", batch_id, base)


def _page(section: str, name: str, base: str | None) -> str:
    base = base or os.environ.get(VARIABLE) or f"http://127.0.0.1:{PORT}"
    return f"{base.rstrip('/')}/{section}/{quote(name, safe='')}"
