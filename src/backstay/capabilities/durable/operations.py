"""The operations that pydantic-ai asks a durable engine to record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai.durable_exec import (
    BoundDurableOperation,
    CapabilityOperationId,
    DurableOperation,
    DurableOperationBackend,
    ToolsetCallToolParams,
    WorkspaceCallParams,
    durable_unit_scope,
)

from backstay.capabilities.durable.tool_calls import ProxiedCall, record_call
from backstay.core.codec import digest
from backstay.runtime import fingerprints
from backstay.runtime.journal import Record, Secrets
from backstay.runtime.run import Run

Operation = DurableOperation[Any, Any, Any]


class JournalBackend(DurableOperationBackend[dict[str, Any]]):
    def bind(self, operation: Operation) -> BoundDurableOperation[Any, Any, Any]:
        return _Recorded(operation)

    def config_for_tool(
        self, operation: Operation, *, tool: object | None, tool_name: str
    ) -> dict[str, Any]:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


@dataclass
class _Recorded:
    operation: Operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        codec = self.operation.result_codec
        if isinstance(params, ToolsetCallToolParams):
            assert isinstance(params.tool, ProxiedCall)
            encoded = await record_call(
                params.tool,
                params.tool_args,
                params.ctx,
                make=lambda call: self._run(replace(params, tool=call)),
                encode=codec.dump,
            )
            return codec.load(encoded)
        # A hook may write back the file that it has read, so that must come back exact.
        ctx, is_file = params.run_context, isinstance(params, WorkspaceCallParams)
        secrets: Secrets = "encrypt" if is_file else "mask"
        step = Run.of(ctx).journal.step(ctx.run_step, self._name(params), secrets)

        async def work() -> Record:
            result = await self._run(params)
            step.source = result.data if is_file else None
            return {"value": codec.dump(result)}

        return codec.load((await step.run(work) or {})["value"])

    async def _run(self, params: Any) -> Any:
        with durable_unit_scope():
            return await self.operation.handler(params)

    def _name(self, params: Any) -> str:
        # Hooks of parallel tool calls run in any order, so each call counts its own operations.
        call = params.run_context.tool_call_id
        if isinstance(params, WorkspaceCallParams):
            made = params.call
            return f"workspace:{digest(fingerprints.stable([call, made.method, made.path]))}"
        operation = self.operation.operation_id
        assert isinstance(operation, CapabilityOperationId)
        return f"operation:{digest([call, operation.capability_id, operation.operation])}"
