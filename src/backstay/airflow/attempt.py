"""One execution of an agent task: a first try, a retry, or going on after a wait."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from typing import Any, NoReturn

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import Agent, AgentRunResult
from pydantic_ai.exceptions import UserError
from pydantic_ai.usage import RunUsage

from backstay.airflow import failures, hitl, masking, run_input, xcom
from backstay.airflow.base_operator import BaseAgentOperator
from backstay.airflow.builder import SANDBOX_IS_LOST, AgentBuilder, rendered
from backstay.airflow.deferral import Deferral
from backstay.airflow.hooks import StoreHook
from backstay.airflow.loop_thread import LoopThread
from backstay.airflow.mirror import MirroredStore
from backstay.airflow.run_input import RunInput
from backstay.airflow.serialization import unwrap
from backstay.airflow.state import TaskProgress, TaskState
from backstay.airflow.toolsets import TaskToolsets
from backstay.capabilities.files import DeepAgentDeps
from backstay.capabilities.threads import Session
from backstay.core.requests import Request, RunPaused, describe_wait
from backstay.runner.drive import RunSpec, drive
from backstay.runtime import endings
from backstay.workspace import Store

logger = logging.getLogger("airflow.task.backstay")


class TaskAttempt:
    """Runs the task's agent until it has an output or must wait.

    Every run has a journal, as a pause needs one. Unless `durable`, it is saved only at a pause.
    """

    def __init__(
        self,
        task: BaseAgentOperator,
        context: Context,
        prompt: object,
        reply: tuple[Any, Any] | None,
    ) -> None:
        self.task = task
        self.context = context
        self.ti: Any = context["ti"]
        self.state = TaskState(context)
        self.is_resumed = reply is not None
        self._reply = reply
        with failures.configuring():
            self.limits = run_input.usage_limits(task.usage_limits)
            self.shared = StoreHook(task.store_conn_id).get_conn() if task.store_conn_id else None
        self.usage = RunUsage()
        self._prompt = prompt
        self._mirrors: list[MirroredStore] = []

    def run(self, runner: LoopThread) -> Any:
        task = self.task
        with masking.watching(), TaskToolsets(self.context).active(), ExitStack() as stack:
            if self.shared:
                stack.enter_context(closing(self.shared))
            known = self._known_run()
            with failures.configuring(UserError):
                builder = AgentBuilder(task)
                stack.enter_context(rendered(builder.toolsets, self.context))
                start = RunInput.of(self._prompt, unwrap(task.message_history))
            self._choose_run(known, start)
            self._open_stores(has_budget=builder.has_budget)
            try:
                with failures.configuring():
                    agent = builder.build(self.journal, self.ledger, self.progress.run_id)
                if self._reply and (answer := self._answer_in(*self._reply)):
                    hitl.record(task, answer, self.journal, self.progress)
                    self.progress.save(self.state)
                outcome = runner.run(lambda: self._run_rounds(agent, builder.deps))
                if isinstance(outcome, RunPaused) and builder.loses_sandbox:
                    raise AirflowFailException(f"This task cannot wait. {SANDBOX_IS_LOST}")
            except BaseException as error:
                with suppress(Exception):  # the first failure is the one to report
                    self._save_after_failure()
                if endings.of(error).way_on != "retry":
                    raise failures.without_retries(error) from error
                raise
        self._send(with_held=not isinstance(outcome, AgentRunResult))
        if isinstance(outcome, RunPaused):
            self._pause(outcome.requests)
        if isinstance(outcome, hitl.InputRequest):
            hitl.ask(self.ti, self.state, outcome, task.tool_approval_assigned_users)
        self._mark(finished=True)
        # Until Airflow has recorded the success, a retry may still need the journal.
        task.on_success_callback = [self._forget, *task.on_success_callback]
        task.on_failure_callback = [lambda _: self._mark(finished=False), *task.on_failure_callback]
        xcom.push_usage(task, self.ti, self.progress.run_id, self.usage)
        return xcom.push_result(task, self.ti, outcome)

    def _known_run(self) -> TaskProgress | None:
        known = TaskProgress.load(self.state)
        if known and known.finished and known.max_tries == self.ti.max_tries:
            known.finished = False  # a retry, and `on_retry_callback` may not write to the state
            known.save(self.state)
        return known

    def _choose_run(self, known: TaskProgress | None, start: RunInput) -> None:
        """Go on with the run that this task instance is on, or begin one."""
        state = self.state
        if known and known.max_tries != self.ti.max_tries and not self.is_resumed:  # was cleared
            if self.task.durable and not known.finished and known.origin == start.digest:
                known.max_tries = self.ti.max_tries
                known.save(state)
            else:
                known.delete(state, {})
                known = None
        self.progress = progress = known or TaskProgress.begin(self.ti, start.digest)
        self.start = start
        if known and (self.task.durable or self.is_resumed):
            logger.info("Resuming run %s.", progress.run_id)
            self.start = RunInput.load(state.get(progress.key("start")))
            if start.digest != progress.origin:
                logger.warning("The prompt has changed. The run keeps the one that it began with.")
            return
        logger.info("Starting run %s.", progress.run_id)
        if known:
            state.delete_parts(progress.key("journal"))
        progress.origin, progress.reviews = start.digest, []
        state.set(progress.key("start"), start.dump())
        progress.save(state)

    def _open_stores(self, *, has_budget: bool) -> None:
        if self.task.durable and self.shared:
            self.journal = self.ledger = self.shared
            self.task.stored_run_id = self.progress.run_id
        elif self.task.durable:
            self.journal = self.ledger = self._mirror("journal")
        else:
            self.journal = self._mirror("journal", held=True)
            self.ledger = self.shared or (self._mirror("ledger") if has_budget else self.journal)
            self.usage = xcom.usage_from(self.progress.usage)

    def _mirror(self, name: str, *, held: bool = False) -> Store:
        self._mirrors.append(MirroredStore(self.state, self.progress.key(name), held=held))
        return self._mirrors[-1]

    async def _run_rounds(
        self, agent: Agent[Any, Any], deps: Any
    ) -> AgentRunResult[Any] | hitl.InputRequest | RunPaused:
        """Run the agent, and again with each piece of feedback. What is on record is replayed."""
        task, progress = self.task, self.progress
        prompt, history = self.start.prompt, self.start.history
        if task.workspace and self.shared:
            actor = f"{self.ti.dag_id}.{self.ti.task_id}"[:120]
            workspace = self.shared.workspace(task.workspace, actor=actor)
            deps = await Session.start(workspace, thread=progress.run_id, app=deps, actor=actor)
        deps = DeepAgentDeps() if deps is None else deps  # its files last from round to round
        number = 1
        while True:
            outcome = await drive(
                RunSpec(
                    agent=agent,
                    run_id=progress.run_id if number == 1 else f"{progress.run_id}.{number}",
                    store=self.journal,
                    prompt=prompt,
                    history=history or None,
                    deps=deps,
                    usage=self.usage,
                    usage_limits=self.limits,
                )
            )
            if isinstance(outcome.error, RunPaused):
                self._check_signals(outcome.error.requests)
                return outcome.error
            if (result := outcome.result) is None:
                raise outcome.error or asyncio.CancelledError
            if not task.enable_hitl_review:
                return result
            if number > len(progress.reviews):
                return hitl.request_for_output(task, result.output, number)
            if (feedback := progress.reviews[number - 1]) is None:
                return result
            prompt, history, number = feedback, result.all_messages(), number + 1

    def _check_signals(self, waits: Sequence[Request]) -> None:
        for wait in waits:
            if wait.kind == "signal" and self.journal is not self.shared:
                raise AirflowFailException(
                    f"{describe_wait(wait)} No signal can reach a run in the task state store. "
                    "Give the task a store_conn_id, and leave it durable."
                )

    def _pause(self, waits: Sequence[Request]) -> NoReturn:
        """Free the worker's slot until the run can go on."""
        task, progress, is_shared = self.task, self.progress, self.journal is self.shared
        asked = deadline = None
        if for_people := [wait for wait in waits if wait.is_for_people]:
            question = hitl.request_for_calls(task, for_people)
            users = task.tool_approval_assigned_users
            if not is_shared:  # then only Airflow's page can answer
                hitl.ask(self.ti, self.state, question, users)
            asked = hitl.show(self.ti, self.state, question, users)
            last = Deferral(**progress.deferral) if self.is_resumed and progress.deferral else None
            if last and last.asked == asked:  # another wait has woken the task
                deadline = last.deadline
            elif question.timeout is not None:
                deadline = time.time() + question.timeout.total_seconds()
        for wait in waits:
            if not wait.is_for_people:
                logger.info("%s", describe_wait(wait))
        deferral = Deferral([wait.id for wait in waits], asked, deadline)
        progress.deferral = asdict(deferral)
        progress.save(self.state)
        deferral.begin(self.ti, waits, task.store_conn_id if is_shared else None)

    def _answer_in(self, asked: Any, event: Any) -> hitl.InputResponse | None:
        """The answer from Airflow's page, or its timeout, if that has woken the task."""
        if asked:
            return hitl.InputResponse.of(asked, event)
        deferral = self.progress.deferral
        return Deferral(**deferral).end(event, self.journal) if deferral else None

    def _send(self, *, with_held: bool) -> None:
        for mirror in self._mirrors:
            if with_held or not mirror.is_held:
                mirror.send()

    def _save_after_failure(self) -> None:
        self._send(with_held=False)
        if not self.task.durable:
            self.progress.usage = xcom.usage_data(self.usage)
            self.progress.save(self.state)
        xcom.push_usage(self.task, self.ti, self.progress.run_id, self.usage)

    def _mark(self, *, finished: bool) -> None:
        self.progress.finished = finished
        self.progress.save(self.state)

    def _forget(self, context: Context) -> None:
        self.progress.delete(self.state, {m.prefix: m.part_count for m in self._mirrors})
