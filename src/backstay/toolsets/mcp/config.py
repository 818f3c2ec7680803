"""The `mcpServers` file, as desktop apps and editors keep it."""

import io
import json
import logging
import os
import re
import shlex
import shutil
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, Literal

import json5
from dotenv import dotenv_values
from pydantic import AliasChoices, BaseModel, Field, ValidationError
from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset

from backstay.core import limits
from backstay.core.errors import InvalidConfig
from backstay.core.text import TextFile
from backstay.core.tool_names import tool_name
from backstay.toolsets.mcp.toolset import SERVER_NAME, MCPToolset

logger = logging.getLogger("backstay")

_VARIABLE = re.compile(r"\$\{(?:env:)?([^}]+?)(?::-([^}]*))?\}")
_Scalar = str | bool | int | float
_Kind = Literal[
    "stdio", "local", "sse", "http", "streamable-http", "streamable_http", "streamableHttp"
]


def _either(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class _EnabledFlags(BaseModel):
    """The keys that turn a server's entry off. They are read before the rest is validated."""

    enabled: bool | None = None
    disabled: bool | None = None

    @property
    def is_on(self) -> bool:
        return self.enabled is not False and not self.disabled


class _Entry(BaseModel):
    """One server's entry. Keys that only other programs use are ignored."""

    type: _Kind | None = _either("type", "transport", "transportType")
    command: str | None = None
    args: list[_Scalar] | None = None
    env: dict[str, _Scalar | None] | None = None
    env_file: str | None = _either("envFile")
    cwd: str | None = None
    url: str | None = _either("url", "serverUrl", "httpUrl")
    headers: dict[str, _Scalar] | None = None
    optional: bool = False
    only: list[str] | None = _either("includeTools", "tools")
    without: list[str] | None = _either("disabledTools", "excludeTools")
    sandboxed: bool | None = _either("sandboxEnabled")


def load_mcp_servers(
    path: str | os.PathLike[str], *, folder: str | os.PathLike[str] = "."
) -> list[AbstractToolset[Any]]:
    """Return a toolset for each server in the file, with the server's name as its tool prefix.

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
    toolsets: dict[str, AbstractToolset[Any]] = {}
    document = _document(text, source)
    variables = _variables(document, folder)
    for name, fields in _servers(document, source, folder).items():
        if isinstance(fields, str) and name.startswith(("_", "//", "$", "#")):
            continue  # how people write a comment in JSON
        if not isinstance(fields, dict):
            raise InvalidConfig(f"{source}, server {name!r}: expected an object.")
        try:
            if _EnabledFlags.model_validate(fields).is_on:
                entry = _Entry.model_validate(fields)
                toolset = _toolset(name, entry, folder, variables)
                toolset.yields_to = [it for n, it in toolsets.items() if _may_clash(n, name)]
                toolsets[name] = _narrowed(toolset, entry)
        except ValidationError as error:  # its own message would quote the values
            fault = error.errors()[0]
            where = f"{source}, server {name!r}, {fault['loc'][0]}"
            raise InvalidConfig(f"{where}: {fault['msg']}.") from None
        except ValueError as error:
            if fields.get("optional") is not True:
                raise InvalidConfig(f"{source}, server {name!r}: {error}") from None
            logger.warning("%s, server %r: %s Going on without it.", source, name, error)
    return list(toolsets.values())


def _document(text: str, source: str) -> dict[str, Any]:
    try:
        try:
            document = json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError:  # editors allow comments and final commas
            document = json5.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        problem = str(error).replace("<string>:", "line ")
        raise InvalidConfig(f"{source} is not valid JSON: {problem}") from None
    return document if isinstance(document, dict) else {}


def _servers(document: dict[str, Any], source: str, folder: Path) -> dict[str, Any]:
    def at(*keys: str) -> Any:
        value: Any = document
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    project = "projects", str(folder)  # Claude Code keeps each folder's servers in the user's file
    places = at("mcp", "servers"), at("servers"), at("mcpServers"), at(*project, "mcpServers")
    found = [place for place in places if isinstance(place, dict)]
    if not found and any(at(name, "command") or at(name, "url") for name in document):
        found = [document]  # as in a plugin, or as copied from a server's README
    if not found:
        raise InvalidConfig(f'{source} has no "mcpServers" object.')
    off = at(*project, "disabledMcpServers")
    names = off if isinstance(off, list) else []
    return {name: entry for place in found for name, entry in place.items() if name not in names}


def _without_repeats(pairs: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and isinstance(value, dict):
            raise ValueError(f"{key!r} is there twice.")
        found[key] = value
    return found


def _variables(document: dict[str, Any], folder: Path) -> dict[str, str]:
    inputs = document.get("inputs")
    return {
        **dict.fromkeys(("workspaceFolder", "cwd", "CLAUDE_PROJECT_DIR"), str(folder)),
        **dict.fromkeys(("pathSeparator", "/"), os.sep),
        "workspaceFolderBasename": folder.name,
        "userHome": str(Path.home()),
        **{
            _input_variable(str(asked["id"])): str(asked["default"])
            for asked in (inputs if isinstance(inputs, list) else [])
            if isinstance(asked, dict) and {"id", "default"} <= asked.keys()
        },
        **os.environ,
    }


def _toolset(name: str, entry: _Entry, folder: Path, variables: Mapping[str, str]) -> MCPToolset:
    def filled(value: _Scalar, kept: Container[str] = ()) -> str:
        return _fill(value, variables, kept) if isinstance(value, str) else json.dumps(value)

    def path(value: _Scalar, kept: Container[str] = ()) -> str:
        return os.path.expanduser(filled(value, kept))

    options: dict[str, Any] = {"id": name, "tool_prefix": name, "optional": entry.optional}
    if bool(entry.url) == bool(entry.command):
        raise ValueError('Give either "command" or "url".')
    if entry.sandboxed:
        raise ValueError('It is to run in a sandbox, and there is none. Remove "sandboxEnabled".')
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
        # A program such as mcp-remote fills its own variables into its arguments.
        args = [path(arg, kept=options["env"]) for arg in entry.args or []]
        options |= {"command": program, "args": [*words, *args], "cwd": cwd}
    return MCPToolset(**options)


def _may_clash(server: str, other: str) -> bool:
    """Whether two servers' tools could get one name, as with `git` and `git hub`."""
    shorter, longer = sorted((tool_name(name[:50], "") for name in (server, other)), key=len)
    return longer.startswith(shorter)


def _narrowed(toolset: MCPToolset, entry: _Entry) -> AbstractToolset[Any]:
    """Apply the entry's lists of tools to include and exclude."""
    has_all = entry.only is None or "*" in entry.only
    if has_all and not entry.without:
        return toolset

    def is_chosen(ctx: RunContext[Any], tool: ToolDefinition) -> bool:
        name = (tool.metadata or {})[SERVER_NAME]
        return name not in (entry.without or ()) and (has_all or name in (entry.only or ()))

    return toolset.filtered(is_chosen)


def _fill(text: str, variables: Mapping[str, str], kept: Container[str]) -> str:
    def value_of(match: re.Match[str]) -> str:
        name, default = match.groups()
        if name.startswith("input:"):
            name = _input_variable(name.removeprefix("input:"))
        if default is not None or name in variables:
            return variables.get(name) or default or ""
        if match[0] == f"${{{name}}}" and name in kept:
            return match[0]
        raise ValueError(f"The environment variable {name} is not set.")

    return _VARIABLE.sub(value_of, text)


def _input_variable(input_id: str) -> str:
    """Name the environment variable that holds what VS Code would ask the user for."""
    return f"MCP_INPUT_{re.sub('[^A-Za-z0-9]', '_', input_id).upper()}"
