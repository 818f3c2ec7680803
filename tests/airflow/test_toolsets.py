"""Toolsets on connections."""

import io
import json
import sqlite3
import sys
import threading
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, BinaryIO

import psycopg
import pytest
import requests
from airflow.sdk import BaseHook
from pydantic import Base64Bytes, BaseModel, Field
from pydantic_ai import FunctionToolset
from pydantic_ai.capabilities import CombinedCapability, PrefixTools, Toolset

from backstay import SubAgent
from backstay.airflow import AgentOperator, HookToolset, MCPToolset, SQLToolset
from backstay.testing import Call
from tests.airflow.local import new_dag
from tests.support.bank import Bank
from tests.support.helpers import ROOT
from tests.support.provider import Fault

if TYPE_CHECKING:
    from collections.abc import Sequence

    import pandas as pd


class BucketHook(BaseHook):
    conn_name_attr = "bucket_conn_id"

    def __init__(self, bucket_conn_id):
        super().__init__()
        self.bucket_conn_id = bucket_conn_id

    def fetch(self, key: str, bucket: str, limit: int = 3, on_part: Callable | None = None):
        """Read an object.

        :param key: The object's name.
        """
        if key == "missing":
            raise KeyError(key)
        return f"{self.get_connection(self.bucket_conn_id).host}/{bucket}/{key}".encode()

    def drop(self):
        raise AssertionError("not allowed")


def answers(provider):
    return [
        json.dumps(block["content"])
        for message in provider.exchanges[-1].body["messages"]
        for block in message["content"]
        if block["type"] == "tool_result"
    ]


@pytest.fixture
def shops(airflow, tmp_path):
    for region in ("eu", "us"):
        with sqlite3.connect(path := tmp_path / f"{region}.db") as database:
            database.execute(f"CREATE TABLE orders AS SELECT 'from {region}' AS origin")
        airflow.connect(f"shop_{region}", "sqlite", host=str(path))


def test_connection_ids_are_templated_for_each_task_however_they_are_wrapped(
    airflow, provider, shops
):
    shop = SQLToolset("shop_{{ ['eu', 'us'][ti.map_index] }}")
    names = ["query", "a_query", "b_query", "c_query"]
    provider.play([[Call(name, sql="SELECT * FROM orders") for name in names], "Done."])
    with new_dag() as dag:
        AgentOperator.partial(
            task_id="agent",
            llm_conn_id="llm",
            toolsets=[shop, shop.prefixed("a")],
            capabilities=[
                PrefixTools(Toolset(shop), prefix="b"),
                CombinedCapability([PrefixTools(Toolset(shop), prefix="c")]),
            ],
        ).expand(prompt=["eu", "us"])
    airflow.run(dag)
    finals = [e.body["messages"] for e in provider.exchanges if e.turn == 1]
    counts = {m[0]["content"][0]["text"]: str(m[-1]) for m in finals}
    assert {region: text.count(f"from {region}") for region, text in counts.items()} == {
        "eu": 4,
        "us": 4,
    }
    assert "{{" in shop.db_conn_id


@pytest.mark.parametrize(
    ("conn_id", "state"), [("shop_eu", "success"), ("shop_{{'eu'}}", "failed")]
)
def test_a_toolset_built_during_the_run_is_not_templated(airflow, shops, conn_id, state):
    script = [Call("query", sql="SELECT * FROM orders"), "Done."]
    run = airflow.agent(script, capabilities=[Toolset(lambda ctx: SQLToolset(conn_id))])
    assert run.outcome() == (state, 1)


def test_sql_on_a_postgres_connection_is_read_only(airflow, provider, postgres_server):
    url = postgres_server.new_database()
    with psycopg.connect(url) as database:
        database.execute(
            "CREATE TABLE orders AS SELECT 41 AS n; CREATE TABLE pay AS SELECT 77 AS n"
        )
    airflow.connect_postgres("shop", url, password='p@ss/w"ord é')
    queries = ["DELETE FROM orders", "SELECT * FROM pay", "SELECT n + 1 FROM orders"]
    script = [*(Call("query", sql=sql) for sql in queries), "Done."]
    airflow.agent(script, toolsets=[SQLToolset(db_conn_id="shop", allowed_tables=["orders"])])
    _, forbidden, allowed = answers(provider)
    assert ("77" in forbidden, "42" in allowed) == (False, True)


def test_an_mcp_server_is_called_once_across_a_retry(airflow, provider, tmp_path):
    args = [str(ROOT / "tests/support/mcp_server.py"), str(tmp_path / "calls")]
    extra = {"transport": "stdio", "command": sys.executable, "args": args, "timeout": 120}
    airflow.connect("counter", "mcp", extra=extra)

    def then_fail(body):
        provider.faults.append(Fault(400))
        return Call("m_ping")

    toolset = MCPToolset(mcp_conn_id="{{ 'counter' }}", tool_prefix="m")
    run = airflow.agent([then_fail, "Done."], toolsets=[toolset], durable=True, retries=1)
    assert (run.outcome(), (tmp_path / "calls").read_text()) == (("success", 2), "x")
    assert "pong" in answers(provider)[0]


