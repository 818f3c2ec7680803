"""Typed documents, and the types that a handle knows."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from contextlib import suppress
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Secret, SecretBytes, SecretStr, ValidationError

from backstay.core.documents import fingerprint, render
from backstay.core.names import check_name
from backstay.core.patterns import BadPattern, glob_matcher
from backstay.core.rejections import InvalidDocument, InvalidInput, UnknownType
from backstay.core.text import as_text, one_line

Upgrade = Callable[[Any], Any]

_NAMED_ERRORS = 10


class Artifact(BaseModel):
    """Subclass this for a document that is validated on every write, and merged by field."""

    # An unknown field is refused. Ignoring it would drop a misspelt or renamed field's data.
    model_config = ConfigDict(extra="forbid")

    artifact_type: ClassVar[str] = "Artifact"
    """The name that documents are stored under: the class's own, unless it sets another."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.artifact_type = vars(cls).get("artifact_type", cls.__name__)


TypesGiven = Iterable[type[Artifact]] | Mapping[str, type[Artifact]]


class Types:
    """The document types that a handle knows, by name and by path pattern."""

    def __init__(self, types: TypesGiven, upgrades: Mapping[type[Artifact], Upgrade]) -> None:
        patterns = types if isinstance(types, Mapping) else {}
        self._by_path = [(path_matcher(pattern), kind) for pattern, kind in patterns.items()]
        self._by_name: dict[str, type[Artifact]] = {}
        self._upgrades = dict(upgrades)
        for kind in [*(patterns.values() or types), *upgrades]:
            if not (isinstance(kind, type) and issubclass(kind, Artifact)):
                raise InvalidInput(f"A document type is a subclass of Artifact, not {kind!r}.")
            name = check_name(kind.artifact_type, "name of a type")
            if self._by_name.setdefault(name, kind) is not kind:
                raise InvalidInput(f"Two types are named {name}. Set artifact_type on one.")

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def name_at(self, path: str) -> str | None:
        return next((kind.artifact_type for fits, kind in self._by_path if fits(path)), None)

    def named(self, name: str, path: str) -> type[Artifact]:
        if name not in self._by_name:
            raise UnknownType(
                f"{path} is a {name} document, which cannot be validated here: "
                f"the workspace was opened without the type {name}."
            )
        return self._by_name[name]

    def load(self, kind: type[Artifact], data: bytes, path: str) -> Artifact:
        """Parse stored data, through the type's upgrade hook if it no longer fits."""
        try:
            return parse(kind, data, path)
        except InvalidDocument as invalid:
            if kind not in self._upgrades:
                raise
            try:
                upgraded = render(self._upgrades[kind](json.loads(data)))
            except Exception as error:
                raise InvalidDocument(f"{invalid}\nUpgrading it failed: {error!r}") from error
            return parse(kind, upgraded, path)

    def current_form(self, kind: type[Artifact], data: bytes, path: str) -> Any:
        """Stored data as JSON in today's schema, or as it is if it cannot be brought there."""
        with suppress(InvalidDocument):
            data = dump(self.load(kind, data, path), path)
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            return data.hex()  # not JSON, so it can only be compared as a whole


def path_matcher(pattern: str) -> Callable[[str], bool]:
    if check_name(pattern, "path pattern").startswith(("/", "./")) or pattern.endswith("/"):
        raise InvalidInput(f"No path can match {pattern!r}. A pattern is like specs/**.")
    try:
        matches = glob_matcher(pattern)
    except BadPattern as error:
        raise InvalidInput(f"The path pattern {pattern!r} is malformed: {error}") from None
    return lambda path: path == pattern or matches(path)


def parse(kind: type[Artifact], data: bytes, path: str) -> Artifact:
    try:
        return kind.model_validate_json(_json_text(data))
    except ValidationError as error:
        problems = [
            one_line(f"{'.'.join(map(str, found['loc'])) or 'document'}: {found['msg']}", 300)
            for found in error.errors()[:_NAMED_ERRORS]
        ]
        raise InvalidDocument(
            "\n- ".join([f"{path} is not a valid {kind.artifact_type} document:", *problems])
        ) from None


def _json_text(data: bytes) -> str | bytes:
    """Decode JSON that an editor may have saved with a byte order mark, or in UTF-16."""
    file = as_text(data)
    return file.text.removeprefix("\ufeff") if file else data


def dump(document: Artifact, path: str) -> bytes:
    """The document's one text form. It is validated again, since it may have been mutated."""
    checked = parse(type(document), _rendered(document, path), path)
    return _rendered(checked, path)


def _rendered(document: Artifact, path: str) -> bytes:
    options: dict[str, Any] = {"by_alias": True, "round_trip": True, "warnings": False}
    try:
        plain = document.model_dump(mode="json", **options)
        return render(_deterministic(plain, document.model_dump(**options)))
    except (TypeError, ValueError) as error:
        raise InvalidDocument(f"{path} cannot be stored as JSON: {error}") from None


def _deterministic(plain: Any, original: Any) -> Any:
    """`plain`, the JSON form of `original`, made the same in every process."""
    if isinstance(original, Secret | SecretStr | SecretBytes) and plain == str(original):
        raise ValueError("a secret would be stored as asterisks")
    if not isinstance(plain, list | dict) or not isinstance(original, Collection):
        return plain
    if isinstance(plain, list) and isinstance(original, Set):
        return sorted(plain, key=fingerprint)
    if len(plain) != len(original):  # a serializer of the type's own has reshaped it
        return plain
    if isinstance(plain, list):
        return list(map(_deterministic, plain, original))
    values = original.values() if isinstance(original, Mapping) else original
    return dict(zip(plain, map(_deterministic, plain.values(), values), strict=True))
