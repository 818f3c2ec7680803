"""Recording a run's steps, and replaying them when the run is started again.

`Durable` plugs into pydantic-ai's durability base class. Its `RunLifecycle` holds the run's lease
and opens its journal. The other modules each pass one kind of step through that.
"""

from backstay.capabilities.durable.capability import Durable
from backstay.capabilities.durable.checkpoints import SkipOldEvents
from backstay.capabilities.durable.tool_calls import idempotency_key

__all__ = ["Durable", "SkipOldEvents", "idempotency_key"]
