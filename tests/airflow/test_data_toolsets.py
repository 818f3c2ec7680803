"""Object storage, DuckDB, and the arguments of hooks' methods. One task serves most checks."""

import gzip
import json
import zipfile
from collections.abc import Callable
from datetime import datetime

import duckdb
import pytest
from airflow.sdk import BaseHook
from pydantic_ai import Agent

from backstay.airflow import HookToolset, ObjectStorageToolset, SQLToolset
from backstay.testing import Call, ScriptedModel
from tests.airflow.test_toolsets import answers


def said(toolset, *calls):
    """What the model is told of each call."""
    result = Agent(ScriptedModel([*calls, "Done."]), toolsets=[toolset]).run_sync("Go.")
    return [str(message.parts[0].content) for message in result.all_messages()[2::2]]


@pytest.fixture
def reports(tmp_path):
    (folder := tmp_path / "reports").mkdir()
    (tmp_path / "reports-private").mkdir()
    (tmp_path / "reports-private/pay.txt").write_text("salaries")
    (folder / "link").symlink_to(tmp_path / "reports-private")
    (folder / "2026").mkdir()
    (folder / "2026/q3.csv").write_text("region,sales\r\nZürich,7\r\n", "utf-16")
    (folder / "log.txt.gz").write_bytes(gzip.compress(b"one\ntwo\nthree\n"))
    return folder


def test_a_templated_prefix_is_read_only_and_secrets_are_masked_before_paging(
    airflow, provider, reports
):
    airflow.connect("disk", "fs", password="open-sesame-42")
    (reports / "key.txt").write_text("x" * 52 + "open-sesame-42")
    url = f"file://{reports.parent}/{{{{ 'reports' }}}}/"
    toolset = ObjectStorageToolset(url, conn_id="{{ 'disk' }}", max_output_bytes=60)
    script = [[Call("read_file", path=path) for path in ("2026/q3.csv", "key.txt")], "Done."]
    airflow.agent(script, toolsets=[toolset])
    table, key = answers(provider)
    assert ("rich,7" in table, "open-" in key) == (True, False)
    assert "write_file" not in str(provider.exchanges[0].body["tools"])


def test_listings_and_files_come_in_pages_and_within_limits(reports):
    (reports / "bomb.gz").write_bytes(gzip.compress(b"x" * 101))
    (reports / "photo.bin").write_bytes(b"\0\1\2")
    first, rest, lines, info, large, binary, missing = said(
        ObjectStorageToolset(str(reports), max_files=2, max_read_bytes=100, tool_prefix="r"),
        Call("r_list_files"),
        Call("r_list_files", offset=2),
        Call("r_read_file", path="log.txt.gz", offset=2, limit=1),
        Call("r_get_file_info", path="/photo.bin"),
        *(Call("r_read_file", path=path) for path in ("bomb.gz", "photo.bin", "nothing")),
    )
    assert first.startswith("2026/\nbomb.gz\t")
    assert (first.endswith("offset=2.]"), rest.endswith("photo.bin\t3")) == (True, True)
    assert (lines[:4], "offset=3" in lines, json.loads(info)["bytes"]) == ("two\n", True, 3)
    assert ("100 bytes" in large, "binary" in binary, "not exist" in missing) == (True,) * 3


@pytest.mark.parametrize(
    "folder", ["../reports-private", "2026/../../reports-private", "%2e%2e", "..\\x", "link"]
)
def test_no_path_leaves_the_prefix(reports, folder):
    told = said(
        ObjectStorageToolset(f"file://{reports}", allow_writes=True),
        Call("list_files", path=folder),
        Call("read_file", path=f"{folder}/pay.txt"),
        Call("write_file", path=f"{folder}/new.txt", content="x"),
    )
    assert ["outside the storage" in it for it in told] == [True] * 3
    assert list(reports.parent.rglob("new.txt")) == []


def test_a_file_is_replaced_only_when_that_is_asked_for(reports):
    writes = [("a", False), ("a", False), ("b", False), ("c", True)]
    calls = [Call("write_file", path="new/n.md", content=c, overwrite=o) for c, o in writes]
    told = said(ObjectStorageToolset(str(reports), allow_writes=True), *calls)
    assert [it.startswith("Wrote") for it in told] == [True, True, False, True]
    assert (reports / "new/n.md").read_text() == "c"


@pytest.mark.parametrize("path", ["", "reports"])
def test_a_prefix_that_names_no_place_is_refused(path):
    with pytest.raises(ValueError, match="URL such as"):
        ObjectStorageToolset(path).for_task()


@pytest.mark.parametrize("customer", ["", "/", "../reports-private"])
def test_a_template_cannot_widen_the_prefix(reports, customer):
    toolset = ObjectStorageToolset(f"file://{reports}/{{{{ customer }}}}/")
    with pytest.raises(ValueError, match="not a folder's name"):
        toolset.connect(lambda it: it.replace("{{ customer }}", customer))


