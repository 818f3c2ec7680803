"""Masking secret-named fields in objects too: tool returns, models and dataclasses."""

from dataclasses import is_dataclass, replace
from typing import Any

from pydantic import BaseModel
from pydantic_ai.messages import ToolReturn

from backstay.core.masking import Masker
from backstay.core.secret_fields import FieldMasker
from backstay.runtime import upstream
from backstay.runtime.fingerprints import jsonable
from backstay.runtime.masking import masked


def masked_data(value: Any, masker: Masker) -> Any:
    """`masked`, and with the fields masked too whose names say that they are secrets."""
    return masked(_ObjectFieldMasker(masker).mask(value), masker)


class _ObjectFieldMasker(FieldMasker):
    """A model or dataclass that has such a field becomes JSON."""

    def mask(self, value: Any) -> Any:
        if isinstance(value, ToolReturn):
            inner = self.mask(value.return_value)
            return value if inner is value.return_value else replace(value, return_value=inner)
        if (safe := super().mask(value)) is not value or not _is_users_record(type(value)):
            return safe
        try:
            data = jsonable(value)
        except ValueError:  # then no model can be sent it either
            return value
        return value if (safe := self.mask(data)) is data else safe


def _is_users_record(kind: type) -> bool:
    is_record = issubclass(kind, BaseModel) or is_dataclass(kind)
    return is_record and not (upstream.is_upstream(kind) or kind.__module__.startswith("backstay."))
