"""Settings, connections, time limits and failures."""

import asyncio

import pytest
from pydantic_ai.exceptions import UnexpectedModelBehavior, UserError
from sqlalchemy import create_engine

from backstay import ToolsetUnavailable
from backstay.testing import Call
from backstay.toolsets import SQLToolset
from tests.sql.shop import ALLOWED, ENDLESS, ask, decoded, rows
from tests.support.helpers import python
from tests.support.toolsets import answers


async def test_a_slow_query_is_stopped(shop):
    [slow] = await rows(shop.url, ENDLESS + "SELECT max(i) FROM n", timeout=0.2)
    assert "time limit of 0.2 s" in slow


async def test_cancelling_the_run_cancels_the_query(pg):
    async def until_running(count):
        active = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = "
        while len(pg.direct(active + "current_database()")) != count:
            await asyncio.sleep(0.02)

    options = {"allowed_functions": ["pg_sleep"], "timeout": 1_000}
    run = asyncio.create_task(ask(pg.url, "SELECT pg_sleep(1000)", **options))
    await until_running(1)
    run.cancel()
    await until_running(0)
    assert isinstance(
        (await asyncio.gather(run, return_exceptions=True))[0], asyncio.CancelledError
    )


async def test_errors_end_the_run_only_past_max_retries(shop):
    wrong = [Call("query", sql="SELECT nope FROM orders")] * 3
    assert all("nope" in answer for answer in await answers(SQLToolset(shop.url), *wrong))
    with pytest.raises(UnexpectedModelBehavior):
        await answers(SQLToolset(shop.url, max_retries=2), *wrong)


async def test_two_databases_serve_one_agent(shop, pg):
    toolsets = [SQLToolset(shop.url), SQLToolset(pg.url, schema="hr", tool_prefix="hr")]
    calls = [Call(name, sql="SELECT count(*) FROM orders") for name in ("query", "hr_query")]
    assert [decoded(a)["rows"] for a in await answers(toolsets, calls)] == [[[2]], [[1]]]
    with pytest.raises(UserError, match="tool_prefix"):
        await answers([SQLToolset(shop.url), SQLToolset(pg.url)])


async def test_your_own_engine_is_left_as_it_was(own_shop):
    url = own_shop.url.replace("postgresql:", "postgresql+psycopg:")
    engine = create_engine(url, isolation_level="AUTOCOMMIT", pool_size=1, max_overflow=0)
    queries = ["SELECT count(*) FROM orders", "SELECT bump()", "SELECT nope FROM orders"]
    count, *refused = await rows(
        engine, *queries, allowed_tables=ALLOWED, allowed_functions=["bump"]
    )
    assert (count, all("failed" in answer for answer in refused)) == ([[2]], True)
    with engine.connect() as connection:
        connection.exec_driver_sql("UPDATE secrets SET word = 'new'")
    engine.dispose()
    assert own_shop.direct("SELECT word, (SELECT count(*) FROM customers) FROM secrets") == [
        ["new", 2]
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_tables": []}, "empty"),
        ({"allowed_tables": "orders"}, "list of names"),
        ({"allow_writes": "false"}, "True or False"),
        ({"max_rows": 0}, "max_rows"),
        ({"allowed_tables": None}, "leave it out"),
        ({"timeout": float("nan")}, "timeout"),
        ({"url": "user:hunter2@host"}, "^Give a URL such as"),
        ({"url": "sqlite://"}, "StaticPool"),
    ],
)
def test_a_wrong_setting_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        SQLToolset(**{"url": "sqlite:///a.db", **options})


async def test_a_missing_database_fails_the_run(pg, tmp_path):
    for url in (f"sqlite:///{tmp_path}/typo.db", pg.url.replace("test@", "test:hunter2@") + "x"):
        with pytest.raises(ToolsetUnavailable) as caught:
            await ask(url, "SELECT 1")
        assert "hunter2" not in f"{caught.value} {SQLToolset(url)!r}"
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_each_toolset_needs_only_its_own_extra():
    code = """if True:
        import sys, backstay.toolsets as toolsets
        for name, hidden in [("SQLToolset", "sqlglot"), ("MCPToolset", "fastmcp")]:
            sys.modules[hidden] = None
            try:
                getattr(toolsets, name)
            except ImportError as error:
                print(error)
        del sys.modules["sqlglot"]
        toolsets.SQLToolset
        for module in list(sys.modules):
            if module.startswith(("sqlalchemy", "sqlglot", "backstay.toolsets.sql")):
                sys.modules[module] = None
        del sys.modules["fastmcp"]
        print(toolsets.MCPToolset.__name__)
    """
    with python("-c", code, fresh=True) as process:
        assert process.communicate()[0].splitlines() == [
            "SQLToolset needs the sql extra: pip install 'backstay[sql]'",
            "MCPToolset needs the mcp extra: pip install 'backstay[mcp]'",
            "MCPToolset",
        ]
