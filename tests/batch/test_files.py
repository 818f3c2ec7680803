"""A batch's input as people save it, its prompt, and its output."""

import csv
import json
from pathlib import Path

import pytest

from backstay import Rejected, RunMismatch
from backstay.core import limits
from backstay.guards import Redact
from tests.batch.support import batch, numbered, output, scripted

CLEAN = 'id,text\n1,"Café, ""good""\nreally"\n2,née {id}\n'
SEMICOLONS = 'id;text\n1;"Café, ""good""\nreally"\n2;née {id}\n'
TEXTS = ['Café, "good"\nreally', "née {id}"]
FORMS = {
    "clean": CLEAN.encode(),
    "excel": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "windows-1252": SEMICOLONS.encode("cp1252"),
    "sep": f"sep=;\n{SEMICOLONS}".encode(),
    "unicode text": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "title": f"Reviews, March\n\n{CLEAN}".encode(),
    "title like a column": f"Text\n\n{CLEAN}".encode(),
    "title with commas": f"Reviews, shop, March\n{CLEAN}".encode(),
    "padded": CLEAN.replace("id,text\n1,", " id, Text ,,\n\n,,\n1, ").encode(),
    "ragged": CLEAN.replace("id,text", "id,text,note,note").encode(),
    "one column": 'text\n"Café, ""good""\nreally"\nnée {id}'.encode(),
    "json lines": "\r\n\r\n".join(json.dumps({"text": t}) for t in TEXTS).encode("utf-8-sig"),
}


async def test_each_form_gives_the_same_prompts():
    for form, data in FORMS.items():  # under one id, which would refuse any other text
        Path("in.csv").write_bytes(data)
        await batch(scripted(), "in.csv", prompt='{text} as {"a": {"b": 1}} {{x}}').run()
        assert output() == [f'{text} as {{"a": {{"b": 1}}}} {{x}}' for text in TEXTS], form


async def test_a_large_cell_and_a_late_accent():
    Path("in.csv").write_bytes(f"text,more\na,{'x' * 1_100_000}\nJosé Muñoz,b\n".encode("cp1252"))
    await batch(scripted(), "in.csv").run()
    assert output() == ["a", "José Muñoz"]


@pytest.mark.parametrize(
    ("data", "prompt", "said"),
    [
        (b"id,text\n1,a\n", "{txet}", r"Did you mean \{text\}\? The columns are: id, text"),
        (b"id,body,kind\n1,a,text\n2,b,image\n", "{text}", "The columns are: id, body, kind"),
        (b"id,text\n1,a\n", "{id} {text:.9}", "has a format"),
        (b"id,text\n1,a\n", "Rate it", "names no column"),
        (b"id,text\n1,a\n", "{id} {{text}}", "single braces"),
        (b"text,text\n1,a\n", "{text}", "Several columns"),
        (b"id,text\n1,a\n2,b, and c\n", "{text}", "line 3: it has 3 cells"),
        (b'id,text\n1,a\n2,"b\n3,c\n', "{text}", "line 3: .* Close each quote"),
        (b'{"text": "a"}\n{"text": \n', "{text}", "line 2: it is not a JSON object"),
        (b'{"text": %s}' % (b"[" * 400 + b"]" * 400), "{text}", "nested too deeply"),
        (b"id,text\n", "{text}", "has no rows"),
        (b"", "{text}", "has no rows"),
        (b"PK\x03\x04\x00\x00\x08\x00\x00\x00!\x00", "{text}", "Save it as CSV"),
        (b"text\n" + b"x" * 2_000, "{text}", "line 2: it is over 1,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_fault_is_named_before_any_row_runs(data, prompt, said, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARS", 1_000)
    Path("in.csv").write_bytes(data)
    with pytest.raises(Rejected, match=said):
        await batch(agent := scripted(), "in.csv", prompt=prompt).run()
    assert (agent.model.played, Path("out.jsonl").exists()) == ([], False)


async def test_no_cell_of_a_csv_is_a_formula_and_no_column_is_lost():
    rows = [{"text": text, "status": "mine"} for text in ("=1+1", "-3.5", " @x", "a;=1")]
    await batch(scripted(), rows, out="out.csv").run()
    found = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    for name in ("text", "result"):
        assert [row[name] for row in found] == ["'=1+1", "-3.5", "' @x", "a;=1"]
    assert (found[0]["input_status"], found[0]["status"]) == ("mine", "done")
    assert '"a;=1"' in Path("out.csv").read_text()


async def test_the_output_is_mended_but_what_others_wrote_is_kept():
    out, agent = Path("out.jsonl"), scripted()
    out.write_text("my notes")
    with pytest.raises(Rejected, match="--overwrite"):
        await batch(agent, numbered(2)).run()
    assert (out.read_text(), agent.model.played) == ("my notes", [])
    await batch(agent, numbered(2), overwrite=True).run()
    whole = out.read_text()
    out.write_text(whole[:-20])
    await batch(agent, numbered(2)).run()
    assert (out.read_text(), len(agent.model.played)) == (whole, 2)
    out.write_text(whole.replace("row1", "mended by hand"))
    with pytest.raises(Rejected, match="did not write"):
        await batch(agent, numbered(2)).run()
    with pytest.raises(Rejected, match="replace the input"):
        await batch(agent, out, overwrite=True).run()


async def test_rows_may_be_added_but_those_that_are_done_may_not_change():
    agent = scripted()
    await batch(agent, numbered(2)).run()
    for rows, options, said in [
        (numbered(2)[::-1], {}, "ran row 1 with other text"),
        (numbered(1), {}, "has begun 2 rows"),
        (numbered(2), {"prompt": "Say {text}"}, "began with the prompt '{text}'"),
        (numbered(2), {"model": "test"}, "claude-sonnet-4-6 worked on"),
    ]:
        with pytest.raises(RunMismatch, match=said):
            await batch(agent, rows, **options).run()
    await batch(agent, numbered(3)).run()
    assert (output(), len(agent.model.played)) == (["row1", "row2", "row3"], 3)


async def test_a_secret_in_a_cell_reaches_neither_model_nor_store_nor_output(local):
    secret, seen = "hunter2-is-secret", []
    agent = scripted(lambda messages: seen.append(str(messages)) or "ok")
    options = {"capabilities": [Redact([secret])], "deps": lambda run: seen.append(run.context)}
    await batch(agent, [{"text": f"It is {secret}."}], **options).run()
    context, sent = seen
    assert context == {"text": f"It is {secret}."}
    assert secret not in sent + Path("out.jsonl").read_text() + repr(await local.run("b:1"))


async def test_a_row_with_nothing_for_the_prompt_is_not_paid_for():
    rows = [{"text": "a", "sum": 1}, {"sum": 1}]
    await batch(agent := scripted(), rows, prompt="Rate {text}").run()
    assert (output("status"), len(agent.model.played)) == (["done", "failed"], 1)
    assert "nothing in the prompt's columns" in output("error")[1]
