"""An MCP server over stdio whose one tool counts its calls in a file."""

import sys

from fastmcp import FastMCP

server = FastMCP("counter")


@server.tool
def ping() -> str:
    with open(sys.argv[1], "a") as file:
        file.write("x")
    return "pong"


server.run(show_banner=False, log_level="ERROR")
