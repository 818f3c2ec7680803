"""The `mcpServers` file, as desktop apps and editors keep it."""

import io
import json
import logging
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import json5
from dotenv import dotenv_values
from pydantic import AliasChoices, BaseModel, Field, ValidationError
from pydantic_ai.toolsets import AbstractToolset

from backstay.core import limits
from backstay.core.errors import InvalidConfig
from backstay.core.text import TextFile
from backstay.toolsets.common import tool_name
from backstay.toolsets.mcp.toolset import MCPToolset

logger = logging.getLogger("backstay")

_VARIABLE = re.compile(r"\$\{(?:env:)?([^}]+?)(?::-([^}]*))?\}")
_Scalar = str | bool | int | float


def _either(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class _Entry(BaseModel):
    """Keys that only other programs use are passed over."""

    type: (
        Literal["stdio", "sse", "http", "streamable-http", "streamable_http", "streamableHttp"]
        | None
    ) = _either("type", "transport", "transportType")
    command: str | None = None
    args: list[_Scalar] | None = None
    env: dict[str, _Scalar | None] | None = None
    env_file: str | None = _either("envFile")
    cwd: str | None = None
    url: str | None = _either("url", "serverUrl", "httpUrl")
    headers: dict[str, _Scalar] | None = None
    optional: bool = False
    only: list[str] | None = _either("includeTools")
    without: list[str] | None = _either("disabledTools", "excludeTools")


def load_mcp_servers(
    path: str | os.PathLike[str], *, folder: str | os.PathLike[str] = "."
) -> list[AbstractToolset[Any]]:
    """A toolset for each server in the file, with the server's name before its tools' names.

    Programs start in `folder`, and relative paths are taken from it.
    """
    return parse(read(Path(path)), str(path), Path(folder).resolve())


def read(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(limits.MCP_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidConfig(f"{path}: {error.strerror}.") from error
    if len(data) > limits.MCP_FILE_BYTES:
        raise InvalidConfig(f"{path} is over the limit of {limits.MCP_FILE_BYTES:,} bytes.")
    if (decoded := TextFile.decode(data)) is None:
        raise InvalidConfig(f"{path} is not text. Save it as UTF-8.")
    return decoded.text


def parse(text: str, source: str, folder: Path) -> list[AbstractToolset[Any]]:
    toolsets = []
    for name, fields in _servers(text, source).items():
        if not isinstance(fields, dict):
            raise InvalidConfig(f"{source}, server {name!r}: expected an object.")
        if fields.get("disabled") or fields.get("enabled") is False:
            continue
        try:
            toolsets.append(_toolset(name, _Entry.model_validate(fields), folder))
        except ValidationError as error:  # its own message would quote the values
            fault = error.errors()[0]
            where = f"{source}, server {name!r}, {fault['loc'][0]}"
            raise InvalidConfig(f"{where}: {fault['msg']}.") from None
        except ValueError as error:
            if fields.get("optional") is not True:
                raise InvalidConfig(f"{source}, server {name!r}: {error}") from None
            logger.warning("%s, server %r: %s Going on without it.", source, name, error)
    return toolsets


def _servers(text: str, source: str) -> dict[str, Any]:
    try:
        try:
            document = json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError:  # editors allow comments and final commas
            document = json5.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        problem = str(error).replace("<string>:", "line ")
        raise InvalidConfig(f"{source} is not valid JSON: {problem}") from None
    match document:
        case (
            {"mcpServers": dict(servers)}
            | {"servers": dict(servers)}
            | {"mcp": {"servers": dict(servers)}}
        ):
            return servers
    raise InvalidConfig(f'{source} has no "mcpServers" object.')


def _without_repeats(pairs: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and isinstance(value, dict):
            raise ValueError(f"{key!r} is there twice.")
        found[key] = value
    return found


def _toolset(name: str, entry: _Entry, folder: Path) -> AbstractToolset[Any]:
    variables = {"workspaceFolder": str(folder), "userHome": str(Path.home()), **os.environ}

    def filled(value: _Scalar) -> str:
        return _fill(value, variables) if isinstance(value, str) else json.dumps(value)

    def path(value: _Scalar) -> str:
        return os.path.expanduser(filled(value))

    options: dict[str, Any] = {"id": name, "tool_prefix": name, "optional": entry.optional}
    if bool(entry.url) == bool(entry.command):
        raise ValueError('Give either "command" or "url".')
    if entry.url:
        options["server"] = filled(entry.url).strip()
        options["headers"] = {key: filled(value) for key, value in (entry.headers or {}).items()}
        options["transport"] = entry.type and ("sse" if entry.type == "sse" else "http")
    else:
        cwd, command = folder / path(entry.cwd or "."), path(entry.command or "").strip()
        is_one_word = shutil.which(command) or (cwd / command).exists()
        program, *words = [command] if is_one_word else shlex.split(command) or [command]
        env: dict[str, str | None] = {}
        if entry.env_file:
            env |= dotenv_values(stream=io.StringIO(read(folder / path(entry.env_file))))
        env |= {k: None if v is None else filled(v) for k, v in (entry.env or {}).items()}
        options["env"] = {key: value for key, value in env.items() if value is not None}
        options |= {"command": program, "args": [*words, *map(path, entry.args or [])], "cwd": cwd}
    return _narrowed(MCPToolset(**options), name, entry)


def _narrowed(toolset: MCPToolset, name: str, entry: _Entry) -> AbstractToolset[Any]:
    if entry.only is None and not entry.without:
        return toolset
    only = {tool_name(name, tool) for tool in entry.only or []}
    without = {tool_name(name, tool) for tool in entry.without or []}
    return toolset.filtered(
        lambda ctx, tool: tool.name not in without and (entry.only is None or tool.name in only)
    )


def _fill(text: str, variables: Mapping[str, str]) -> str:
    def value_of(match: re.Match[str]) -> str:
        name, default = match.groups()
        if name.startswith("input:"):
            raise ValueError(f"{match[0]} asks an editor for input. Use ${{VARIABLE}}.")
        if default is None and name not in variables:
            raise ValueError(f"The environment variable {name} is not set.")
        return variables.get(name) or default or ""

    return _VARIABLE.sub(value_of, text)
