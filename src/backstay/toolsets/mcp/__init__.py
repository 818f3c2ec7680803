from backstay.toolsets.mcp.config import load_mcp_servers
from backstay.toolsets.mcp.toolset import MCPToolset

__all__ = ["MCPToolset", "load_mcp_servers"]