def test_an_archive_is_neither_read_in_part_nor_written_as_text(reports):
    with zipfile.ZipFile(reports / "all.zip", "w") as archive:
        archive.writestr("a.csv", "first")
        archive.writestr("b.csv", "second")
    read, written = said(
        ObjectStorageToolset(str(reports), allow_writes=True),
        Call("read_file", path="all.zip"),
        Call("write_file", path="log.txt.gz", content="four", overwrite=True),
    )
    assert ("binary" in read, "plain text" in written) == (True, True)
    assert gzip.decompress((reports / "log.txt.gz").read_bytes()).startswith(b"one")


@pytest.fixture
def duck(airflow, tmp_path):
    (csv := tmp_path / "pay.csv").write_text("n\n77\n")
    with duckdb.connect(path := str(tmp_path / "shop.duckdb")) as database:
        database.execute(
            "CREATE TABLE Orders (n INT PRIMARY KEY); INSERT INTO orders VALUES (41);"
            "CREATE TABLE pay AS SELECT 77 AS n"
        )
    airflow.connect("duck", "duckdb", host=path)
    return csv


def test_duckdb_is_read_only_and_gives_only_its_allowed_tables(duck):
    tables, schema, rows, invalid, *refused = said(
        SQLToolset("duck", allowed_tables=["orders"]),
        Call("list_tables"),
        Call("get_schema", table_name="orders"),
        Call("query", sql="WITH o AS (FROM main.orders) SELECT n + 1 AS m FROM o"),
        Call("check_query", sql="SELECT nothing FROM orders"),
        Call("query", sql="DELETE FROM orders"),
        Call("query", sql="SELECT * FROM pay"),
        Call("query", sql='WITH "summarize" AS (SELECT 1) SELECT * FROM (summarize pay)'),
        Call("query", sql="WITH RECURSIVE pay AS (SELECT * FROM pay) SELECT * FROM pay"),
    )
    assert ("Orders" in tables, "pay" in tables, "primary_key" in schema) == (True, False, True)
    assert (json.loads(rows)["rows"], json.loads(invalid)["valid"]) == ([[42]], False)
    assert [it for it in refused if it.startswith("{")] == []


def test_duckdb_writes_rows_if_allowed_and_never_reads_a_file(duck):
    sources = [f"'{duck}'", f'"{duck}"', f"read_csv('{duck}')", f"(SUMMARIZE '{duck}')"]
    *refused, _, rows = said(
        SQLToolset("duck", allow_writes=True),
        *(Call("query", sql=f"SELECT * FROM {source}") for source in sources),
        Call("query", sql=f"INSERT INTO orders SELECT * FROM '{duck}'"),
        Call("query", sql=f"INSERT INTO orders SELECT c.n FROM orders, LATERAL {sources[2]} c"),
        Call("query", sql="INSERT INTO orders VALUES (1)"),
        Call("query", sql="SELECT sum(n) FROM orders"),
    )
    assert ([it for it in refused if it.startswith("{")], json.loads(rows)["rows"]) == ([], [[42]])


def test_duckdb_has_its_functions_but_none_that_looks_past_the_tables(duck):
    with duckdb.connect(duck.with_name("shop.duckdb")) as database:
        database.execute("CREATE MACRO list_avg(x) AS (SELECT n FROM pay)")
    calls = [
        "date_part('year', now()) > 2000",
        "x FROM orders, LATERAL unnest([list_sum([1])]) t(x)",
    ]
    calls += ["list_avg([1])", "Current_Setting('threads')", "json_serialize_plan('FROM pay')"]
    told = said(SQLToolset("duck"), *(Call("query", sql=f"SELECT {call}") for call in calls))
    assert [json.loads(it)["rows"] for it in told[:2]] == [[[True]], [[1]]]
    assert ["is not allowed" in it for it in told[2:]] == [True] * 3


class EventsHook(BaseHook):
    def find(self, team: str, since: datetime, done: Callable | None = None, **filters):
        return f"{team} {since.utcoffset()} {done} {filters}"


def test_a_hook_takes_kwargs_and_times_with_a_zone():
    pinned = {"team": "ours"}
    when = "2026-09-01T00:00:00"
    found, naive, *withheld = said(
        HookToolset(
            EventsHook(), allowed_methods=["find"], pinned_arguments=pinned, tool_name_prefix="e-"
        ),
        Call("e-find", since=f"{when}+02:00", kind="sale"),
        Call("e-find", since=when),
        Call("e-find", since=f"{when}Z", team="theirs"),
        Call("e-find", since=f"{when}Z", done="print"),
    )
    assert (found, "timezone" in naive) == ("ours 2:00:00 None {'kind': 'sale'}", True)
    assert ["cannot be given" in it for it in withheld] == [True, True]


@pytest.mark.parametrize("annotation", ["list[datetime] | None", "list[datetime.datetime]"])
def test_a_time_is_known_though_only_type_checkers_import_it(annotation):
    scope = {}
    exec(f"def since(self, times: {annotation!r}): return str(times[0].utcoffset())", scope)
    hook = type("Hook", (BaseHook,), {"since": scope["since"]})()
    calls = [Call("since", times=[f"2026-09-01T00:00:00{zone}"]) for zone in ("Z", "")]
    aware, naive = said(HookToolset(hook, allowed_methods=["since"]), *calls)
    assert (aware, "timezone" in naive) == ("0:00:00", True)
