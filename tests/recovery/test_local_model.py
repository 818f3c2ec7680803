"""One run on a real model. Set LOCAL_MODEL_URL to a server such as llama.cpp's, with /v1."""

import os

import httpx2
import pytest

from tests.support.local_model import TASKS, play

URL = os.environ.get("LOCAL_MODEL_URL", "http://127.0.0.1:8911/v1")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_killed_run_on_a_file_larger_than_the_window_ends_cleanly(tmp_path):
    try:
        httpx2.get(f"{URL}/models", trust_env=False).raise_for_status()
    except httpx2.HTTPError:
        pytest.skip(f"no model is served at {URL}")
    (folder := tmp_path / "work").mkdir()
    task = next(task for task in TASKS if task.kill and task.files)
    code, result, errors = play(task, URL, folder, streamed=True)
    is_cut_off = "cut off" in result.get("error", "")
    assert (code, result["status"]) in [(0, "done"), (4, "stopped")] or is_cut_off, errors
    assert 0 < result["cost"]["usd"] <= 0.04
