"""Backstay beside its peers on one job, in one run. `speed_drivers.py` has the job.

    python -m benchmarks.speed FOLDER [N]

Each peer is installed into its own environment under FOLDER, unless it is there already.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
PEERS = {
    "deepagents": ["deepagents", "langgraph-checkpoint-sqlite"],
    "dbos": ["pydantic-ai-slim[dbos]"],
    "bare": ["pydantic-ai-slim"],
}
CLOSE, ROUNDS = ["backstay", "deepagents"], 3
FIGURES = {
    "cpu_ms": "CPU per step, ms",
    "wall_ms": "Time per step, ms",
    "disk_mb": "Disk, MB",
    "peak_mb": "Peak memory, MB",
    "resume_s": "Resume at the last step, s",
}
STARTS = {
    "backstay": "from backstay import create_deep_agent; create_deep_agent('test', durable=True)",
    "bare": "from pydantic_ai import Agent; Agent('test')",
}


def install(folder, name):
    python = folder / name / "bin" / "python"
    if not python.exists():
        venv.create(folder / name, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PEERS[name]], check=True)
    return python


def measure(python, name, steps):
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for mode in ["run"] if name == "bare" else ["run", "resume"]:
            command = [python, "-m", "benchmarks.speed_drivers", name, mode, str(steps), folder]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
            figures |= json.loads(done.stdout or sys.exit(done.stderr))
    return figures


def in_turns(pythons, steps):
    """The close ones take turns, since the machine's pace drifts. Each figure is a median."""
    rounds = {name: [] for name in pythons}
    for name in [*pythons, *CLOSE * (ROUNDS - 1)]:
        rounds[name].append(measure(pythons[name], name, steps))
    return {
        name: {key: median(run[key] for run in runs) for key in runs[0]}
        for name, runs in rounds.items()
    }


def table(columns):
    ours, *others = columns.values()
    print(f"\n{'':28}" + "".join(f"{name:>20}" for name in columns))
    for key, label in FIGURES.items():
        if not ours.get(key):
            continue
        cells = (f"{o[key]:.1f} ({ours[key] / o[key]:.2f} x)" if o.get(key) else "" for o in others)
        print(f"{label:28}{ours[key]:20.1f}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


def start_up():
    times = {name: [] for name in STARTS}
    for _ in range(9):
        for name, code in STARTS.items():
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", code], check=True)
            times[name].append(time.perf_counter() - began)
    ours, bare = map(median, times.values())
    print(f"Import and build an agent: {ours:.2f} s, {ours / bare:.2f} x bare pydantic-ai")


def main(folder, steps=1000):
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    pythons = {"backstay": sys.executable} | {n: install(Path(folder).absolute(), n) for n in PEERS}
    print("In brackets: the first column as a multiple of that one.")
    start_up()
    figures = in_turns(pythons, int(steps))
    table(figures)
    long = measure(sys.executable, "backstay", 10 * int(steps))
    table({f"{10 * int(steps):,} steps": long, f"{int(steps):,} steps": figures["backstay"]})


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
