"""Recording a run's steps, and replaying them when the run is started again.

`Durable` plugs into pydantic-ai's durability base class. Its `Driver` makes an `Attempt`, which
holds the run's lease and opens its `Recorder`. `models`, `tools`, `outputs` and `decisions` pass
each kind of step through that.
"""

from backstay.agent.durable.calls import idempotency_key
from backstay.agent.durable.capability import Durable
from backstay.agent.durable.checkpoints import SkipOldEvents

__all__ = ["Durable", "SkipOldEvents", "idempotency_key"]
