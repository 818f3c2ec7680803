"""What the model has not read of a long file, it cannot write over."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backstay import (
    ContextManagerCapability,
    DeepAgentDeps,
    Durable,
    LocalBackend,
    Store,
    create_deep_agent,
)
from backstay.core.paging import WHOLE, joined, page
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import Crash, crash_once, play, results
from tests.support.sessions import answers, then, turn

LONG = "".join(f"line {n}\n" for n in range(1, 3001))
THEIRS = LONG.replace("line 2500\n", "Alice's line\n")
OURS = LONG.replace("line 1\n", "first\n")
TOP, REST = Call("read", file_path="f"), Call("read", file_path="f", offset=2001)
HALVES = [Call("read", file_path="f", offset=n, limit=1000) for n in (1, 1001)]


def write(content):
    return Call("write", file_path="f", content=content)


class OnDisk:
    def __init__(self, folder):
        self.file = folder / "f"

    async def save(self, text):
        self.file.write_text(text)

    async def play(self, *script, **options):
        said = await play(LocalBackend(self.file.parent), *script, **options)
        return self.file.read_text(), said[-1]


class Shared:
    def __init__(self, folder):
        self.alice = Store(folder / "runs.db").workspace("launch", actor="alice")

    async def save(self, text):
        head = await self.alice.head("f")
        await self.alice.write("f", text, base=head and head.version)

    async def play(self, *script, **options):
        said = answers(await turn(self.alice, *script, focus=(), **options))
        return (await self.alice.read("f")).text, said[-1]


@pytest.fixture(params=[OnDisk, Shared])
async def file(request, tmp_path):
    file = request.param(tmp_path)
    await file.save(LONG)
    return file


@pytest.mark.parametrize(
    "script", [[TOP, write("x")], [REST, write("x")], [TOP, [REST, write("x")]]]
)
async def test_a_file_that_was_read_in_part_is_not_replaced(file, script):
    text, said = await file.play(*script)
    assert text == LONG
    assert "parts that you have not read" in said


@pytest.mark.parametrize("reads", [[TOP, REST], [[REST, TOP]]])
async def test_one_that_was_read_to_the_end_is(file, reads):
    assert (await file.play(*reads, write("x"), write("y")))[0] == "y"


async def test_the_top_page_does_not_show_a_change_further_down(file):
    text, _ = await file.play(TOP, REST, then(lambda: file.save(THEIRS), TOP), write(OURS))
    assert "Alice's line" in text


async def test_pages_of_two_versions_do_not_add_up(file):
    text, _ = await file.play(REST, then(lambda: file.save(THEIRS), TOP), write(OURS))
    assert text == THEIRS


async def test_a_change_that_was_read_may_be_replaced(file):
    text, _ = await file.play(TOP, REST, then(lambda: file.save(THEIRS), TOP), REST, write(OURS))
    assert text == OURS


@pytest.mark.parametrize("line", ["Alice's line\n", ""])
async def test_of_an_artifact_the_changed_lines_are_enough(tmp_path, line):
    file, look = Shared(tmp_path), Call("read", file_path="f", offset=2499, limit=2)
    await file.save(LONG)
    meanwhile = then(lambda: file.save(LONG.replace("line 2500\n", line)), look)
    assert (await file.play(TOP, REST, meanwhile, write(OURS)))[0] == OURS


@given(st.lists(st.sampled_from(["a", "\n", "é" * 15_000]), min_size=1, max_size=8), st.data())
def test_all_pages_and_no_fewer_make_the_whole(pieces, data):
    stretches = [page("".join(pieces), 1, 2, 1).stretch]
    while (end := stretches[-1][1]) != WHOLE[1]:
        stretches.append(page("".join(pieces), end[0], 2, end[1]).stretch)
    shuffled = data.draw(st.permutations(stretches))
    assert joined(shuffled) == [WHOLE] != joined(shuffled[1:])


@pytest.mark.parametrize(
    ("reads", "is_known"),
    [
        ([TOP, REST], False),
        ([[TOP, REST]], False),
        ([REST, TOP, *HALVES], True),
    ],
)
async def test_a_page_that_was_evicted_has_not_been_read(file, reads, is_known):
    text, _ = await file.play(*reads, write("x"), eviction_token_limit=3_000)
    assert text == ("x" if is_known else LONG)


async def test_nor_has_a_whole_file_that_a_fold_cut(file):
    await file.save(wide := "a long line of text\n" * 1_900)
    folding = ContextManagerCapability(context_window=8_000)
    text, said = await file.play(TOP, write("x"), context_manager=folding)
    assert text == wide
    assert "have not read" in said


async def test_a_resumed_run_does_not_forget_what_it_read_since(tmp_path):
    (tmp_path / "f").write_text("line of text\n" * 1_000)
    halves = [Call("read", file_path="f", offset=n, limit=500) for n in (1, 501)]
    agent = create_deep_agent(
        ScriptedModel([TOP, *halves, crash_once(write("x")), "done"]),
        eviction_token_limit=3_000,
        durable=Durable(Store(tmp_path / "runs.db")),
    )
    deps = DeepAgentDeps(LocalBackend(tmp_path))
    with pytest.raises(Crash):
        await agent.run("go", deps=deps, run_id="r")
    assert results(await agent.run("go", deps=deps, run_id="r"))[-1] == "Wrote 1 byte to f"
