"""A plugin for the API server, which keeps the text of a task's request for input up to date.

Airflow 3.3 has one request for each task instance, across retries and clears. Asking again reopens
it with the text that it had. So a task asks in general words, which are true of any request, and
leaves the particular ones in its state. Here they go into the row, as it is opened.
"""

import json
from collections.abc import Callable
from typing import Any

from airflow.plugins_manager import AirflowPlugin

from backstay.airflow.state import REQUEST_KEY

_FIELDS = {"subject", "body", "options", "params", "assignees"}


class BackstayPlugin(AirflowPlugin):
    """Registers the listeners on Airflow's table of requests for input."""

    name = "backstay"

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        from airflow.models.hitl import HITLDetail
        from sqlalchemy import event

        for moment, listener in LISTENERS.items():
            if not event.contains(HITLDetail, moment, listener):
                event.listen(HITLDetail, moment, listener)


def _on_opening(mapper: object, connection: object, detail: Any) -> None:
    for name, value in _current_request(detail).items():
        setattr(detail, name, value)


def _on_load(detail: Any, context: Any) -> None:
    """Update a row as it is read. After a timeout or a clear, asking again does not write it."""
    from sqlalchemy.orm.attributes import set_committed_value

    shown = (detail.params or {}).get("request")
    request = _current_request(detail) if shown else {}
    if request and request["params"]["request"] != shown:
        table = detail.__table__
        context.session.execute(table.update().where(table.c.ti_id == detail.ti_id).values(request))
        for name, value in request.items():
            set_committed_value(detail, name, value)


def _current_request(detail: Any) -> dict[str, Any]:
    """Return the task's current request: empty if it is answered, not ours, or offloaded."""
    from airflow.models.taskinstance import TaskInstance as TI
    from airflow.state import TaskScope, get_state_backend
    from sqlalchemy import select
    from sqlalchemy.orm import object_session

    session = object_session(detail)
    if session is None or detail.responded_at is not None:
        return {}
    task = select(TI.dag_id, TI.run_id, TI.task_id, TI.map_index).where(TI.id == detail.ti_id)
    scope = session.execute(task).first()
    stored = scope and get_state_backend().get(TaskScope(*scope), REQUEST_KEY, session=session)
    request = json.loads(stored or "{}")
    return request if isinstance(request, dict) and request.keys() == _FIELDS else {}


LISTENERS: dict[str, Callable[..., None]] = {
    "before_insert": _on_opening,
    "before_update": _on_opening,
    "load": _on_load,
}
