"""A real Airflow on loopback: API server and scheduler, and Celery workers if it has a broker."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

import httpx
import psutil


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def kill_tree(process):
    """SIGKILL a process of ours and all below it, frozen first so that none can react."""
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    action(member)


class Cluster:
    def __init__(self, home, dags, database, env, *, workers=0, python=sys.executable):
        self.home = Path(home)
        self.workers = []
        self._python = python
        self._worker_count = workers
        self._processes = []
        self._broker_port = free_port()
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        database = database.replace("postgresql://", "postgresql+psycopg2://")
        settings = {
            "API__HOST": "127.0.0.1",
            "API__PORT": port,
            "API__BASE_URL": url,
            "API_AUTH__JWT_SECRET": token_hex(32),
            "CELERY__BROKER_URL": f"redis://127.0.0.1:{self._broker_port}/0",
            "CELERY__RESULT_BACKEND": f"db+{database}",
            "CELERY__SYNC_PARALLELISM": 1,
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": False,
            "CORE__DAGS_FOLDER": dags,
            "CORE__DAGBAG_IMPORT_TIMEOUT": 300,
            "CORE__EXECUTION_API_SERVER_URL": f"{url}/execution/",
            "CORE__EXECUTOR": "CeleryExecutor" if workers else "LocalExecutor",
            "CORE__LOAD_EXAMPLES": False,
            "CORE__PARALLELISM": workers or 1,
            "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": True,
            "DATABASE__SQL_ALCHEMY_CONN": database,
            "SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": 20 if workers else 300,
            "SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT_DETECTION_INTERVAL": 2,
            "WORKERS__MIN_HEARTBEAT_INTERVAL": 2 if workers else 5,
        }
        self._env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")},
            **{f"AIRFLOW__{name}": str(value) for name, value in settings.items()},
            **{"AIRFLOW_HOME": str(home), "C_FORCE_ROOT": "1", **env},
        }
        self._api = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def __enter__(self):
        try:
            self._start_all()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._api.close()
        for process in self._processes:
            kill_tree(process)
            with suppress(psutil.NoSuchProcess):
                process.wait()

    def _start_all(self):
        for command in (["db", "migrate"], ["dags", "reserialize"]):
            assert self._airflow(*command).wait() == 0, self.output()
        if self._worker_count:
            where = ["--bind", "127.0.0.1", "--port", str(self._broker_port), "--save", ""]
            self._start("redis", "redis-server", *where)
        self._env["API_SERVER_PID"] = str(self._airflow("api-server").pid)  # for the benchmark
        # Without this flag a log server would listen on every interface.
        self._airflow("scheduler", "--skip-serve-logs")
        worker = [
            "celery",
            "worker",
            "--skip-serve-logs",
            "--without-gossip",
            "--without-mingle",
            "-c",
            "1",
        ]
        self.workers = [
            self._airflow(*worker, "-H", name, "--pid", f"{self.home}/{name}.pid")
            for name in (f"worker{number}" for number in range(self._worker_count))
        ]
        token = self.wait(self._token)
        self._api.headers["Authorization"] = f"Bearer {token}"

    def start_triggerer(self):
        self._airflow("triggerer", "--skip-serve-logs")

    def _token(self):
        with suppress(httpx.TransportError):
            return self._api.get("/auth/token").json()["access_token"]

    def _airflow(self, *arguments):
        return self._start(arguments[0], self._python, "-m", "airflow", *arguments)

    def _start(self, name, *command):
        with open(self.home / f"{name}.out", "a") as out:
            process = psutil.Popen(
                command, env=self._env, cwd=self.home, stdout=out, stderr=subprocess.STDOUT
            )
        self._processes.append(process)
        return process

    def output(self):
        files = [*self.home.glob("*.out"), *self.home.glob("logs/dag_id=*/**/*.log")]
        return "\n".join(f"== {file}\n{file.read_text()[-3000:]}" for file in files)

    def wait(self, condition, seconds=280):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < deadline, self.output()
            time.sleep(0.5)
        return found

    def call(self, method, path, body=None):
        response = self._api.request(method, f"/api/v2{path}", json=body)
        assert response.is_success, response.text
        return response.json()

    def trigger(self, dag_id):
        """Start a Dag whose one task is `agent`, and return that task's path in the API."""
        name = token_hex(4)
        self.call("POST", f"/dags/{dag_id}/dagRuns", {"dag_run_id": name, "logical_date": None})
        return f"/dags/{dag_id}/dagRuns/{name}/taskInstances/agent"

    def settled(self, task, seconds=280):
        """The task instance, once it has ended or waits for a person."""

        def look():
            found = self.call("GET", task)
            return found["state"] in ("success", "failed", "awaiting_input", "deferred") and found

        return self.wait(look, seconds)

    def log(self, dag_id):
        files = sorted(self.home.glob(f"logs/dag_id={dag_id}/**/*.log"))
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]
