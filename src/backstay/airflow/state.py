"""What a task instance keeps in Airflow's task state store, and which run it is on."""

import threading
from dataclasses import asdict, dataclass, field
from secrets import token_hex
from typing import Any

from airflow.sdk import NEVER_EXPIRE, Context  # type: ignore[attr-defined]  # not in its stub

REQUEST_KEY = "backstay/request"
_PROGRESS = "backstay/run"


class TaskState:
    """Thread-safe access to Airflow's task state store, with values that never expire."""

    def __init__(self, context: Context) -> None:
        self._store = context["task_state_store"]
        self._lock = threading.Lock()  # under `dag.test()`, Airflow takes one call at a time

    def get(self, key: str) -> Any:
        with self._lock:
            return self._store.get(key)

    def set(self, key: str, value: Any) -> None:
        with self._lock:  # a journal that expired would let side effects be repeated
            self._store.set(key, value, retention=NEVER_EXPIRE)

    def delete(self, key: str) -> None:
        with self._lock:
            self._store.delete(key)

    def parts(self, prefix: str) -> list[Any]:
        """The values numbered from 0 under `prefix`. The store cannot list its keys."""
        found: list[Any] = []
        while (part := self.get(f"{prefix}/{len(found)}")) is not None:
            found.append(part)
        return found

    def delete_parts(self, prefix: str, count: int | None = None) -> None:
        for number in reversed(range(len(self.parts(prefix)) if count is None else count)):
            self.delete(f"{prefix}/{number}")


@dataclass
class TaskProgress:
    """The run that a task instance is on. It lasts across retries, and some clears."""

    run_id: str
    origin: str
    """A digest of the prompt and history that it began with."""
    max_tries: int
    """Airflow raises this when a task is cleared, and not when it is retried."""
    finished: bool = False
    reviews: list[str | None] = field(default_factory=list)
    """The feedback on each output so far, or None for the one that was approved."""
    usage: dict[str, Any] = field(default_factory=dict)
    """The usage of earlier tries that are not replayed."""
    deferral: dict[str, Any] | None = None
    """The fields of the latest `Deferral`."""

    @classmethod
    def load(cls, state: TaskState) -> "TaskProgress | None":
        stored = state.get(_PROGRESS)
        return cls(**stored) if stored else None

    @classmethod
    def begin(cls, ti: Any, origin: str) -> "TaskProgress":
        index = f".{ti.map_index}" if ti.map_index is not None and ti.map_index >= 0 else ""
        name = f"{ti.dag_id}.{ti.task_id}"[:120]
        return cls(f"{name}{index}-{token_hex(6)}", origin, ti.max_tries)

    def key(self, name: str) -> str:
        return f"backstay/{self.run_id.rpartition('-')[2]}/{name}"

    def save(self, state: TaskState) -> None:
        state.set(_PROGRESS, asdict(self))

    def delete(self, state: TaskState, counts: dict[str, int]) -> None:
        """Forget the run. `counts` has the number of parts under a prefix, where that is known."""
        state.delete(_PROGRESS)
        state.delete(self.key("start"))
        state.delete(REQUEST_KEY)
        for prefix in map(self.key, ("journal", "ledger")):
            state.delete_parts(prefix, counts.get(prefix))
