"""Running Dags in this process, through Airflow's own task runner, API and database."""

import json
import time
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from airflow.api_fastapi.core_api.datamodels.hitl import UpdateHITLDetailPayload
from airflow.api_fastapi.core_api.routes.public.hitl import update_hitl_detail
from airflow.dag_processing.bundles.manager import DagBundlesManager
from airflow.dag_processing.collection import update_dag_parsing_results_in_db
from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
from airflow.models.hitl import HITLDetail
from airflow.models.task_state_store import TaskStateStoreModel
from airflow.models.taskinstance import TaskInstance, clear_task_instances
from airflow.models.trigger import Trigger, handle_event_submit
from airflow.models.xcom import XComModel
from airflow.sdk import DAG
from airflow.sdk._shared.module_loading import import_string
from airflow.sdk._shared.secrets_masker import reset_secrets_masker
from airflow.sdk.api.datamodels._generated import TaskInstance as TaskInstanceSDK
from airflow.sdk.definitions.dag import _run_inline_trigger, _run_task
from airflow.serialization.serialized_objects import LazyDeserializedDAG
from airflow.triggers.base import TriggerEvent
from airflow.utils.session import create_session
from sqlalchemy import select

from backstay.airflow import AgentOperator
from tests.support.provider import KEY

MODEL = "anthropic:claude-sonnet-4-6"
TIMEOUT = object()

_numbers = count()
_WAITING = ("awaiting_input", "deferred")
_ALICE = SimpleNamespace(get_id=lambda: "1", get_name=lambda: "alice")


def new_dag(**options):
    defaults = {"retry_delay": 0, **options.pop("default_args", {})}
    return DAG(f"dag_{next(_numbers)}", default_args=defaults, **options)


def agent_dag(prompt="Go.", **options):
    with new_dag() as dag:
        AgentOperator(task_id="agent", prompt=prompt, **{"llm_conn_id": "llm", **options})
    return dag


class Airflow:
    def __init__(self, provider, monkeypatch):
        reset_secrets_masker()
        self.provider = provider
        self._monkeypatch = monkeypatch
        self.connect_model("llm")

    def connect(self, conn_id, conn_type, **fields):
        value = json.dumps({"conn_type": conn_type, **fields})
        self._monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", value)

    def connect_model(self, conn_id, conn_type="pydanticai", password=KEY, **extra):
        extra = {"model": MODEL, **extra}
        self.connect(conn_id, conn_type, host=self.provider.url, password=password, extra=extra)

    def connect_postgres(self, conn_id, url, **fields):
        address, _, name = url.rpartition(":")[2].partition("/")
        where = {"host": "127.0.0.1", "port": int(address), "login": "test", "schema": name}
        self.connect(conn_id, "postgres", **where, **fields)

    def agent(self, script, prompt="Go.", *, answers=(), **options):
        self.provider.play(script)
        return self.run(agent_dag(prompt, **options), answers=answers)

    def run(self, dag, *, answers=(), **conf):
        dag.relative_fileloc = "tests.py"
        with create_session() as session:
            DagBundlesManager().sync_bundles_to_db(session=session)
            session.flush()
            parsed = [LazyDeserializedDAG.from_dag(dag)]
            update_dag_parsing_results_in_db(
                "dags-folder", None, parsed, {}, None, set(), session=session
            )
        run = Run(dag)
        with run.answering(answers):
            done = dag.test(run_conf=conf)
            run.id, run.dag_state = done.run_id, done.state
        return run


class Run:
    def __init__(self, dag):
        self.dag = dag
        self.id = self.dag_state = None
        self.asked = []

    def _rows(self, session, model, task_id, map_index=-1):
        where = {"dag_id": self.dag.dag_id, "run_id": self.id, "task_id": task_id}
        return session.scalars(select(model).filter_by(**where, map_index=map_index)).unique().all()

    def outcome(self, task_id="agent", map_index=-1):
        """The task's state, and its number of tries."""
        with create_session() as session:
            [ti] = self._rows(session, TaskInstance, task_id, map_index)
            return ti.state, ti.try_number

    def xcom(self, key="return_value", task_id="agent", map_index=-1):
        with create_session() as session:
            rows = self._rows(session, XComModel, task_id, map_index)
            return next((row.value for row in rows if row.key == key), None)

    def state(self, task_id="agent"):
        with create_session() as session:
            rows = self._rows(session, TaskStateStoreModel, task_id)
            return {row.key: json.loads(row.value) for row in rows}

    def clear(self, *, answers=(), **changes):
        """Clear the task, as after these changes to its Dag file, and give it one try."""
        task = self.dag.get_task("agent")
        for name, value in changes.items():
            setattr(task, name, value)
        with create_session() as session:
            clear_task_instances(self._rows(session, TaskInstance, "agent"), session=session)
        with create_session() as session:
            [ti] = self._rows(session, TaskInstance, "agent")
            ti.try_number += 1
        answers = list(answers)
        while _run_task(ti=ti, task=task).ti.state in _WAITING:
            self._answer(answers)
            ti.refresh_from_db()

    @contextmanager
    def answering(self, answers):
        """Play the person. A request beyond these answers fails its task.

        For an answer that is a function, that is called, and then the task's trigger is run.
        """
        answers = list(answers)

        def run_task(**arguments):
            result = _run_task(**{**arguments, "run_triggerer": False})
            if result and result.ti.state in _WAITING:
                try:
                    self._answer(answers)
                except Exception as error:  # `dag.test()` would log it, and wait for ever
                    pytest.fail(repr(error))
            return result

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("airflow.sdk.definitions.dag._run_task", run_task)
            yield

    def _answer(self, answers):
        with create_session() as session:
            waiting = select(TaskInstance).where(TaskInstance.state.in_(_WAITING))
            ti = session.scalars(waiting.filter_by(dag_id=self.dag.dag_id)).unique().one()
            page = session.get(HITLDetail, ti.id)
            if page and not page.response_received:
                shown = {it: getattr(page, it) for it in ("subject", "body", "options", "params")}
                self.asked.append(
                    SimpleNamespace(**shown, users=page.assignees, until=ti.trigger_timeout)
                )
            if not answers:
                ti.state = "failed"
                return
            answer = answers.pop(0)
            if answer is TIMEOUT:
                _time_out(ti, session)
                return
            where = (ti.dag_id, ti.run_id, ti.task_id)
            map_index, trigger_id = ti.map_index, ti.trigger_id
            if callable(answer):
                row = session.get(Trigger, trigger_id)
                trigger = import_string(row.classpath)(**row.kwargs)
                fields = TaskInstanceSDK.model_fields.keys() & vars(ti).keys()
                sdk_ti = TaskInstanceSDK(**{name: getattr(ti, name) for name in fields})
        if callable(answer):
            answer()
            Trigger.submit_event(trigger_id, _run_inline_trigger(trigger, sdk_ti))
            return
        choice, given = (answer, {}) if isinstance(answer, str) else answer
        with create_session(scoped=False) as session:
            payload = UpdateHITLDetailPayload(chosen_options=[choice], params_input=given)
            update_hitl_detail(*where, payload, _ALICE, session, map_index)


def _time_out(ti, session):
    """What the scheduler does. A deferred task knows the time, so that has to pass."""
    if ti.state == "deferred":
        time.sleep(max(0, ti.trigger_timeout.timestamp() - time.time()))
        SchedulerJobRunner.check_trigger_timeouts(Mock(), session=session)
    else:
        event = TriggerEvent({"error": "No response.", "error_type": "timeout"})
        handle_event_submit(event, task_instance=ti, session=session)
