"""`EvictionCapability`."""

import base64
import json
import os
import re
from dataclasses import dataclass

import pytest
from pydantic_ai import Agent, BinaryContent, ModelRetry, ToolReturn

from backstay import (
    Durable,
    EvictionCapability,
    LocalBackend,
    StateBackend,
    create_deep_agent,
)
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import play, results
from tests.support.paging import Pager

LINES = "".join(f"line {n}\r\n" for n in range(11_000))
ROWS = [{"id": n, "name": f"é{n}"} for n in range(6_000)]
IMAGE = BinaryContent(b"\x89PNG\r\n\x1a\n" + bytes(300), media_type="image/png")
NOISE = bytes(range(256)) * 400


@dataclass
class Entry:
    name: str


def giving(value):
    def fetch(n: int = 0):
        if isinstance(value, Exception):
            raise value
        return value

    return fetch


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize(
    ("value", "whole"),
    [
        (LINES, LINES),
        ("\ufeff\0" + "語" * 40_000, "\ufeff\0" + "語" * 40_000),
        (ROWS, json.dumps(ROWS, ensure_ascii=False, separators=(",", ":"))),
        (LINES.encode(), LINES),
        (NOISE, base64.b64encode(NOISE).decode()),
        ([LINES, IMAGE], LINES),
        (LINES + "\ud800", LINES + "\\ud800"),
        (ModelRetry(LINES), LINES),
    ],
    ids=["lines", "one line", "json", "text bytes", "bytes", "image", "broken", "error"],
)
async def test_paging_rebuilds_what_was_evicted(value, whole, durable):
    pager = Pager()
    model = ScriptedModel([Call("fetch"), *pager.turns()])
    result = await create_deep_agent(model, tools=[giving(value)], durable=durable).run("go")
    preview = results(result)[0]
    assert len(str(preview)) < 4_000
    assert (IMAGE.data in [getattr(item, "data", None) for item in preview]) == (
        value == [LINES, IMAGE]
    )
    assert pager.text == whole


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize(
    "value",
    [
        "a\udcffb",
        {"k\ud800": [{"v\ud800"}]},
        Entry("a\udcff"),
        ToolReturn("see below", content=["a\ud800"]),
        ToolReturn("see below", content=LINES),
        [IMAGE] * 40,
        BinaryContent(LINES.encode() * 5, media_type="text/plain"),
    ],
    ids=["broken", "nested", "object", "beside", "attached", "images", "document"],
)
async def test_no_shape_of_output_gets_past(provider, value, durable):
    provider.script = [Call("fetch"), "ok"]
    await create_deep_agent(provider.model(), tools=[giving(value)], durable=durable).run(
        "go \udcff"
    )
    assert provider.exchanges[1].usage.input < 15_000


async def test_results_that_are_only_too_big_together():
    calls = [Call("fetch", n=n) for n in range(30)]
    said = await play(StateBackend(), calls, tools=[giving("word " * 4000)])
    assert sum(map(len, said)) <= 80_000
    assert all(text == "word " * 4000 or ".backstay/output-" in text for text in said)


async def test_grep_finds_a_value_in_a_5_mb_line_and_the_folder_stays_clean(tmp_path):
    line = "x" * 2_500_000 + " token=8d1f " + "y" * 2_500_000
    turns = [
        Call("fetch"),
        Call("grep", pattern=r"token=\w+", path=".backstay"),
        Call("ls", path=".backstay/"),
    ]
    _, found, listed = await play(LocalBackend(tmp_path), *turns, tools=[giving(line)])
    assert re.fullmatch(rf"\.backstay/{listed}:1: \[column 2500002\] …x+ token=8d1f y+…", found)
    assert os.listdir(tmp_path) == []


async def test_it_works_alone_and_pages_are_never_evicted(provider):
    pager = Pager()
    model = ScriptedModel([Call("fetch"), *pager.turns()])
    await Agent(model, tools=[giving(LINES)], capabilities=[EvictionCapability(100)]).run("go")
    assert pager.text == LINES


async def test_call_ids_do_not_matter(provider):
    provider.script = [[Call("fetch", n=n) for n in range(2)], "ok"]
    for call in provider.script[0]:
        call.id = "../../x"

    def fetch(n: int) -> str:
        return f"{n}{LINES}"

    result = await create_deep_agent(provider.model("openai"), tools=[fetch]).run("go")
    assert len({re.search(r"\.backstay/\S+", text)[0] for text in results(result)}) == 2


async def test_the_archive_lasts_into_later_turns_and_is_private_to_its_conversation(store):
    search = Call("grep", pattern="^line 5000$", path=".backstay")

    def agent(*script):
        return create_deep_agent(
            ScriptedModel(script), tools=[giving(LINES)], durable=Durable(store.location)
        )

    first = await agent(Call("fetch"), "ok").run("go")
    later = await agent(None, None, search, "ok").run("find", message_history=first.all_messages())
    assert results(later)[-1].endswith(":5001: line 5000")
    assert results(await agent(search, "ok").run("find")) == ["No matches."]


async def test_a_users_own_read_tool_does_not_hide_the_archive():
    def read(path: str) -> str:
        return LINES

    def page(messages):
        path = re.search(r"\.backstay/[\w.-]*\w", results(messages)[0])[0]
        return Call("archive_read", file_path=path, offset=7, limit=1)

    said = await play(StateBackend(), Call("read", path="x"), page, tools=[read])
    assert said[1].startswith("line 6\r\n")


async def test_no_placeholder_is_written_into_a_file():
    def copy_the_last_result(messages):
        return Call("write", file_path="copy", content=results(messages)[-1])

    backend = StateBackend({"long": LINES})
    turns = [
        Call("fetch"),
        copy_the_last_result,
        Call("read", file_path="long"),
        copy_the_last_result,
    ]
    said = await play(
        backend, *turns, Call("write", file_path=".backstay/x", content=""), tools=[giving(LINES)]
    )
    assert ["was not run" in said[1], "was not run" in said[3], "read-only" in said[4]] == [
        True
    ] * 3
    assert list(backend.files) == ["long"]


async def test_the_limit_can_be_set_or_lifted():
    for limit, is_whole in ((None, True), (50_000, True), (1_000, False)):
        turn = Call("fetch")
        [said] = await play(StateBackend(), turn, tools=[giving(LINES)], eviction_token_limit=limit)
        assert (said == LINES) == is_whole
