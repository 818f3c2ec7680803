"""From Airflow connections to models, MCP servers and stores.

Connections are read by field, so those made for other providers work whether or not these are
installed.
"""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from airflow.sdk import BaseHook, Connection

if TYPE_CHECKING:
    from pydantic_ai.models import Model
    from pydantic_ai.providers import Provider

    from backstay.workspace import Store

_VENDORS = {
    "pydanticai_azure": "azure",
    "pydanticai_bedrock": "bedrock",
    "pydanticai_vertex": "google-cloud",
}
_PROVIDER_EXTRAS = (
    *("api_key", "base_url", "api_version", "project", "location", "region_name", "profile_name"),
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
)
_PROVIDER_TIMEOUTS = ("aws_read_timeout", "aws_connect_timeout")


class ModelHook(BaseHook):
    """A model: the password is the key, the host is the base URL, and extra `model` names it."""

    conn_name_attr = "llm_conn_id"
    default_conn_name = "backstay_llm_default"
    conn_type = "backstay_llm"
    hook_name = "Backstay model"

    def __init__(
        self,
        llm_conn_id: str = default_conn_name,
        model_id: str | None = None,
        fallback_conn_ids: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.llm_conn_id = llm_conn_id
        self.model_id = model_id
        self.fallback_conn_ids = fallback_conn_ids

    @classmethod
    def get_ui_field_behaviour(cls) -> dict[str, Any]:
        return {
            "hidden_fields": ["schema", "port", "login"],
            "relabeling": {"password": "API key", "host": "Base URL"},
            "placeholders": {"extra": '{"model": "anthropic:claude-sonnet-4-6"}'},
        }

    def get_conn(self) -> "Model":
        from pydantic_ai.models.fallback import FallbackModel

        connection = self.get_connection(self.llm_conn_id)
        extra = connection.extra_dejson
        name = self.model_id or extra.get("model")
        given = self.fallback_conn_ids
        others = extra.get("fallback_conn_ids") or [] if given is None else given
        if isinstance(others, str) or not all(isinstance(other, str) for other in others):
            raise ValueError(f"fallback_conn_ids is a list of connection ids, not {others!r}.")
        fallbacks = [self.get_connection(other.strip()) for other in others if other.strip()]
        first = _model(connection, name)
        rest = [_model(other, other.extra_dejson.get("model") or name) for other in fallbacks]
        return FallbackModel(first, *rest) if rest else first


class MCPHook(BaseHook):
    """An MCP server: the host is its URL and the password a bearer token, or extra `command`."""

    conn_name_attr = "mcp_conn_id"
    default_conn_name = "backstay_mcp_default"
    conn_type = "backstay_mcp"
    hook_name = "Backstay MCP server"

    def __init__(self, mcp_conn_id: str = default_conn_name) -> None:
        super().__init__()
        self.mcp_conn_id = mcp_conn_id

    @classmethod
    def get_ui_field_behaviour(cls) -> dict[str, Any]:
        return {
            "hidden_fields": ["schema", "port", "login"],
            "relabeling": {"password": "Bearer token", "host": "URL"},
            "placeholders": {"extra": '{"transport": "stdio", "command": "...", "args": []}'},
        }

    def get_conn(self) -> dict[str, Any]:
        """The arguments of `backstay.toolsets.MCPToolset` that reach this server."""
        connection = self.get_connection(self.mcp_conn_id)
        extra = connection.extra_dejson
        transport = extra.get("transport") or ("stdio" if "command" in extra else "http")
        options = {"init_timeout": float(extra["timeout"])} if extra.get("timeout") else {}
        if transport == "stdio" and extra.get("command"):
            args = extra.get("args") or []
            args = [args] if isinstance(args, str) else args
            return {**options, "command": extra["command"], "args": args, "env": extra.get("env")}
        if transport in ("http", "sse") and connection.host:
            token = connection.password
            headers = {"Authorization": f"Bearer {token}"} if token else None
            return {
                **options,
                "server": connection.host,
                "transport": transport,
                "headers": headers,
            }
        raise ValueError(
            f"Connection {self.mcp_conn_id!r} needs a URL as its host, with transport 'http' or "
            "'sse', or a command in its extra, with transport 'stdio'."
        )


class StoreHook(BaseHook):
    """A Backstay store, from a PostgreSQL connection."""

    conn_name_attr = "store_conn_id"

    def __init__(self, store_conn_id: str) -> None:
        super().__init__()
        self.store_conn_id = store_conn_id

    def get_conn(self) -> "Store":
        from backstay.workspace import Store

        connection = self.get_connection(self.store_conn_id)
        if not is_postgres(connection):
            raise ValueError(
                f"A store that workers share is in PostgreSQL, but connection "
                f"{self.store_conn_id!r} is of type {connection.conn_type!r}."
            )
        return Store(postgres_url(connection))


def is_postgres(connection: Connection) -> bool:
    return connection.conn_type in ("postgres", "postgresql")


def postgres_url(connection: Connection) -> str:
    """Of the extras only libpq's own options are kept, as it refuses any other."""
    from psycopg import pq

    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    options = {name: value for name, value in connection.extra_dejson.items() if name in known}
    if connection.host:
        options["host"] = connection.host
    if connection.port:
        options["port"] = connection.port
    user, password, name = (
        quote(part or "", safe="")
        for part in (connection.login, connection.password, connection.schema)
    )
    login = f"{user}:{password}@" if password else f"{user}@" if user else ""
    return f"postgresql://{login}/{name}?{urlencode(options, quote_via=quote)}"


def _model(connection: Connection, name: str | None) -> "Model":
    from pydantic_ai.models import infer_model
    from pydantic_ai.providers import infer_provider, infer_provider_class

    if not name:
        raise ValueError(
            f"Connection {connection.conn_id!r} names no model. Give model_id, or put "
            '{"model": "provider:name"} in its extra.'
        )
    if (vendor := _VENDORS.get(str(connection.conn_type))) and not _names_provider(name):
        name = f"{vendor}:{name}"

    def provider(kind: str) -> "Provider[Any]":
        options = _provider_options(connection, connection.extra_dejson)
        if not options:
            return infer_provider(kind)
        provider_class = infer_provider_class(kind)
        accepted = signature(provider_class).parameters
        if "azure_endpoint" in accepted and "base_url" in options:
            options["azure_endpoint"] = options.pop("base_url")
        # To go on without these would send the request elsewhere, or under another's key.
        if refused := {"api_key", "base_url"} & (options.keys() - accepted.keys()):
            raise ValueError(
                f"Connection {connection.conn_id!r} sets {' and '.join(sorted(refused))}, which "
                f"provider {kind!r} does not take."
            )
        return provider_class(**{key: options[key] for key in options.keys() & accepted.keys()})

    return infer_model(name, provider_factory=provider)


def _names_provider(name: str) -> bool:
    """Bedrock's own model ids have a colon too."""
    from pydantic_ai.providers import infer_provider_class

    try:
        infer_provider_class(name.partition(":")[0])
    except ValueError:
        return False
    return ":" in name


def _provider_options(connection: Connection, extra: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {"api_key": connection.password, "base_url": connection.host}
    options |= {name: extra[name] for name in _PROVIDER_EXTRAS if extra.get(name)}
    options |= {name: float(extra[name]) for name in _PROVIDER_TIMEOUTS if extra.get(name)}
    if account := extra.get("service_account_info"):
        from google.oauth2.service_account import Credentials

        scopes = ["https://www.googleapis.com/auth/cloud-platform"]
        options["credentials"] = Credentials.from_service_account_info(account, scopes=scopes)
    return {name: value for name, value in options.items() if value}
