"""Human-in-the-loop requests on Airflow's Required Actions page. `plugin` updates their text."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

from airflow.sdk.exceptions import AirflowFailException, TaskAwaitingInput
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import CreateHITLDetailPayload

from backstay.airflow.state import REQUEST_KEY, TaskState
from backstay.core.codec import digest
from backstay.core.text import printable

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
    """Free the worker's slot until a person answers."""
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
    raise TaskAwaitingInput(
        method_name="execute_complete",
        kwargs={"about": dict(question.about), "request": name},
        timeout=question.timeout,
    )
