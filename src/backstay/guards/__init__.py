"""Guards on what goes into a run, what comes out of it, and what its tools are asked to do."""

from backstay.guards.inputs import InputGuard
from backstay.guards.outputs import OutputGuard
from backstay.guards.redaction.capability import Redact
from backstay.guards.tools import ToolGuard
from backstay.guards.verdicts import Verdict

__all__ = ["InputGuard", "OutputGuard", "Redact", "ToolGuard", "Verdict"]
