"""What a task leaves in XCom."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from pydantic_ai import AgentRunResult
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.usage import RunUsage

from backstay.airflow import masking
from backstay.airflow.base_operator import BaseAgentOperator
from backstay.airflow.serialization import survives_xcom
from backstay.runtime.fingerprints import jsonable
from backstay.runtime.masking import changed

_COUNTS = (
    *("requests", "tool_calls", "input_tokens", "output_tokens"),
    *("cache_read_tokens", "cache_write_tokens"),
)


def usage_data(usage: RunUsage) -> dict[str, Any]:
    cost = None if usage.cost is None else str(usage.cost)
    return {name: getattr(usage, name) for name in (*_COUNTS, "total_tokens")} | {"cost": cost}


def usage_from(data: Mapping[str, Any]) -> RunUsage:
    cost = Decimal(data["cost"]) if data.get("cost") else None
    return RunUsage(cost=cost, **{name: data.get(name, 0) for name in _COUNTS})


def push_usage(task: BaseAgentOperator, ti: Any, run_id: str, usage: RunUsage) -> None:
    if task.do_xcom_push:
        ti.xcom_push("run_id", run_id)
        ti.xcom_push("usage", usage_data(usage))


def push_result(task: BaseAgentOperator, ti: Any, result: AgentRunResult[Any]) -> Any:
    """Push the model's name and the history, and return the output as XCom can store it."""
    if task.do_xcom_push:
        ti.xcom_push("model_name", result.response.model_name)
        if task.message_history is not None:
            history = ModelMessagesTypeAdapter.dump_json(_storable(result.all_messages()))
            ti.xcom_push("message_history", history.decode())
    output = _storable(result.output)
    is_kept = not (task.serialize_output or task.multiple_outputs) and survives_xcom(output)
    return output if is_kept else _storable(jsonable(result.output))


def _storable(value: object) -> Any:
    """Mask a value, and replace each NUL, which PostgreSQL refuses in an XCom."""
    return changed(masking.mask(value), lambda text: text.replace("\0", "\ufffd"))
