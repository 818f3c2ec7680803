"""Small tasks for a real model behind an OpenAI-compatible server with a small window."""

import json
import time
from dataclasses import dataclass, field

from tests.support.helpers import backstay, python

LOG = "".join(
    f"2031-01-01 10:{n // 60:02}:{n % 60:02} request {n} took {n % 97} ms\n" for n in range(500)
)
TABLE = "".join(f"{n},item {n},{n * 37 % 1000}\n" for n in range(1_500))
POEM = "山のあなたの空遠く、幸い住むと人のいう。\n" * 400


@dataclass
class Task:
    prompt: str
    files: dict = field(default_factory=dict)
    kill: bool = False


TASKS = [
    Task("What is the capital of France?"),
    Task("List the files in this folder.", {"a.txt": "a", "b.txt": "b"}),
    Task("Read notes.txt and say what it says.", {"notes.txt": "The key is under the mat."}),
    Task("Read app.log and say what it is about.", {"app.log": LOG}),
    Task("Read app.log and say how it ends.", {"app.log": LOG}, kill=True),
    Task("Read stock.csv and name its columns.", {"stock.csv": TABLE}),
    Task("Read poem.txt and say which language it is in.", {"poem.txt": POEM}),
    Task("Write the word hello to the file out.txt.", kill=True),
    Task("In config.py, change DEBUG = True to DEBUG = False.", {"config.py": "DEBUG = True\n"}),
    Task("Use grep to find 'request 250' in app.log.", {"app.log": LOG}),
    Task("Write a very long story about a lighthouse. Use no tools.", kill=True),
    Task(f"Say in one sentence what this is:\n{LOG}"),
]


def play(task, url, folder, *, streamed):
    """Run a task by the command, under a budget. Returns its exit code and what it printed."""
    for name, text in task.files.items():
        (folder / name).write_text(text)
    store = ("--store", folder.with_suffix(".db"))
    options = {"env": {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}, "cwd": folder}
    spec = folder.with_suffix(".yaml")
    spec.write_text("model_settings: {max_tokens: 80}")  # a weak model may never end an answer
    flags = ("--json", *store, *["-v"] * streamed)
    start = ("run", task.prompt, "--id", "r", "-m", "openai-chat:local", "--no-ask", *flags)
    start += ("--budget", "0.04", "--price", "1,5", "--spec", spec)
    if task.kill:
        with python("-m", "backstay", *start, **options) as process:
            while process.poll() is None and not _has_asked(store):
                time.sleep(0.05)
            process.kill()
    ended = backstay(*(("resume", "r", *flags) if task.kill else start), **options)
    return ended.returncode, json.loads(ended.stdout), ended.stderr


def _has_asked(store):
    return json.loads(backstay("cost", "--json", *store).stdout).get("total", {}).get("requests")
