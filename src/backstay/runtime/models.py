"""Looking inside a model: its wrappers, its fallbacks, and whether it thinks."""

from collections.abc import Iterator, Mapping

from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.models.wrapper import WrapperModel


def wrappers_of(model: Model) -> Iterator[WrapperModel]:
    """The model's wrappers, outermost first."""
    while isinstance(model, WrapperModel):
        yield model
        model = model.wrapped


def unwrapped(model: Model) -> Model:
    return unwrapped(model.wrapped) if isinstance(model, WrapperModel) else model


def members_of(model: Model) -> list[Model]:
    """The models that may serve a request: one, or those of a `FallbackModel`."""
    model = unwrapped(model)
    members: list[Model] | None = getattr(model, "models", None)
    return [inner for member in members for inner in members_of(member)] if members else [model]


def member_for(model: Model, response: ModelResponse | None) -> Model:
    """The member that gave this response, or else the first. A provider may add to its name."""
    members, name = members_of(model), (response and response.model_name) or ""
    named = (member for member in members if name.startswith(member.model_name))
    return max(named, key=lambda member: len(member.model_name), default=members[0])


def thinks(model: Model, settings: Mapping[str, object] | None = None) -> bool:
    """Whether the model may think before it answers. That takes time, and output tokens."""
    return any(
        member.profile.get("thinking_enabled_by_default")
        or any(
            value and ("thinking" in name or "reasoning" in name)
            for name, value in {**(member.settings or {}), **(settings or {})}.items()
        )
        for member in members_of(model)
    )
