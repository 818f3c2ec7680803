"""A notebook is read, searched and changed as its cells, and stays a notebook."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backstay import ArtifactBackend, StateBackend
from backstay.core.notebooks import Notebook
from backstay.guards import Redact
from backstay.testing import Call
from tests.support.helpers import play, results

PICTURE = "QUJD" * 20_000
READ = Call("read", file_path="n.ipynb")


def code(id, source, *outputs):
    cell = {"cell_type": "code", "execution_count": 1, "id": id, "metadata": {"tags": [id]}}
    return cell | {"outputs": list(outputs), "source": source.splitlines(keepends=True)}


def printed(text):
    return {"name": "stdout", "output_type": "stream", "text": [text]}


def saved(*cells, minor=5, indent=1):
    content = {"cells": cells, "metadata": {"title": "é"}, "nbformat": 4, "nbformat_minor": minor}
    return json.dumps(content, indent=indent, ensure_ascii=False) + "\n"


PLOT = {"output_type": "display_data", "data": {"image/png": PICTURE, "text/plain": "<Figure>"}}
ERROR = {"output_type": "error", "traceback": ["\x1b[0;31mKeyError\x1b[0m", 'plot(df["a"])']}
TITLE = f"# Title ![](data:image/png;base64,{PICTURE})"
CELLS = [
    {"cell_type": "markdown", "id": "a", "metadata": {}, "source": TITLE},
    code("b", 'df = load("x.csv")\nprint(len(df))', printed("10%\r100%\n3\n")),
    code("c", 'plot(df["a"])', PLOT, ERROR),
]


def edit(old, new):
    return Call("edit", file_path="n.ipynb", old_string=old, new_string=new)


def write(content):
    return Call("write", file_path="n.ipynb", content=content)


@pytest.fixture(params=["memory", "artifacts"])
async def backend(request, local):
    ws = local.workspace("w", actor="alice")
    backend = StateBackend() if request.param == "memory" else ArtifactBackend(ws)
    await backend.write_bytes("n.ipynb", saved(*CELLS).encode())
    return backend


async def text_of(backend):
    return (await backend.read_bytes("n.ipynb")).decode()


async def test_read_and_grep_show_cells(backend):
    greps = [Call("grep", pattern=pattern) for pattern in (r'load\("', "QUJD")]
    shown, found, missing = await play(backend, READ, greps)
    assert shown.startswith("# %% [markdown] cell 1\n# Title ![](data:image/png;base64,<data ")
    assert shown.split("\n")[2:] == [
        "# %% [code] cell 2",
        'df = load("x.csv")',
        "print(len(df))",
        "#out> 100%",
        "#out> 3",
        "# %% [code] cell 3",
        'plot(df["a"])',
        "#out> <Figure>",
        "#out> [not shown: image/png]",
        "#out> KeyError",
        '#out> plot(df["a"])',
        "",
    ]
    assert (found, missing) == ('n.ipynb:4: df = load("x.csv")', "No matches.")


async def test_an_edit_changes_only_the_source(backend):
    across = edit('.csv")\nprint(len(df))\n#out> 100%', '.tsv", "\\t")\nprint(df)\n#out> 100%')
    await play(backend, READ, across, edit('df["a"]', 'df["é"]'), edit("# Title", "# Sales"))
    assert await text_of(backend) == saved(
        CELLS[0] | {"source": TITLE.replace("Title", "Sales")},
        code("b", 'df = load("x.tsv", "\\t")\nprint(df)', *CELLS[1]["outputs"]),
        code("c", 'plot(df["é"])', PLOT, ERROR),
    )


async def test_cells_are_added_and_removed_by_their_headers(backend):
    second = '# %% [code] cell 2\ndf = load("x.csv")\nprint(len(df))\n'
    await play(backend, edit(second, "# %% [code] new\nx = 1\n# %%\nx = 1\n"))
    first, one, other, last = cells = json.loads(await text_of(backend))["cells"]
    assert [first, last] == CELLS[::2]
    assert (one["source"], one["outputs"], one["id"] != other["id"]) == (["x = 1"], [], True)
    assert await text_of(backend) == saved(*cells)


async def test_what_was_read_can_be_written_back(backend):
    def changed(messages):
        return write("# %% [raw]\nnew\n" + results(messages)[-1].replace("len(df)", "df"))

    await play(backend, READ, lambda messages: write(results(messages)[-1]))
    assert await text_of(backend) == saved(*CELLS)
    await play(backend, READ, changed)
    _, first, second, third = json.loads(await text_of(backend))["cells"]
    assert [first, third] == CELLS[::2]
    assert second == CELLS[1] | {"source": ['df = load("x.csv")\n', "print(df)"]}


@pytest.mark.parametrize(
    "call",
    [
        write("print(1)"),
        write('{"cells": [{"source": "x"}], "nbformat": 4}'),
        write(""),
        edit('"nbformat": 4,', '"nbformat": 4'),
        edit("#out> 3", "#out> 4"),
        edit("KeyError", "x"),
        edit("print(len(df))\n", "df"),
        edit("# %% [markdown] cell 1\n", ""),
    ],
)
async def test_what_would_spoil_it_is_refused(backend, call):
    await play(backend, READ, call)
    assert await text_of(backend) == saved(*CELLS)


async def test_its_json_can_be_edited_and_written(backend):
    await play(backend, edit('"title": "é"', '"title": "e"'))
    assert json.loads(await text_of(backend))["metadata"] == {"title": "e"}
    await play(backend, READ, write(saved(code("z", "1"))))
    assert await text_of(backend) == saved(code("z", "1"))


async def test_a_new_one_is_written_as_cells():
    await play(backend := StateBackend(), write("# %% [markdown]\nHi\n# %% [code]\na = 1\nb = 2\n"))
    cells = json.loads(backend.files["n.ipynb"])["cells"]
    assert [cell["source"] for cell in cells] == [["Hi"], ["a = 1\n", "b = 2"]]


async def test_one_that_a_script_left_incomplete_is_still_cells():
    backend = StateBackend({"n.ipynb": '{"cells": [{"cell_type": "code", "source": "a"}]}'})
    assert (await play(backend, edit("a", "b"), READ))[1] == "# %% [code] cell 1\nb\n"


async def test_a_broken_one_is_text_that_can_be_mended():
    backend = StateBackend({"n.ipynb": "<<<<<<< HEAD\n" + saved(code("a", "1"))})
    broken, _, mended = await play(backend, READ, edit("<<<<<<< HEAD\n", ""), READ)
    assert (broken[:7], mended) == ("<<<<<<<", "# %% [code] cell 1\n1\n")


async def test_secrets_are_masked_in_long_outputs_and_kept_by_an_edit(backend):
    secret = "hunter2-hunter2-hunter2"
    log = printed("x" * 1_990 + f" {secret} " + "y" * 50_000)
    await backend.read_bytes("n.ipynb")
    await backend.write_bytes("n.ipynb", saved(code("a", f'go("{secret}")', log)).encode())

    def copied(messages):
        line = results(messages)[-1].split("\n")[1]
        return edit(line, f"x = {line}")

    shown, _ = await play(backend, READ, copied, capabilities=[Redact([secret])])
    assert ("hunter" in shown, len(shown) < 5_000) == (False, True)
    assert await text_of(backend) == saved(code("a", f'x = go("{secret}")', log))


SOURCES = st.lists(st.sampled_from(["a", '"', "\n", "\\", "# %% [code]", "#out> ", "é"])).map(
    "".join
)


@given(st.lists(SOURCES, min_size=1, max_size=3), st.sampled_from([None, 1, 2, "\t"]), st.data())
def test_any_sources_survive_in_any_layout(sources, indent, data):
    def notebook():
        cells = (code(str(n), source, printed("1")) for n, source in enumerate(sources))
        return Notebook.parse(saved(*cells, indent=indent))

    before = notebook()
    assert before.with_cells(before.shown(None)) == before.text
    sources[data.draw(st.integers(0, len(sources) - 1))] += "\nchanged"
    assert before.with_cells(notebook().shown(None)) == notebook().text
