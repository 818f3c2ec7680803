"""The peak memory of a process that asks PostgreSQL for 50 rows of a small and of a large table.

    python -m benchmarks.sql_memory [PYTHON]

PYTHON is an interpreter with apache-airflow-providers-common-ai[sql] and the postgres provider.
Linux only.
"""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = {"small": 100, "large": 3_000_000}
SHOWN = 50


async def through_an_agent(toolset, sql):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    def reply(messages, _):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("query", {"sql": sql})])
        return ModelResponse([TextPart(messages[-1].parts[0].content)])

    result = await Agent(FunctionModel(reply), toolsets=[toolset]).run("go")
    return json.loads(result.output)["rows"]


async def ours(url, sql):
    from backstay.toolsets import SQLToolset

    return await through_an_agent(SQLToolset(url, allowed_tables=[*SIZES]), sql)


async def peer(url, sql):
    os.environ["AIRFLOW_CONN_DB"] = url.replace("postgresql:", "postgres:")
    from airflow.providers.common.ai.toolsets.sql import SQLToolset

    return await through_an_agent(SQLToolset("db", allowed_tables=[*SIZES]), sql)


async def plain(url, sql):
    import psycopg

    with psycopg.connect(url) as connection:
        return connection.execute(sql).fetchmany(SHOWN)


def measure(driver, url, table):
    ask = globals()[driver]
    asyncio.run(ask(url, "SELECT * FROM small"))  # imports, which are not to be timed
    began = time.perf_counter()
    rows = asyncio.run(ask(url, f"SELECT * FROM {table}"))
    seconds = time.perf_counter() - began
    assert len(rows) == SHOWN
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    print(json.dumps([int(peak) / 1024, seconds]))


def compare(peer_python=None):
    import psycopg

    from tests.support.postgres import Server

    drivers = {"ours": sys.executable, "plain": sys.executable, "peer": peer_python}
    server = Server()
    try:
        url = server.new_database()
        with psycopg.connect(url) as connection:
            for table, count in SIZES.items():
                connection.execute(
                    f"CREATE TABLE {table} AS SELECT n, md5(n::text) AS word, n / 100.0 AS amount "
                    f"FROM generate_series(1, {count}) n"
                )
        for driver, python in drivers.items():
            if python:
                (small, quick), (large, slow) = (
                    in_a_process(python, driver, url, t) for t in SIZES
                )
                print(
                    f"{driver:6} {small:5.0f} MB, then {large:5.0f} MB: {large / small:5.2f} x"
                    f"{quick:8.2f} s, then {slow:5.2f} s"
                )
    finally:
        server.remove()


def in_a_process(python, *arguments):
    with tempfile.TemporaryDirectory() as home:
        command = [python, "-m", "benchmarks.sql_memory", "--measure", *arguments]
        output = subprocess.check_output(command, env={**os.environ, "AIRFLOW_HOME": home})
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        compare(*sys.argv[1:])