def test_an_mcp_server_over_http_gets_its_token_and_cannot_show_it(airflow, provider, tmp_path):
    def ask_both(body):
        names = sorted((t["name"] for t in body["tools"] if "who_am_i" in t["name"]), key=len)
        return list(map(Call, names))

    bank = Bank(tmp_path)
    try:
        airflow.connect("bank", "backstay_mcp", host=bank.serve(), password="first-token")
        fresh = MCPToolset("bank", tool_prefix="b", token_provider=lambda: "second-token")
        airflow.agent([ask_both, "Done."], toolsets=[MCPToolset("bank"), fresh])
    finally:
        bank.stop()
    first, second = answers(provider)
    assert ("Bearer [REDACTED" in first, "Bearer [REDACTED" in second) == (True, True)
    assert first != second


def test_a_sub_agent_has_the_toolsets_the_log_and_the_approvals(airflow, provider, shops, log):
    def reply(body):
        is_child = "Count them" in str(body["messages"][0])
        if len(body["messages"]) > 1:
            return str(body["messages"][-1]["content"][0]["content"]) if is_child else "Done."
        return (
            Call("query", sql="SELECT * FROM orders")
            if is_child
            else Call("task", prompt="Count them.")
        )

    shop = SQLToolset("shop_{{ 'us' }}").approval_required()
    run = airflow.agent([reply] * 4, toolsets=[shop], durable=True, answers=["Approve"])
    assert (run.xcom(), len(provider.served)) == ("Done.", 4)
    assert ("SELECT" in run.asked[0].body, "from us" in answers(provider)[0]) == (True, True)
    assert [line for line in log if line.startswith("Tool query") and "returned" in line]


def test_a_hook_offers_only_what_is_allowed(airflow, provider):
    airflow.connect("bucket_agent", "generic", host="vault")
    hook = BucketHook("bucket_{{ task.task_id }}")
    toolset = HookToolset(
        hook, allowed_methods=["fetch"], tool_prefix="s3", pinned_arguments={"bucket": "{{ 'b' }}"}
    )
    calls = [{"key": "missing"}, {"key": "k", "bucket": "other"}, {"key": "k"}]
    run = airflow.agent([*(Call("s3_fetch", **c) for c in calls), "Done."], toolsets=[toolset])
    [tool] = [t for t in provider.exchanges[0].body["tools"] if t["name"].startswith("s3")]
    properties = tool["input_schema"]["properties"]
    assert (list(properties), tool["description"]) == (["key", "limit"], "Read an object.")
    assert properties["key"]["description"] == "The object's name."
    missing, other, found = answers(provider)
    assert ("KeyError" in missing, "vault" in other, "vault/b/k" in found) == (True, False, True)
    assert (run.xcom(), hook.bucket_conn_id) == ("Done.", "bucket_{{ task.task_id }}")


def test_a_hook_method_displaces_a_default_tool_and_its_response_is_read(airflow, provider):
    class PageHook(BaseHook):
        def read(self, page: str):
            response = requests.Response()
            response.status_code, response.raw = 200, io.BytesIO(f"All of {page}".encode())
            return response

    toolset = HookToolset(PageHook(), allowed_methods=["read"])
    airflow.agent([Call("read", page="one"), "Done."], toolsets=[toolset])
    [block] = json.loads(answers(provider)[0])
    assert json.loads(block["text"]) == {"status_code": 200, "text": "All of one"}


def test_a_hook_takes_and_gives_bytes_and_gets_its_own_pinned_values(airflow, provider):
    @dataclass
    class Blob:
        body: bytes

    seen, lock, binary = [], threading.Lock(), b"\x89PNG\xfb\xff"

    class BlobHook(BaseHook):
        def put(
            self,
            options: dict,
            data: bytes | None = b"as is",
            parts: list[bytes] = (),
            label: bytes | str = "",
        ):
            seen.append((data, list(parts), label, options["tags"].pop(), options["lock"]))
            return data if data == binary else [1, 23, {b"key": Blob(binary)}, bytearray(b"text")]

    text = b64encode(binary).decode()
    calls = [
        {"data": f"{text[:4]}\n{text[4:]}"},
        {"parts": [text], "label": text},
        {"data": "a b!"},
    ]
    pinned = {"options": {"tags": ["only"], "lock": lock}}
    toolset = HookToolset(BlobHook(), allowed_methods=["put"], pinned_arguments=pinned)
    airflow.agent([*(Call("put", **c) for c in calls), "Done."], toolsets=[toolset])
    assert seen == [(binary, [], "", "only", lock), (b"as is", [binary], text, "only", lock)]
    whole, nested, refused = answers(provider)
    assert json.loads(json.loads(whole)[0]["text"]) == {"base64": text}
    [block] = json.loads(nested)
    assert json.loads(block["text"]) == [1, 23, {"key": {"body": {"base64": text}}}, "text"]
    assert "data takes bytes in base64" in refused
    [tool] = [t for t in provider.exchanges[0].body["tools"] if t["name"] == "put"]
    described = tool["input_schema"]["properties"].items()
    assert [name for name, it in described if "base64" in it.get("description", "")] == [
        "data",
        "parts",
    ]


