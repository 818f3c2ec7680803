"""What the system refuses is an error for the model, which hooks can see. The run goes on."""

import shutil

import pytest
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailedError
from pydantic_ai.workspaces import LocalWorkspaceBackend

from backstay import LocalBackend, StateBackend
from backstay.testing import Call
from tests.support.helpers import play

EVERY_TOOL = [
    Call("ls"),
    Call("read", file_path="a"),
    Call("glob", pattern="**/*"),
    Call("grep", pattern="a"),
    Call("write", file_path="new/b", content="b"),
    Call("edit", file_path="a", old_string="a", new_string="b"),
    Call("execute", command="true"),
]


@pytest.fixture(params=["ours", "upstream"])
def backend(request, tmp_path):
    (root := tmp_path / "root").mkdir()
    if request.param == "ours":
        return LocalBackend(root, commands=True, sandbox=False)
    return LocalWorkspaceBackend(root)


@pytest.mark.parametrize("durable", [False, True])
async def test_every_tool_says_that_the_folder_is_gone(backend, tmp_path, durable):
    root = tmp_path / "root"
    (root / "a").write_text("a")
    remove = Call("execute", command=f"rm -r {root}")
    said = await play(backend, remove, EVERY_TOOL, durable=durable)
    assert [f"{root} does not exist" in text for text in said] == [True] * 8
    assert not root.exists()


async def test_a_folder_that_comes_back_is_used_again(backend, tmp_path):
    root, ls = tmp_path / "root", Call("ls")
    gone, back = await play(
        backend, lambda _: shutil.rmtree(root) or ls, lambda _: root.mkdir() or ls
    )
    assert ("does not exist" in gone, back) == (True, "The folder is empty.")


async def test_a_long_command_runs_as_a_short_one_does(backend, tmp_path):
    text = 'it\'s "$HOME" `id` \\ 😀 ${1}\n' * 12_000
    command = f"cat > big <<'END'\n{text}END\necho $# arguments; cat; exit 3"
    assert await play(backend, Call("execute", command=command)) == ["0 arguments\n[Exit code 3]"]
    assert (tmp_path / "root" / "big").read_text() == text


@pytest.mark.parametrize(
    ("command", "expected"),
    [("#" * 7_000_000, "Argument list too long"), ("a\0", "NUL"), ("absent", "[Exit code 127]")],
    ids=["long", "nul", "absent"],
)
async def test_a_command_that_cannot_start_is_explained(backend, command, expected):
    [said] = await play(backend, Call("execute", command=command), context_manager=False)
    assert expected in said


@pytest.mark.parametrize("durable", [False, True])
async def test_a_hook_sees_a_failure_and_can_answer_in_its_place(durable):
    class Soften(AbstractCapability):
        async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
            try:
                return await handler(args)
            except ToolFailedError as error:
                return f"seen: {error}"

    read = Call("read", file_path="a")
    said = await play(StateBackend(), read, capabilities=[Soften()], durable=durable)
    assert said == ["seen: a: No such file or directory"]
