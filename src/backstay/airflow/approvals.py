"""What a person is asked about tool calls and outputs, and what their answer does."""

import json
import logging
from collections.abc import Sequence

from airflow.sdk.exceptions import AirflowFailException

from backstay.airflow import masking
from backstay.airflow.base_operator import BaseAgentOperator
from backstay.airflow.hitl import APPROVE, REJECT, REVISE, InputRequest, InputResponse, fenced
from backstay.airflow.state import TaskProgress
from backstay.core import limits
from backstay.core.requests import AlreadyDecided, Decision, Request
from backstay.core.text import one_line
from backstay.runtime.fingerprints import jsonable
from backstay.store import SqlStore, requests

logger = logging.getLogger("airflow.task.backstay")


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
