"""Asking a person about tool calls and outputs, and recording their answer.

The requests appear on Airflow's Required Actions page. `plugin` keeps their text up to date.
"""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

from airflow.sdk.exceptions import AirflowFailException, TaskAwaitingInput
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import CreateHITLDetailPayload

from backstay.airflow import masking
from backstay.airflow.base_operator import BaseAgentOperator
from backstay.airflow.state import REQUEST_KEY, TaskProgress, TaskState
from backstay.core import limits
from backstay.core.codec import digest
from backstay.core.requests import AlreadyDecided, Decision, Request
from backstay.core.text import one_line, printable
from backstay.runtime.fingerprints import jsonable
from backstay.store import SqlStore, requests

APPROVE, REJECT, REVISE = "Approve", "Reject", "Request changes"

logger = logging.getLogger("airflow.task.backstay")

_GENERAL_SUBJECT = "An agent is waiting for your decision"
_GENERAL_BODY = "What it asks is at the end of this task's log. Read that before you answer."
_COMMENT = {
    "value": None,
    "description": "For the agent: your reason, your answer, or what to change.",
    "schema": {"type": ["string", "null"]},
}


@dataclass(frozen=True)
class InputRequest:
    """What a person is shown and may choose from."""

    subject: str
    body: str
    options: Sequence[str]
    timeout: timedelta | None
    about: Mapping[str, Any]
    """Identifies what is asked about. It comes back with the response."""


@dataclass(frozen=True)
class InputResponse:
    """A person's answer to an `InputRequest`, or its timeout."""

    about: Mapping[str, Any]
    choice: str | None
    """The chosen option, or None if the time to answer is over."""
    comment: str
    person: str

    @classmethod
    def of(cls, asked: Mapping[str, Any], event: Mapping[str, Any]) -> "InputResponse | None":
        """Read Airflow's event. Return None if its page still showed an earlier request."""
        if event.get("error_type") == "timeout":
            return cls(asked["about"], None, "", "airflow")
        given = event.get("params_input") or {}
        if not event.get("chosen_options") or given.get("request") not in (None, asked["request"]):
            logger.warning("That was no answer to the current request, so it is made again.")
            return None
        person = (event.get("responded_by_user") or {}).get("name") or "airflow"
        comment = str(given.get("comment") or given.get("reason") or "").strip()
        return cls(asked["about"], event["chosen_options"][0], comment, person)


def fenced(text: str) -> str:
    """Return Markdown that shows `text` as it is."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{printable(text)}\n{fence}"


def ask(
    ti: Any, state: TaskState, question: InputRequest, users: Sequence[Mapping[str, str]]
) -> NoReturn:
    """Free the worker's slot until a person answers in Airflow."""
    asked = show(ti, state, question, users)
    raise TaskAwaitingInput(method_name="execute_complete", kwargs=asked, timeout=question.timeout)


def show(
    ti: Any, state: TaskState, question: InputRequest, users: Sequence[Mapping[str, str]]
) -> dict[str, Any]:
    """Put the request on Airflow's page, and return what an answer is checked against."""
    name = digest([question.about, question.body])
    hidden = {"value": name, "description": None, "schema": {"const": name}}  # comes back as it is
    assignees = [{"id": str(user["id"]), "name": user["name"]} for user in users]
    state.set(
        REQUEST_KEY,
        {
            "subject": question.subject,
            "body": question.body,
            "options": list(question.options),
            "params": {"comment": _COMMENT, "request": hidden},
            "assignees": assignees,
        },
    )
    logger.info("%s\n%s", question.subject, question.body)

    general = {
        "ti_id": ti.id,
        "subject": _GENERAL_SUBJECT,
        "body": _GENERAL_BODY,
        "options": [APPROVE, REJECT, REVISE],
        "params": {"comment": _COMMENT},
        "assigned_users": assignees,
    }

    def shows_this_request() -> bool:
        # The SDK's own function for this does not say what the page shows.
        payload = CreateHITLDetailPayload.model_validate(general)
        shown: Any = task_runner.SUPERVISOR_COMMS.send(payload)
        is_current = (shown.params or {}).get("request", {}).get("value") == name
        return bool(is_current or shown.body == _GENERAL_BODY)

    # When a request is reopened, Airflow composes its reply before the new text is saved.
    if not (shows_this_request() or shows_this_request()):
        raise AirflowFailException(
            "Airflow would show this request under the text of an earlier one. Install Backstay "
            "on the API server, and clear the task."
        )
    return {"about": dict(question.about), "request": name}


def request_for_calls(task: BaseAgentOperator, waiting: Sequence[Request]) -> InputRequest:
    """Ask about all the calls of one step together, or else about one question of the model's."""
    calls = [request for request in waiting if request.kind == "approval"]
    if calls:
        subject = f"Approve {', '.join(dict.fromkeys(call.tool for call in calls))}?"
        body = "\n\n".join(fenced(f"{c.tool} {_shown(c.args | c.defaults)}") for c in calls)
    else:
        subject = "The agent has a question"
        body = f"{fenced(_shown(waiting[0].question))}\n\nAnswer in the comment, and approve."
    about = {"requests": [request.id for request in calls or waiting[:1]]}
    options = [APPROVE, REJECT]
    return InputRequest(one_line(subject, 200), body, options, task.tool_approval_timeout, about)


def request_for_output(task: BaseAgentOperator, output: object, number: int) -> InputRequest:
    is_last = number >= task.max_hitl_iterations
    return InputRequest(
        f"Review output {number} of at most {task.max_hitl_iterations}",
        fenced(_shown(output)),
        [APPROVE, REJECT] if is_last else [APPROVE, REJECT, REVISE],
        task.hitl_timeout,
        {"output": number},
    )


def record(
    task: BaseAgentOperator, answer: InputResponse, store: SqlStore, progress: TaskProgress
) -> None:
    """Record a person's answer. One that lacks a needed comment is dropped, and asked again."""
    logger.info("%s by %s.", answer.choice or "No answer in time", answer.person)
    comment = masking.mask(answer.comment)[: limits.MESSAGE_CHARS]
    if "output" in answer.about:
        if answer.choice == APPROVE:
            progress.reviews.append(None)
        elif answer.choice is None:
            raise AirflowFailException("Nobody reviewed the output in time.")
        elif answer.choice == REJECT or answer.about["output"] >= task.max_hitl_iterations:
            raise AirflowFailException(f"{answer.person} did not accept the output. {comment}")
        elif comment:
            progress.reviews.append(comment)
        return
    if answer.choice is None and task.on_tool_approval_timeout == "fail":
        raise AirflowFailException("Nobody answered the agent in time.")
    for request_id in answer.about["requests"]:
        if answer.choice != APPROVE:
            reason = comment if answer.choice else "Nobody answered in time."
            decision = Decision("denied", answer.person, reason)
        elif store.read_sync(requests.get, request_id).kind == "approval":
            decision = Decision("approved", answer.person)
        elif comment:
            decision = Decision("answered", answer.person, comment)
        else:
            continue
        try:
            store.write_sync(requests.decide, request_id, decision)
        except AlreadyDecided as error:  # in the console, or by its own expiry
            logger.warning("%s", error)


def _shown(value: object) -> str:
    value = masking.mask(value)
    if isinstance(value, str):
        return value
    return json.dumps(jsonable(value), indent=2, ensure_ascii=False)
