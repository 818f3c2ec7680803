"""Reading `"5"` in a spec as 5, and `"false"` as False, wherever text is not what is wanted.

Templates and editors put quotes around values, and YAML itself takes `1e4` for text. The type hints
of the capability or setting say what is wanted.
"""

import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import FiniteFloat, TypeAdapter, ValidationError
from pydantic_ai import AgentSpec
from pydantic_ai.agent.spec import CapabilitySpec
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.settings import ModelSettings

Registry = Mapping[str, type[AbstractCapability[Any]]]


def unquoted(spec: AgentSpec, registry: Registry) -> AgentSpec:
    """Return a copy of the spec. What cannot be converted stays, for pydantic-ai to refuse."""
    capabilities = [_capability(each, registry) for each in spec.capabilities]
    settings = spec.model_settings and _settings(spec.model_settings, registry)
    return spec.model_copy(update={"capabilities": capabilities, "model_settings": settings})


def _capability(spec: CapabilitySpec, registry: Registry) -> CapabilitySpec:
    if spec.arguments is None or (kind := registry.get(spec.name)) is None:
        return spec
    has_own = inspect.getattr_static(kind, "from_spec") is not vars(AbstractCapability)["from_spec"]
    target = kind.from_spec if has_own else kind
    parameters = inspect.signature(target).parameters.values()
    hints = {each.name: _resolved(each.annotation, target) for each in parameters}
    arguments: Any = {
        name: _value(it, hints.get(name), registry) for name, it in spec.kwargs.items()
    }
    if spec.args:
        arguments = (_value(spec.args[0], next(iter(hints.values()), None), registry),)
    return spec.model_copy(update={"arguments": arguments})


def _settings(settings: dict[str, Any], registry: Registry) -> dict[str, Any]:
    return {name: _value(it, _setting_hint(name), registry) for name, it in settings.items()}


def _setting_hint(name: str) -> Any:
    """The type of a model setting. A provider's own begin with the provider's name."""
    kinds: list[Any] = [ModelSettings]
    if name not in ModelSettings.__annotations__:
        with suppress(ImportError):
            module = import_module(f"pydantic_ai.models.{str(name).partition('_')[0]}")
            kinds = [kind for title, kind in vars(module).items() if title.endswith("Settings")]
    return next(filter(None, (_field_hint(kind, name) for kind in kinds)), None)


def _value(value: Any, hint: Any, registry: Registry) -> Any:
    members = _members(hint)
    if isinstance(value, str):
        return _scalar(value, members)
    if isinstance(value, dict) and CapabilitySpec in members:  # as in `PrefixTools`
        with suppress(ValidationError):
            return _capability(CapabilitySpec.model_validate(value), registry)
    if isinstance(value, list):
        hints = [hint for member in members for hint in get_args(member) if hint is not ...]
        return [_value(item, tuple(hints), registry) for item in value] if hints else value
    if isinstance(value, dict) and any(member not in (None, Any) for member in members):
        return {
            key: _settings(item, registry)
            if key == "model_settings" and isinstance(item, dict)  # a sub-agent's
            else _value(item, tuple(_field_hint(member, key) for member in members), registry)
            for key, item in value.items()
        }
    return value


def _scalar(text: str, members: list[Any]) -> Any:
    choices = [it for member in members if get_origin(member) is Literal for it in get_args(member)]
    kinds = [*members, *(type(choice) for choice in choices if not isinstance(choice, str))]
    if text in choices or any(kind in kinds for kind in (str, Any, object)):
        return text
    if bool in kinds and text.lower() in ("true", "false"):
        return text.lower() == "true"
    with suppress(ValidationError):
        number: float = TypeAdapter(int | FiniteFloat).validate_python(text)
        if int in kinds and number == int(number):
            return int(number)
        if float in kinds:
            return float(number)
    return text


def _members(hint: Any) -> list[Any]:
    """Return the alternatives of a union, or of a tuple of hints."""
    hint = getattr(hint, "__value__", hint)  # of a type alias
    if isinstance(hint, tuple) or get_origin(hint) in (Union, UnionType):
        return [member for each in get_args(hint) or hint for member in _members(each)]
    return [hint]


def _field_hint(kind: Any, name: str) -> Any:
    """Return the hint for one key of a mapping, a `TypedDict`, a dataclass or a model."""
    if isinstance(origin := get_origin(kind), type) and issubclass(origin, Mapping):
        return get_args(kind)[-1] if get_args(kind) else Any
    for base in getattr(kind, "__mro__", ()):
        if name in (annotations := inspect.get_annotations(base)):
            return _resolved(annotations[name], base)
    return None


def _resolved(annotation: Any, owner: Any) -> Any:
    """Evaluate one annotation, since others may name what is imported only for type checkers."""
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return get_type_hints(holder, vars(sys.modules[owner.__module__]))["it"]
    except (NameError, AttributeError, TypeError):
        return None
