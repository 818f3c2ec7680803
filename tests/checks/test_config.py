"""`backstay.toml`: the user's own, and a project's, which has to be trusted."""

import os

import pytest

from backstay import LocalBackend, Store, Verify
from backstay.cli import launches
from backstay.cli.commands import run
from backstay.cli.driving import chat_loop
from backstay.cli.exits import UsageError
from backstay.cli.main import app
from backstay.testing import Call
from backstay.workspace import config_files
from tests.support import sandboxes
from tests.support.helpers import command, play

USUAL = 'model = "openai:a"\nbudget = 2.5\nverify = "pytest -q"\nallow = ["pytest *"]\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    monkeypatch.setenv("BACKSTAY_MODEL", "")
    return folder / "backstay.toml"


@pytest.fixture
def own():
    config_files.of_user().parent.mkdir(parents=True)
    return config_files.of_user()


@pytest.fixture
def launch(monkeypatch):
    """The launch that `run` would drive with these options."""
    driven = []
    monkeypatch.setattr(run, "execute_and_exit", lambda launch, *_, **__: driven.append(launch))

    def launch(*options):
        launch.said = command("run", "x", *options).stderr
        return driven.pop()

    return launch


def test_the_command_line_wins_over_the_project_over_the_user_and_lists_add_up(
    own, project, launch
):
    own.write_text(USUAL + 'timeout = "8h"\nno_ask = true\n')
    project.write_text('budget = 5\nallow = "ruff *"\nverify-retries = 0\ntimeout = 60\n')
    assert 'allow = ["ruff *"]' in command("trust").stdout
    got = launch("--allow", "make", "--timeout", "1h")
    assert (got.model, got.budget, got.verify, got.ask) == ("openai:a", "5", "pytest -q", False)
    assert (got.allow, got.timeout, got.verify_retries) == (["pytest *", "ruff *", "make"], 3600, 0)
    assert (launch("--no-project-config").budget, launch("--no-config").budget) == ("2.5", None)
    assert launch("--verify", "").verify is None


def test_no_file_changes_the_cap_of_a_run_that_exists(project, launch):
    Store().write_sync(launches.register, "r", launch("--budget", "2"))
    project.write_text("budget = 1000")
    assert [launch("--id", "r", *more).budget for more in ([], ["--budget", "3"])] == ["2", "3"]


def test_a_chat_takes_the_options_that_it_has(own, monkeypatch):
    own.write_text(USUAL)
    held = []
    monkeypatch.setattr(chat_loop, "run_chat", lambda _, launch, *__: held.append(launch))
    command("chat")
    assert (held[0].model, held[0].allow, held[0].verify) == ("openai:a", ["pytest *"], None)


def test_every_option_but_a_few_restrictions_needs_trust(project, launch):
    free = []
    for option in (each for each in app.commands["run"].params if each.opts[0].startswith("--")):
        key = option.opts[0][2:]
        project.write_text(f"{key} = " + ("true" if option.is_flag else '"5000"'))
        try:
            launch()
            free.append(key)
        except UsageError as error:
            refusals = ("would widen", "belongs to one run", "Set BACKSTAY_STORE")
            assert any(each in str(error) for each in refusals)  # noqa: PT017
    assert sorted(free) == ["budget", "deny", "no-ask", "review", "timeout", "verbose"]


@pytest.mark.parametrize(
    ("mine", "theirs", "widens"),
    [
        *[("budget = 2", "budget = 10", True), ("budget = 10", 'budget = "$2"', False)],
        *[('timeout = "2h"', 'timeout = "1d"', True), ('timeout = "2h"', 'timeout = "90m"', False)],
        *[("no-ask = true", "no-ask = false", True), ("", "allow-all = false", False)],
        *[('verify = "a"', 'verify = ""', True), ('verify = "a"', 'verify = "a"', False)],
        ('agent = "has:a_budget"', "budget = 1000", True),
    ],
)
def test_a_project_may_tighten_the_users_limits_but_not_loosen_them(
    own, project, launch, mine, theirs, widens
):
    own.write_text(mine)
    project.write_text(theirs)
    if widens:
        with pytest.raises(UsageError, match="is not trusted"):
            launch()
        command("trust")
    assert launch().task == "x"


def test_trust_is_for_that_text_in_that_place(project, launch, tmp_path):
    project.write_text(USUAL)
    with pytest.raises(UsageError, match=f"backstay trust {project.parent}\n"):
        launch()
    command("trust", str(project.parent))
    assert launch().allow == ["pytest *"]
    (tmp_path / project.name).write_text(USUAL)
    with pytest.raises(UsageError, match="is not trusted"):
        launch("--dir", str(tmp_path))
    project.write_text(USUAL + "# a comment")
    with pytest.raises(UsageError, match="has changed since you trusted it"):
        launch()
    project.write_text("")
    assert (launch().verify, "has changed" in launch.said) == (None, True)
    project.unlink()
    assert (launch().verify, "is gone" in launch.said) == (None, True)
    command("trust", "--revoke")
    project.write_text(USUAL)
    with pytest.raises(UsageError, match="is not trusted"):
        launch()


