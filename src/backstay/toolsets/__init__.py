"""Toolsets for SQL databases and MCP servers. Each is imported on first use, with its own extra."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from backstay.toolsets.mcp import MCPToolset, load_mcp_servers
    from backstay.toolsets.sql import SQLToolset

__all__ = ["MCPToolset", "SQLToolset", "load_mcp_servers"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'backstay.toolsets' has no attribute {name!r}")
        extra = "sql" if name == "SQLToolset" else "mcp"
        try:
            return getattr(import_module(f"backstay.toolsets.{extra}"), name)
        except ImportError as error:
            needs = f"{name} needs the {extra} extra: pip install 'backstay[{extra}]'"
            raise ImportError(needs) from error
