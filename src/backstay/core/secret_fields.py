"""Masking the fields of structured data whose names say that they are secrets.

A masker sees each text alone. The model gets such data as JSON, with the name beside the value.
"""

from collections.abc import Mapping
from typing import Any

from backstay.core.masking import Masker
from backstay.core.secret_names import needs


class FieldMasker:
    """Masks the secret-named fields of JSON data. A value with none comes back as it is."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker

    def mask(self, value: Any) -> Any:
        match value:
            case Mapping():
                fields = {key: self._member(value, key, item) for key, item in value.items()}
                return value if all(fields[key] is item for key, item in value.items()) else fields
            case list() | tuple():
                items = list(map(self.mask, value))
                return value if all(a is b for a, b in zip(items, value, strict=True)) else items
        return value

    def _member(self, record: Mapping[Any, Any], key: object, value: Any) -> object:
        """A field of a mapping. Its siblings may say that it is a secret, if its name does not."""
        if "kty" in record and isinstance(value, str):  # a JSON Web Key
            return self._after(f"kty: '', {key}: ", value)
        is_data = key in ("data", "stringData") and isinstance(value, Mapping)
        if is_data and str(record.get("kind")) == "Secret":  # of Kubernetes
            safe = {name: self._field("secret", item) for name, item in value.items()}
            return value if all(safe[name] is item for name, item in value.items()) else safe
        if key in ("value", "Value"):
            key = next((record[it] for it in ("name", "Name", "key", "Key") if it in record), "")
        return self._field(key, value)

    def _field(self, name: object, value: object) -> object:
        if not isinstance(value, str):
            return self.mask(value)
        return self._after(f"{name}: ", value) if isinstance(name, str) and needs(name) else value

    def _after(self, label: str, value: str) -> str:
        """The value as it is masked in a text, where this label stands before it."""
        quote = '"' if "'" in value else "'"
        safe = self._masker.mask(line := f"{label}{quote}{value}{quote}")
        return value if safe == line else safe.removeprefix(label + quote).removesuffix(quote)
