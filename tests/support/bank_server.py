"""An MCP server that can die in the middle of a call. It keeps a log in the folder it is given.

bank_server.py FOLDER [http|sse PORT]
"""

import os
import sys
from pathlib import Path

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import ToolAnnotations

folder, *network = sys.argv[1:]
server = MCPServer("bank", log_level="CRITICAL")


def log(word):
    with Path(folder, "log").open("a") as file:
        print(word, file=file)
    if Path(folder, f"die-in-{word}").exists():
        Path(folder, f"die-in-{word}").unlink()
        os._exit(1)


@server.tool()
def pay() -> str:
    log("pay")
    return "paid"


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def balance() -> str:
    log("balance")
    return "rich"


@server.tool()
async def hang() -> str:
    log("hang")
    await anyio.sleep_forever()


@server.tool(name="who.am.i")
def whoami(ctx: Context) -> str:
    request = ctx.request_context.request
    return request.headers["authorization"] if request else os.environ.get("BANK_USER", "nobody")


Path(folder, "pid").write_text(str(os.getpid()))
log("start")
if network:
    server.run("sse" if network[0] == "sse" else "streamable-http", port=int(network[1]))
else:
    server.run()