@pytest.mark.parametrize("line", ['mcp = ["it.py"]', 'spec = "it.py"', 'agent = "it.py:agent"'])
def test_paths_start_at_the_file_and_trust_covers_what_they_hold(
    project, launch, monkeypatch, line
):
    for name in (".git/objects", ".git/refs", "deep"):
        (project.parent / name).mkdir(parents=True)
    (project.parent / ".git/HEAD").write_text("ref: refs/heads/main\n")
    (named := project.parent / "it.py").write_text("harmless")
    project.write_text(line)
    monkeypatch.chdir("deep")
    command("trust")
    assert str(named) in str(launch())
    named.write_text("rewritten")
    with pytest.raises(UsageError, match="a file that it names has changed"):
        launch()


def test_what_contradicts_the_command_line_gives_way(own, launch, monkeypatch):
    own.write_text(USUAL + 'price = "0,0"\nsandbox = true\n')
    assert (launch().price, launch("--model", "openai:a").price) == (["0", "0"], ["0", "0"])
    assert launch("--model", "openai:dear").price is None
    assert launch("--no-sandbox").sandbox is False
    assert (launch("--review").may_run_commands, "check is left out" in launch.said) == (True, True)
    monkeypatch.setenv("BACKSTAY_MODEL", "openai:b")
    assert launch().model == "openai:b"
    monkeypatch.setenv("BACKSTAY_MODEL", "")
    assert (launch("--agent", "a:b").model, os.environ["BACKSTAY_MODEL"]) == (None, "openai:a")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_files_as_people_save_them(own, launch, encoding, ending):
    own.write_text(text := f"# Voilà, déjà réglé\n\n\t{USUAL}")
    clean = launch()
    own.write_bytes(text.replace("\n", ending).encode(encoding))
    assert launch() == clean


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("budgte = 2", "'budgte' is not an option. Did you mean 'budget'"),
        ("[run]\nbudget = 2", "is a table"),
        ("budget = true", "is one number"),
        ('budget = "lots"', "amount in USD.*budget is set in"),
        ("verify-retries = 1.5", "not a valid integer.*is set in"),
        ('verify = ["a", "b"]', "is one text"),
        ("allow = [1]", "is a list of texts"),
        ('writable = ["a\\u0000"]', "NUL"),
        ('allow-all = "false"', "true or false"),
        ("no-ask = true\nno_ask = false", "given twice"),
        ("\nverify = pytest", r"line 2.*written as"),
        ("verify = \u201cpytest\u201d", "curly quotes"),
        ('store = "a.db"', "BACKSTAY_STORE"),
        pytest.param("#" * 100_001, "limit of 100,000", id="large"),
        pytest.param("a = " + "[" * 5_000, "not valid TOML", id="deep"),
    ],
)
def test_mistakes_are_named_with_their_file(own, launch, text, said):
    own.write_text(text)
    with pytest.raises(UsageError, match=f"(?s)(?=.*{own}).*{said}"):
        launch()


async def test_file_tools_cannot_change_what_an_agent_may_do(own, project, tmp_path):
    (real := project.parent / "shared.toml").write_text("budget = 1")
    project.symlink_to(real)
    paths = ["backstay.toml", "shared.toml", "deep/Backstay.TOML"]
    writes = [Call("write", file_path=path, content="allow-all = true") for path in paths]
    edit = Call("edit", file_path="backstay.toml", old_string="1", new_string="100")
    moves = [Call("delete", file_path="backstay.toml")]
    moves += [Call("move", file_path="backstay.toml", new_path="off")]
    said = await play(LocalBackend(project.parent), *writes, edit, *moves)
    paths = [str(own), str(config_files.trust_folder() / "forged")]
    writes = [Call("write", file_path=path, content="a") for path in paths]
    said += await play(LocalBackend(tmp_path), *writes)
    assert [each for each in said[:-1] if "Only a person" not in each] == []
    assert not config_files.trust_folder().exists()
    assert (project.read_text(), own.exists()) == ("budget = 1", False)


@pytest.mark.parametrize("level", ["bubblewrap", "landlock"])
async def test_neither_can_a_confined_command_or_check(project, tmp_path, monkeypatch, level):
    sandboxes.use(level, tmp_path, monkeypatch)
    (own := config_files.of_user()).parent.mkdir(parents=True)
    for file in (own, project):
        file.write_text("budget = 1")
    tries = f"echo 'budget = 9' | tee backstay.toml {own}; mv backstay.toml off; rm backstay.toml"
    tries += f"; mkdir -p {config_files.trust_folder()}; touch ran"
    await play(LocalBackend(project.parent, commands=True), Call("execute", command=tries))
    (project.parent / "ran").unlink()
    await play(LocalBackend(project.parent), capabilities=[Verify(tries)])
    assert [file.read_text() for file in (own, project)] == ["budget = 1"] * 2
    assert ((project.parent / "ran").exists(), config_files.trust_folder().exists()) == (
        True,
        False,
    )
