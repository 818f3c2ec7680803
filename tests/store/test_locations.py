"""A location that is no store is left as it is, and no password is ever shown."""

import os
import sqlite3
import traceback
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backstay import Store, StoreError
from backstay.cli.exits import UsageError
from tests.support.helpers import backstay, command

SERVER = "127.0.0.1:1"
FORMS = [
    f"postgresql://me:{{}}@{SERVER}/db",
    f"postgres://me:{{}}@{SERVER}",
    f"postgresql+psycopg://me:{{}}@{SERVER}/db?sslmode=disable",
    f"postgresql://{SERVER}/db?user=me&password={{}}",
    f"postgresql://{SERVER}?password={{}}",
    f"postgresql://me@{SERVER}/db?sslpassword={{}}",
    f"postgresql://me@{SERVER}/db;password={{}}",
    f"postgresql://me@{SERVER}/db&password={{}}",
    f" POSTGRESQL://me:{{}}@{SERVER}/db\n",
    f'"postgresql://me:{{}}@{SERVER}/db"',
    f"DATABASE_URL=postgresql://me:{{}}@{SERVER}/db",
    f"jdbc:postgresql://{SERVER}/db?user=me&password={{}}",
    f"postgresql:/me:{{}}@{SERVER}/db",
    f"postgresql//me:{{}}@{SERVER}/db",
    f"postgresql:///me:{{}}@{SERVER}/db",
    f"mysql://me:{{}}@{SERVER}/db",
    f"me:{{}}@{SERVER}/db",
    f"//me:{{}}@{SERVER}/db",
    "host=127.0.0.1 port=1 user=me password={}",
    "Server=127.0.0.1;Uid=me;Pwd={}",
]


def shown(location):
    """All that a store says of its location. It connects to nothing."""
    try:
        return repr(Store(location))
    except StoreError as error:
        return "".join(traceback.format_exception(error, limit=0)) + repr(error.__context__)


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=60)
@given(
    odd=st.text("/@:?#&=%[], '\\é1\udcff", max_size=3), start=st.sampled_from(["", "Hunt", "73"])
)
def test_no_part_of_a_password_is_shown(form, odd, start):
    location = form.format(f"{start}{odd}Zq9")
    for text in (shown(location), shown(Path(location))):
        assert not any(part in text for part in ("Hunt", "73", "Zq9")), text


@pytest.mark.slow
@pytest.mark.parametrize("password", ["hunter2", "hun/ter2", "hunter2%", "hun%2Fter2"])
def test_the_command_shows_no_password(password, tmp_path):
    url = f"postgresql://me:{password}@{SERVER}/db"
    for done in (
        backstay("runs", "--json", "--store", url),
        backstay("token", "issue", env={"BACKSTAY_STORE": url}),
    ):
        assert done.returncode == 1
        assert not any(part in done.stdout + done.stderr for part in ("hun", "ter2", "Traceback"))


def test_an_encoded_password_and_a_user_with_an_at_sign_are_taken(postgres_server):
    url = postgres_server.new_database()
    store = Store(url.replace("test@", f"test:{quote('a/b@c?d#e', safe='')}@"))
    assert (store.name, store.is_foreign()) == (url, False)
    assert "me%40corp" in Store(f"postgresql://{SERVER}/db?user=me@corp").name


def test_a_file_may_have_an_odd_name(tmp_path):
    for name in ("10:30/me@home/runs.db", "postgres/runs.db"):
        assert Store(tmp_path / name).name == str(tmp_path / name)


@pytest.mark.parametrize("words", [["runs"], ["prune"], ["token", "issue"]])
def test_another_programs_file_is_left_as_it_is(tmp_path, words):
    with closing(sqlite3.connect(file := tmp_path / "app.db")) as app:
        app.execute("CREATE TABLE orders (id)")
    before = file.read_bytes()
    with pytest.raises(StoreError, match="another program's database"):
        command(*words, "--store", str(file))
    assert (file.read_bytes(), os.listdir(tmp_path)) == (before, ["app.db"])


async def test_a_store_that_has_been_given_other_tables_stays_a_store(tmp_path):
    (store := Store(tmp_path / "runs.db")).write_sync(lambda tx: tx.execute("CREATE TABLE a (b)"))
    store.close()
    assert await Store(tmp_path / "runs.db").workspaces() == []


def test_a_postgres_database_is_shared_but_not_by_looking_at_it(postgres_server):
    with psycopg.connect(url := postgres_server.new_database(), autocommit=True) as app:
        app.execute("CREATE TABLE orders (id int)")
    with pytest.raises(UsageError, match="There is no store in"):
        command("runs", "--store", url)
    assert Store(url).is_foreign()
    command("token", "issue", "--store", url)
    assert command("runs", "--store", url).exit_code == 0
