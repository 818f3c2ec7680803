"""`Redact` and files: the model never sees their secrets, and cannot damage them."""

import pytest
from pydantic_ai import Agent

from backstay import (
    ArtifactWorkspace,
    Durable,
    LocalBackend,
    Session,
    StateBackend,
)
from backstay.guards import Redact
from backstay.testing import Call
from tests.guards.hiding import CONFIG, HIDDEN, URL, guard
from tests.support.helpers import play
from tests.support.leaks import (
    SECRET,
    Spy,
    holds,
    placeholders,
    raw,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "change",
    [
        Call("write", file_path="c.ini", content=f"host = db\npassword = {HIDDEN}\nport = 2\n"),
        Call(
            "edit",
            file_path="c.ini",
            old_string=f"{HIDDEN}\nport = 1",
            new_string=f"{HIDDEN}\nport = 2",
        ),
    ],
    ids=["write", "edit"],
)
async def test_a_rewritten_file_keeps_its_secret(tmp_path, change, encoding):
    def saved(text):
        return text.replace("\n", "\r\n").encode(encoding)

    (tmp_path / "c.ini").write_bytes(saved(CONFIG))
    read = Call("read", file_path="c.ini")
    assert not holds(await play(LocalBackend(tmp_path), read, change, capabilities=guard()))
    assert (tmp_path / "c.ini").read_bytes() == saved(CONFIG.replace("port = 1", "port = 2"))


async def test_another_tool_cannot_write_a_placeholder_over_a_secret():
    def save(path: str, text: str):
        pytest.fail("it ran")

    call = Call("save", path="c.ini", text=HIDDEN)
    [answer] = await play(StateBackend(), call, tools=[save], capabilities=guard())
    assert "may not be given" in answer


async def test_file_tools_neither_move_nor_show_nor_damage_a_secret(tmp_path):
    (tmp_path / "c.ini").write_text(CONFIG)
    (tmp_path / "other.ini").write_text("a")
    answers = await play(
        LocalBackend(tmp_path, commands=True),
        Call("read", file_path="c.ini", offset=2, column=15),
        Call("grep", pattern="password = Zq7"),
        Call("grep", pattern="password = [^Z]"),
        Call("edit", file_path="c.ini", old_string="Zq7", new_string="Zq7 "),
        Call("edit", file_path="c.ini", old_string="secret", new_string="x y"),
        Call("edit", file_path="other.ini", old_string="a", new_string=HIDDEN),
        Call("write", file_path="new.ini", content=HIDDEN),
        Call("execute", command=f"echo '{HIDDEN}' > c.ini"),
        Call("execute", command="base64 c.ini"),
        capabilities=guard(),
    )
    assert not holds(answers)
    assert answers[1:3] == ["No matches.", f"c.ini:2: password = {HIDDEN}"]
    assert "[REDACTED:secret:" in answers[-1]
    files = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert files == {"c.ini": CONFIG, "other.ini": "a"}


async def test_an_artifact_keeps_its_secret(local):
    ws = local.workspace("w", actor="alice")
    await ws.write("c.ini", CONFIG)
    model = Spy(
        [
            Call("edit", file_path="c.ini", old_string=f"= {HIDDEN}", new_string=f": {HIDDEN}"),
            Call("read", file_path="c.ini"),
            Call("write", file_path="c.ini", content=f"key: {HIDDEN}\n"),
            "done",
        ]
    )
    agent = Agent(model, capabilities=[ArtifactWorkspace(), *guard()])
    await agent.run("go", deps=await Session.start(ws, thread="t", focus=["c.ini"]))
    assert f"password : {SECRET}" in (await ws.read("c.ini", version=2)).text
    assert (await ws.read("c.ini")).text == f"key: {SECRET}\n"
    assert not holds(model.sent)


async def test_a_sub_agent_knows_the_same_placeholders(tmp_path, local):
    (tmp_path / "c.ini").write_text(CONFIG)
    rewrite = Call("write", file_path="c.ini", content=HIDDEN)
    child = Spy([Call("read", file_path="c.ini"), rewrite, f"Kept {SECRET}"])
    answers = await play(
        LocalBackend(tmp_path),
        Call("task", prompt=f"Keep only {HIDDEN}", agent="tidy"),
        subagents=[{"name": "tidy", "description": "Tidies.", "model": child}],
        capabilities=guard(),
        durable=Durable(local),
    )
    assert (answers, (tmp_path / "c.ini").read_text()) == ([f"Kept {HIDDEN}"], SECRET)
    assert not holds(child.sent)
    assert not holds(raw(local, without="backstay_folder"))


async def test_no_change_may_take_a_secret_out_of_what_it_is_known_by(tmp_path):
    (tmp_path / ".env").write_text(URL)
    [hidden] = placeholders(Redact().mask(URL))
    answers = await play(
        LocalBackend(tmp_path),
        Call("read", file_path=".env"),
        Call("write", file_path=".env", content=f"password = {hidden}\n"),
        Call("edit", file_path=".env", old_string="postgres://", new_string=""),
        Call("edit", file_path=".env", old_string="postgres:", new_string="mysql:"),
        Call("read", file_path=".env"),
        capabilities=[Redact()],
    )
    assert not holds(answers, "Xk29dj")
    assert (tmp_path / ".env").read_text() == URL.replace("postgres", "mysql")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
async def test_a_key_of_many_lines_moves_no_line_and_survives_a_rewrite(tmp_path, ending):
    body = "Qm4x8Lz1Tb7Rk2Vw9Hd5Np3Jc6Fy0Sg1\n" * 3
    text = f"-----BEGIN PRIVATE KEY-----\n{body}-----END PRIVATE KEY-----\nsix\n"
    (tmp_path / "k").write_text(text, newline=ending)

    def rewrite(messages):
        shown = messages[-1].parts[0].content
        return Call("write", file_path="k", content=shown.replace("six", "6"))

    answers = await play(
        LocalBackend(tmp_path),
        Call("grep", pattern="six"),
        Call("read", file_path="k", offset=6),
        Call("read", file_path="k"),
        rewrite,
        capabilities=[Redact()],
    )
    assert [answer.strip() for answer in answers[:2]] == ["k:6: six", "six"]
    assert not holds(answers, body)
    assert (tmp_path / "k").read_bytes().decode() == text.replace("six", "6").replace("\n", ending)
