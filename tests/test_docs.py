"""The docs' examples run, and their links and options are real.

A Python example prints what its `#>` lines say. Airflow's are run by `tests/airflow`.
"""

import json
import re
import shlex
import subprocess
import sys

import pytest

from backstay.testing import Call
from tests.support.helpers import ROOT, backstay, python, subcommands

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MCP_SERVER = [str(ROOT / "tests/support/mcp_server.py"), "calls"]
EXAMPLES = {
    f"{page.name}-{number}" + "-harness" * ("pydantic_ai_harness" in code): code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, provider, tmp_path):
    if name.endswith("-harness"):
        pytest.importorskip("pydantic_ai_harness", reason="the job `oldest` runs this one")
    provider.script = ["Done."] * 5
    with python("-c", EXAMPLES[name], cwd=tmp_path, env=provider.env()) as process:
        out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    if expected := re.findall(r"^# ?> (.*)", EXAMPLES[name], re.MULTILINE):
        assert out.splitlines() == expected


def shell_lines(page):
    """The page's `backstay` lines, but `serve` and `demo`, which have tests of their own."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    return re.findall(r"^(?:\w+=\S+ |.*\| )?backstay (?!serve|demo)(.*)", blocks, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(shell_lines, PAGES)], ids=lambda page: page.name)
def test_shell_examples(page, provider, tmp_path, tmp_path_factory, monkeypatch):
    def turn(body):
        asks = {"nightly-install": Call("execute", command="pip install requests")}
        asks["django"] = Call("write", file_path="requirements.txt", content="django")
        asks["nightly-migrate"] = Call("ask_user", question="Which database?")
        said = str(body["messages"]).lower()
        return next((call for id, call in asks.items() if id in said), "Done.")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").mkdir()
    for folder in (tmp_path, tmp_path / "project"):  # for `--verify 'pytest -q'` and `trust`
        (folder / f"test_{folder.name[:4]}.py").write_text("def test_it(): pass")
        (folder / "backstay.toml").touch()
    (tmp_path / "mcp.json").write_text(
        json.dumps({"mcpServers": {"s": {"command": sys.executable, "args": MCP_SERVER}}})
    )
    env, token = provider.env() | provider.env("openai"), ""
    if page.name == "changes.md":  # it begins with a finished run, and goes on in a repository
        paths = ["src/app.py", *(f"{n}.txt" for n in range(12))]
        provider.script = [*(Call("write", file_path=it, content="x") for it in paths), "Done."]
        assert backstay("run", "Fix it.", "--id", "fix-1", env=env).returncode == 0
        commit = "git init -q; git -c user.name=t -c user.email=t@example.com commit --allow-empty"
        subprocess.run(f"{commit} -qm First", shell=True, check=True)
        env["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))
    provider.play([turn, *["Done."] * 3])
    for line in shell_lines(page):
        words = shlex.split(line.replace("~", str(tmp_path)).replace("$TOKEN", token), True)
        if words[0] in ("approve", "answer"):  # these need a run that waits
            assert backstay("run", words[1], "--id", words[1], env=env).returncode == 3
        if words[0] == "undo" and "--redo" not in words:  # each is an alternative to the last
            backstay(*words[:2], "--redo")
        done = backstay(*words, stdin="a diff", env=env)
        assert done.returncode == 0, (line, done.stderr)
        token = done.stdout.strip() if "issue" in words else token


def test_every_command_and_option_is_in_the_docs():
    text = "".join(page.read_text() for page in PAGES)
    for words, found in subcommands():
        assert re.search(rf"(`|backstay |token ){words[-1]}\b", text), words
        for option in (name for each in found.params for name in each.opts if name[0] == "-"):
            assert re.search(rf"{option}(?![\w-])", text), (words, option)


def test_every_link_leads_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, path, anchor)
