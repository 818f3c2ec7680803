"""On the API server: keeps the text of a task's request for input up to date.

Airflow 3.3 has one request for each task instance, across retries and clears. Asking again reopens
it with the text that it had. So a task asks in general words, which are true of any request, and
leaves the particular ones in its state. Here they go into the row, as it is opened.
"""

import json
from typing import Any

from airflow.plugins_manager import AirflowPlugin

from backstay.airflow.state import REQUEST_KEY

_FIELDS = ("subject", "body", "options", "params", "assignees")


class BackstayPlugin(AirflowPlugin):
    name = "backstay"

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        from airflow.models.hitl import HITLDetail
        from sqlalchemy import event

        for moment in ("before_insert", "before_update"):
            if not event.contains(HITLDetail, moment, _show_current_request):
                event.listen(HITLDetail, moment, _show_current_request)


def _show_current_request(mapper: object, connection: object, detail: Any) -> None:
    from airflow.models.taskinstance import TaskInstance
    from airflow.state import TaskScope, get_state_backend
    from sqlalchemy.orm import object_session

    session = object_session(detail)
    if session is None or detail.responded_at is not None:
        return
    ti = session.get(TaskInstance, detail.ti_id)
    if ti is None:
        return
    scope = TaskScope(ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
    request = json.loads(get_state_backend().get(scope, REQUEST_KEY, session=session) or "{}")
    if request.keys() == set(_FIELDS):  # not so for others' tasks, or if the value was offloaded
        for name in _FIELDS:
            setattr(detail, name, request[name])
