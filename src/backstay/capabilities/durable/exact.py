"""Recording what must come back exact, though it may hold a secret."""

import json
from typing import Any

from backstay.core.masking import Masker
from backstay.runtime.masking import OPAQUE
from backstay.store import sealed

_NAME = "a step"


def recordable(value: Any, masker: Masker, *, holds_secret: bool) -> Any:
    return {OPAQUE: sealed.enveloped(json.dumps(value), _NAME, masker)} if holds_secret else value


def recalled(record: Any, masker: Masker) -> Any:
    if isinstance(record, dict) and OPAQUE in record:
        return json.loads(sealed.from_envelope(record[OPAQUE], _NAME, masker))
    return record
