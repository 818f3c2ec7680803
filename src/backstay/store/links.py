"""Where the console shows a run, for surfaces that link to it."""

import os
from urllib.parse import quote

PORT = 8470
VARIABLE = "BACKSTAY_CONSOLE_URL"


def run_url(run_id: str, base: str | None = None) -> str:
    """The run's page under `base`, which is by default `BACKSTAY_CONSOLE_URL`."""
    base = base or os.environ.get(VARIABLE) or f"http://127.0.0.1:{PORT}"
    return f"{base.rstrip('/')}/runs/{quote(run_id, safe='')}"


def batch_url(batch_id: str, base: str | None = None) -> str:
    """The address of the console's list of a batch's runs."""
    return f"{run_url('', base).removesuffix('/')}?q={quote(f'{batch_id}:', safe='')}"
