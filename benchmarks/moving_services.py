"""What the Dags of `moving_dags` reach: a model, a database, S3, an API, MCP servers and git.

All are on loopback or in a temporary folder. Run as a program, this is the MCP server.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MARK = "north-7731"
"""What every service holds, so that a tool's result shows that it got there."""
# It has no tool search of its own, which a script could not play.
MODEL = "anthropic:claude-opus-4-1"

_MODELS = (
    *("pydanticai_default", "pydantic_ai_default", "decision_default", "llm_primary"),
    *("llm_standby", "llm_fallback"),
)
_DATABASES = (
    *("postgres_default", "warehouse", "warehouse_agent_reader", "my_database", "sql_default"),
    "agent_memory_db",
)
_SESSIONS = Path("/tmp/airflow_agent_sessions")  # one example has this path in its code


def start(stack):
    """Start the services, and return an Airflow in this process that has connections to them."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moving-dags-")))
    _isolate(folder)
    if not _SESSIONS.exists():
        stack.callback(shutil.rmtree, _SESSIONS, ignore_errors=True)
    import pytest
    from airflow.utils.db import initdb

    from tests.airflow.local import Airflow
    from tests.support.provider import Provider

    initdb()
    patch = stack.enter_context(pytest.MonkeyPatch.context())
    airflow = Airflow(stack.enter_context(Provider()), patch)
    for conn_id in _MODELS:
        airflow.connect_model(conn_id, model=MODEL)
    airflow.connect_model("llm_primary_down_no_chain", password="revoked", model=MODEL)
    for serve in (_database, _bucket, _api, _mcp, _repository):
        serve(airflow, stack, folder)
    return airflow


def _isolate(folder):
    """Leave no client a credential or an address beyond this machine."""

    def refuse_others(event, arguments):
        address = arguments[1] if event == "socket.connect" else arguments
        if event in ("socket.connect", "socket.getaddrinfo") and isinstance(address, tuple):
            if address[0] not in ("127.0.0.1", "localhost", "::1"):
                raise OSError(f"The benchmark reaches only loopback, not {address[0]}.")

    sys.addaudithook(refuse_others)
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    os.environ.clear()
    (folder / "dags").mkdir()
    os.environ |= kept | {
        "HOME": str(folder),
        "AIRFLOW_HOME": str(folder),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AGENT_MEMORY_DB": str(folder / "memory.db"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "GIT_ALLOW_PROTOCOL": "file",
        "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    }


def _database(airflow, stack, folder):
    import psycopg

    from tests.support import postgres

    server = postgres.Server()
    stack.callback(server.remove)
    with psycopg.connect(url := server.new_database()) as database:
        for table in ("orders", "customers"):
            database.execute(f"CREATE TABLE {table} AS SELECT '{MARK}' AS region")
    for conn_id in _DATABASES:
        airflow.connect_postgres(conn_id, url)


def _bucket(airflow, stack, folder):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    stack.callback(server.stop)
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    # DataFusion's client is not Python's, and takes its address only from the environment.
    os.environ |= {"AWS_ENDPOINT_URL": url, "AWS_ENDPOINT": url, "AWS_ALLOW_HTTP": "true"}
    login, password, region = "local-login", "local-password", "us-east-1"
    client = boto3.Session(login, password, region_name=region).client("s3", endpoint_url=url)
    client.create_bucket(Bucket="acme-reports")
    put = {"september.txt": f"Revenue came from {MARK}.", "returns/all.csv": f"region\n{MARK}\n"}
    for key, body in (put | {"sales/all.parquet": _parquet()}).items():
        client.put_object(Bucket="acme-reports", Key=f"finance/{key}", Body=body)
    extra = {"endpoint_url": url, "region_name": region}
    for conn_id in ("aws_default", "aws_reports_reader"):
        airflow.connect(conn_id, "aws", login=login, password=password, extra=extra)


def _parquet():
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.table({"region": [MARK]}), sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def _api(airflow, stack, folder):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            info = dict.fromkeys(("name", "version", "summary", "requires_python"), MARK)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"info": info}).encode())

        do_POST = do_GET

    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.shutdown)
    for conn_id in ("my_api", "pypi"):
        airflow.connect(conn_id, "http", host="127.0.0.1", port=server.server_port)


def _mcp(airflow, stack, folder):
    extra = {"transport": "stdio", "command": sys.executable, "args": [__file__], "timeout": 120}
    for conn_id in ("my_mcp_server", "weather_mcp", "code_runner_mcp", "splunk_tools_mcp"):
        airflow.connect(conn_id, "mcp", extra=extra)
    airflow.connect("splunk_default", "generic", password="local-splunk-key")


def _repository(airflow, stack, folder):
    """A repository of skills, which git takes in place of the one on GitHub."""
    (skill := folder / "agent-skills/skills/sql-reporting").mkdir(parents=True)
    (skill / "SKILL.md").write_text(
        "---\nname: sql-reporting\ndescription: Style.\n---\nPlain SQL."
    )
    (folder / ".gitconfig").write_text(
        "[user]\nname = benchmark\nemail = benchmark@localhost\n"
        f'[url "file://{folder}/"]\ninsteadOf = https://github.com/my-org/\n'
    )
    for command in ("init", "add .", "commit -m Skills"):
        subprocess.run(
            ["git", *command.split()], cwd=skill.parents[1], check=True, capture_output=True
        )
    airflow.connect("github_skills", "git", host="https://github.com/my-org/agent-skills")


def _serve_mcp():
    """Speak just enough of MCP on stdio. A library would take seconds to start for each task."""
    tool = {"name": "get_forecast", "description": "Rain?", "inputSchema": {"type": "object"}}
    for request in map(json.loads, sys.stdin):
        results = {
            "initialize": {
                "protocolVersion": request.get("params", {}).get("protocolVersion"),
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "weather", "version": "1"},
            },
            "ping": {},
            "tools/list": {"tools": [tool]},
            "tools/call": {"content": [{"type": "text", "text": f"Rain in {MARK}."}]},
        }
        answer = {"error": {"code": -32601, "message": "No such method."}}
        answer = {"result": results[name]} if (name := request["method"]) in results else answer
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)


if __name__ == "__main__":
    _serve_mcp()
