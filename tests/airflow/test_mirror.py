"""The store that lives in the task state store."""

import json
import zlib
from base64 import b64encode
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backstay import StoreError
from backstay.airflow.mirror import MirroredStore
from backstay.airflow.state import TaskState
from backstay.core import limits
from backstay.store import events, journal, schema


class Values(dict):
    def set(self, key, value, retention):
        self[key] = value


def reopened(values):
    return MirroredStore(TaskState({"task_state_store": values}), "run", held=True)


def contents(tx):
    return [event.data for event in events.read(tx, "log")], journal.load(tx, "run")


def write(tx, data, fails):
    events.append(tx, "log", "wrote", {"size": len(data)})
    journal.save(tx, "run", journal.Entry(len(data) % 3, 1, "tool", "done", data))
    if fails:
        raise KeyError


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.binary(max_size=300), st.booleans()) | st.sampled_from(["send", "kill"]),
        max_size=30,
    )
)
def test_a_kill_leaves_exactly_what_was_sent(steps):
    values = Values()
    store, sent = reopened(values), ([], [])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MIRROR_PART_BYTES", 200)
        for step in [*steps, "send", "kill"]:
            if step == "send":
                store.send()
                sent = store.read_sync(contents)
            elif step == "kill":
                store = reopened(values)
                assert store.read_sync(contents) == sent
            else:
                with suppress(KeyError):
                    store.write_sync(write, *step)


def test_a_later_release_migrates_what_an_earlier_one_left(monkeypatch):
    values = Values()
    store = reopened(values)
    store.write_sync(write, b"step", False)
    store.send()
    rename = "ALTER TABLE backstay_events RENAME TO renamed"
    with monkeypatch.context() as later:
        later.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, rename])
        for _ in range(2):  # the migration is on record too, and is not made twice
            store = reopened(values)
            assert store.read_sync(lambda tx: tx.value("SELECT count(*) FROM renamed")) == 1
            store.send()
    with pytest.raises(StoreError, match="Upgrade Backstay"):
        reopened(values).read_sync(contents)


def test_a_value_that_was_tampered_with_is_refused_and_opens_no_file(tmp_path):
    line = json.dumps([0, [["ATTACH ? AS other", [str(tmp_path / "other.db")]]]]).encode()
    for value in ("not base64", 7, b64encode(zlib.compress(line)).decode()):
        with pytest.raises(StoreError, match="delete the task's state"):
            reopened(Values({"run/0": value}))
    assert list(tmp_path.iterdir()) == []
