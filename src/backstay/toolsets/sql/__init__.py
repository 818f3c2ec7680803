from backstay.toolsets.sql.toolset import SQLToolset

__all__ = ["SQLToolset"]
