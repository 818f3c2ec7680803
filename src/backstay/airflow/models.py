"""Building a pydantic-ai model from a connection."""

import json
from inspect import signature
from typing import Any

from airflow.sdk import Connection
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.providers import Provider, infer_provider, infer_provider_class

from backstay.airflow.connections import http_url

_CLOUDS = {
    "pydanticai_azure": "azure",
    "pydanticai_bedrock": "bedrock",
    "pydanticai_vertex": "google-cloud",
}
# To go on without one of these would send the request elsewhere, or under another's key.
_ESSENTIAL = (
    *("api_key", "base_url", "service_account_info", "profile_name"),
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
)
_EXTRAS = (*_ESSENTIAL, "api_version", "project", "location", "region_name")
_TIMEOUTS = ("aws_read_timeout", "aws_connect_timeout")


def with_fallbacks(first: Connection, name: str | None, others: list[Connection]) -> Model:
    models = [_model(first, name)]
    for other in others:
        # Another provider's name would have this connection's key sent to that provider.
        inherits = other.conn_type == first.conn_type or not (
            other.conn_type in _CLOUDS and _names_provider(name or "")
        )
        models.append(
            _model(other, other.extra_dejson.get("model") or (name if inherits else None))
        )
    return FallbackModel(*models) if others else models[0]


def _model(connection: Connection, name: str | None) -> Model:
    if not name:
        raise ValueError(
            f"Connection {connection.conn_id!r} names no model. Give model_id, or put "
            '{"model": "provider:name"} in its extra.'
        )
    if (cloud := _CLOUDS.get(str(connection.conn_type))) and not _names_provider(name):
        name = f"{cloud}:{name}"
    return infer_model(name, provider_factory=lambda kind: _provider(connection, kind))


def _names_provider(name: str) -> bool:
    """Whether the name begins with a provider. Bedrock's own model ids have a colon too."""
    prefix, colon, _ = name.partition(":")
    try:
        return bool(colon and infer_provider_class(prefix))
    except ValueError:
        return False


def _provider(connection: Connection, kind: str) -> Provider[Any]:
    if not (options := _options(connection, kind)):
        return infer_provider(kind)
    provider_class = infer_provider_class(kind)
    accepted = signature(provider_class).parameters.keys()
    if "azure_endpoint" in accepted and "base_url" in options:
        options["azure_endpoint"] = options.pop("base_url")
    if "credentials" in accepted and "service_account_info" in options:
        options["credentials"] = _service_account(options.pop("service_account_info"))
        options.setdefault("project", options["credentials"].project_id)  # not the worker's
    if refused := (options.keys() - accepted) & set(_ESSENTIAL):
        raise ValueError(
            f"Connection {connection.conn_id!r} sets {' and '.join(sorted(refused))}, which "
            f"provider {kind!r} does not take."
        )
    is_placed = kind == "google-cloud" and options.keys() & {"project", "location"}
    if is_placed and "api_key" in options and "credentials" not in options:
        raise ValueError(
            f"Connection {connection.conn_id!r} has an API key and a project or location. With "
            "those, the worker's own Google credentials would be used. Remove one or the other."
        )
    return provider_class(**{name: options[name] for name in options.keys() & accepted})


def _options(connection: Connection, kind: str) -> dict[str, Any]:
    extra = connection.extra_dejson
    options: dict[str, Any] = {"base_url": http_url(connection)}
    if kind.startswith("bedrock") and connection.login:  # as in Airflow's connections to AWS
        options["aws_access_key_id"] = connection.login
        options["aws_secret_access_key"] = connection.password
    else:
        options["api_key"] = connection.password
    options |= {name: extra[name] for name in _EXTRAS if extra.get(name)}
    options |= {name: float(extra[name]) for name in _TIMEOUTS if extra.get(name)}
    return {name: value for name, value in options.items() if value}


def _service_account(info: Any) -> Any:
    from google.oauth2.service_account import Credentials

    scopes = ["https://www.googleapis.com/auth/cloud-platform"]
    fields = json.loads(info) if isinstance(info, str) else info
    return Credentials.from_service_account_info(fields, scopes=scopes)  # type: ignore[no-untyped-call]