def test_bytes_are_decoded_wherever_a_type_has_them(airflow, provider):
    class Message(BaseModel):
        body: bytes = Field(max_length=4)
        signature: Base64Bytes
        subject: bytes | str
        reply: "Message | None" = None

    seen, binary, text = [], b"\0\xffab", "AP9hYg=="

    class QueueHook(BaseHook):
        def send(
            self,
            message: Message,
            stream: bytes | IO[bytes],
            array: bytearray,
            frame: "bytes | pd.DataFrame",
            parts: "Sequence[bytes]",
            extra: bytes | BinaryIO | None = None,
        ):
            reply = message.reply
            seen.extend([message.body, reply.body, reply.signature, stream, array, frame, *parts])
            seen.extend([extra, reply.subject, type(array)])

    message = dict.fromkeys(["body", "signature", "subject"], text)
    plain = dict.fromkeys(["stream", "array", "frame", "extra"], text)
    call = Call("send", message=message | {"reply": message}, parts=[text], **plain)
    airflow.agent([call, "Done."], toolsets=[HookToolset(QueueHook(), allowed_methods=["send"])])
    assert seen == [*[binary] * 8, text, bytearray]


@pytest.mark.parametrize(
    "make",
    [
        lambda flag: SQLToolset("db", allow_writes=flag),
        lambda flag: MCPToolset("mcp", optional=flag),
        lambda flag: AgentOperator(task_id="a", prompt="Go.", llm_conn_id="llm", durable=flag),
    ],
)
@pytest.mark.parametrize("flag", ["false", "{{ params.flag }}"])
def test_a_flag_is_no_text(make, flag):
    with pytest.raises(ValueError, match="True or False"):
        make(flag)


@pytest.mark.parametrize("declaration", ["agent_template_fields", "template_fields"])
def test_any_toolset_that_declares_template_fields_is_rendered_once_for_each_task(
    airflow, provider, declaration
):
    seen = []

    class Folder(FunctionToolset):
        def __init__(self, name):
            super().__init__()
            self.path, self.opened = name + "/{{ ti.map_index }}/{{ dag_run.conf.day }}", None
            self.add_function(self.look, name=name)

        def look(self) -> str:
            self.opened = self.opened or self.path  # as a toolset keeps its connection
            seen.append(self.opened)
            return "seen"

    setattr(Folder, declaration, ("path",))

    def reply(body):
        if len(body["messages"]) > 1:
            return "Done."
        if "Look." in str(body["messages"][0]):
            return Call("e")
        return [*map(Call, ["a", "x_b", "y_c", "d"]), Call("task", prompt="Look.", agent="child")]

    provider.play([reply] * 2)
    child = SubAgent("child", "Looks.", toolsets=[Folder("e")])
    with new_dag() as dag:
        AgentOperator.partial(
            task_id="agent",
            llm_conn_id="llm",
            toolsets=[Folder("a"), Folder("b").prefixed("x")],
            capabilities=[CombinedCapability([PrefixTools(Toolset(Folder("c")), prefix="y")])],
            agent_params={"toolsets": [Folder("d")], "subagents": [child]},
        ).expand(prompt=["One.", "Two."])
    airflow.run(dag, day="{{ 6*7 }}")
    assert sorted(seen) == [f"{name}/{n}/{{{{ 6*7 }}}}" for name in "abcde" for n in (0, 1)]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: HookToolset(BucketHook("b"), allowed_methods=[]), "at least one"),
        (lambda: HookToolset(BucketHook("b"), allowed_methods=["nope"]), "no method 'nope'"),
        (
            lambda: HookToolset(
                BucketHook("b"), allowed_methods=["drop"], pinned_arguments={"bucket": "b"}
            ),
            "does not take bucket",
        ),
        (lambda: HookToolset(BucketHook("b"), allowed_methods=["drop"], max_retries=-1), "retries"),
        *(
            (lambda p=p: HookToolset(BucketHook("b"), allowed_methods=["drop"], tool_prefix=p), p)
            for p in ("my bucket", "s3.eu", "é", "3s", "x" * 60)
        ),
        (lambda: SQLToolset("shop", allowed_tables=[]), "empty"),
        (lambda: SQLToolset("shop", allowed_tables=None), "leave it out"),
        (lambda: SQLToolset("shop", allowed_tables="orders"), "list of names"),
        (lambda: SQLToolset("shop", max_rows="5"), "max_rows"),
        (lambda: MCPToolset("tools", timeout=0), "timeout"),
    ],
)
def test_a_bad_toolset_is_refused_when_the_dag_is_parsed(build, message):
    with pytest.raises(ValueError, match=message):
        build()
