"""Recording a run's steps, and replaying them when the run is started again.

`Durable` plugs into pydantic-ai's durability base class. `Driver` holds the run's lease and its
`Recorder`; `models`, `tools` and `outputs` pass each kind of step through that recorder.
"""

from backstay.agent.durable.capability import Durable
from backstay.agent.durable.tools import idempotency_key

__all__ = ["Durable", "idempotency_key"]
