"""Deferring a task while its run waits, and the trigger that wakes it.

Airflow itself wakes a deferred task at its timeout, and when a person answers on its page. So only
what happens in a shared store needs a triggerer: an answer in the console, a signal or a stop.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from math import inf
from typing import Any, NoReturn
from uuid import UUID

from airflow.sdk.exceptions import AirflowFailException, AirflowRuntimeError, TaskDeferred
from airflow.sdk.execution_time.hitl import (
    get_hitl_detail_content_detail,
    update_hitl_detail_response,
)
from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from backstay.airflow import hitl
from backstay.airflow.hooks import StoreHook
from backstay.core import limits
from backstay.core.errors import StoreError
from backstay.core.requests import Request
from backstay.store import SqlStore, requests, runs
from backstay.store.database import Transaction

logger = logging.getLogger("airflow.task.backstay")

_CLOSED = "Closed by Backstay"
_shared_store = cache(SqlStore)  # a triggerer's waiting tasks share their connections


@dataclass(frozen=True)
class Deferral:
    """What a deferred task waits for. It is in the task's state, as a timeout drops arguments."""

    request_ids: Sequence[str]
    asked: Mapping[str, Any] | None = None
    """What `hitl.show` has put on Airflow's page, if anything."""
    deadline: float | None = None
    """When the time to answer that is over."""

    def begin(self, ti: Any, waits: Sequence[Request], store_conn_id: str | None) -> NoReturn:
        """Free the worker's slot until one of the waits ends."""
        times = [self.deadline, *(wait.expires_at for wait in waits)]
        until = min(filter(None, times), default=None)
        page = str(ti.id) if self.asked else None
        raise TaskDeferred(
            trigger=RunTrigger(store_conn_id, list(self.request_ids), page, until),
            method_name="execute_complete",
            timeout=None if until is None else timedelta(seconds=max(1, until - time.time())),
        )

    def end(self, event: Mapping[str, Any], store: SqlStore) -> hitl.InputResponse | None:
        """Return the answer from Airflow's page, or its timeout, if that has woken the task."""
        waits, stop = store.read_sync(_read_waits, self.request_ids)
        if stop:
            raise AirflowFailException(f"{stop} Clear the task to resume it.")
        if self.asked is None:
            return None
        if event.get("chosen_options", [_CLOSED]) != [_CLOSED]:
            return hitl.InputResponse.of(self.asked, event)
        about = self.asked["about"]
        is_open = any(wait.id in about["requests"] and not wait.decision for wait in waits)
        if is_open and self.deadline and self.deadline <= time.time():
            return hitl.InputResponse(about, None, "", "airflow")
        return None


class RunTrigger(BaseTrigger):
    """Fires at a time, or when one of a run's waits ends in the store."""

    def __init__(
        self,
        store_conn_id: str | None,
        request_ids: list[str],
        page: str | None,
        until: float | None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.store_conn_id, self.request_ids = store_conn_id, request_ids
        self.page, self.until = page, until

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("store_conn_id", "request_ids", "page", "until")
        return f"{__name__}.RunTrigger", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        yield TriggerEvent(await self._wait())  # type: ignore[no-untyped-call]

    async def _wait(self) -> dict[str, Any]:
        # Airflow wakes no task for an answer that came just before the task was deferred.
        page = self.page and await sync_to_async(get_hitl_detail_content_detail)(UUID(self.page))
        if page and page.response_received:
            return page.model_dump(mode="json")
        store = None
        if self.store_conn_id:
            store = _shared_store(await sync_to_async(StoreHook(self.store_conn_id).get_uri)())
        while (left := (self.until or inf) - time.time()) > 0:
            if store and await self._has_news(store):
                break
            await asyncio.sleep(min(left, limits.TRIGGER_POLL_SECONDS))
        if self.page:  # or it would still ask, while the task waits for something else
            with suppress(AirflowRuntimeError):  # it has just been answered
                await sync_to_async(update_hitl_detail_response)(UUID(self.page), [_CLOSED], {})
        return {}

    async def _has_news(self, store: SqlStore) -> bool:
        try:
            waits, stop = await store.read(_read_waits, self.request_ids)
        except StoreError as error:
            logger.warning("The trigger waits for the store. %s", error)
            return False
        return bool(stop) or any(wait.decision for wait in waits)


def _read_waits(tx: Transaction, request_ids: Sequence[str]) -> tuple[list[Request], str | None]:
    """The requests as they now stand, and why their run was stopped, if it was."""
    waits = [requests.get(tx, request_id) for request_id in request_ids]
    run = runs.get(tx, waits[0].root_id)
    return waits, runs.detail(tx, run.id, "outcome")["error"] if run.status == "stopped" else None
