"""A server of protocol 2025-06-18 with no SDK, which can answer as those of other languages do.

As a program it takes a file to log to. It has two pages of tools, and refuses a ping oddly.
With `--plan FILE` it lists the file's tools instead, and prints the file's noise before answers.
"""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAGES = {
    None: {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}], "nextCursor": "2"},
    "2": {
        "tools": [
            {
                "name": "look",
                "inputSchema": {"type": "object"},
                "annotations": {"readOnlyHint": True},
            }
        ]
    },
}


def reply(message, *, ping, has_tools=True, echoes=False):
    """A call is answered with its own `reply` argument. Else it is echoed, or left open."""
    params = message.get("params") or {}
    match message["method"]:
        case "initialize":
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools" if has_tools else "resources": {}},
                "serverInfo": {"name": "plain", "version": "1"},
            }
            found = {"result": result}
        case "ping":
            found = ping
        case "tools/list" if has_tools:
            found = {"result": PAGES[params.get("cursor")]}
        case "tools/call":
            echo = {"result": {"content": [{"type": "text", "text": f"ran {echoed(params)}"}]}}
            found = params["arguments"].get("reply", echo if echoes else None)
        case _:
            found = {"error": {"code": -32601, "message": "Method not found"}}
    return {"jsonrpc": "2.0", "id": message["id"], **found} if found and "id" in message else None


def echoed(params):
    return f"{params['name']} {json.dumps(params['arguments'])}"


def planned(folder, tools, noise=""):
    """The options of a program that lists these tools."""
    (plan := folder / f"plan-{len(list(folder.iterdir()))}").write_text(json.dumps([tools, noise]))
    return program(folder, "--plan", str(plan))


def program(folder, *options):
    return {"command": sys.executable, "args": ["-IS", __file__, str(folder / "log"), *options]}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        server = self.server
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        method = message["method"]
        server.authorization = self.headers["authorization"]
        if method == "initialize":
            server.session = f"session-{len(server.log)}"
        if method == server.forget_at:
            server.session = server.forget_at = None
        if self.headers["mcp-session-id"] not in (None, server.session):
            error = {"code": -32001, "message": "Session not found"}  # as TypeScript's SDK has it
            return self._send(404, {"jsonrpc": "2.0", "id": None, "error": error})
        server.log.append(method)
        if method in server.statuses:
            return self._send(server.statuses[method], None)
        answer = reply(message, ping={"result": {}})
        return self._send(200 if answer else 202, answer)

    def _send(self, status, content):
        data = json.dumps(content).encode() if content else b""
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        if self.server.session:
            self.send_header("mcp-session-id", self.server.session)
        self.end_headers()
        self.wfile.write(data)


@contextmanager
def served():
    """Over HTTP. It drops its session at the method `forget_at`, and fails those in `statuses`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/mcp"
        server.log, server.statuses, server.session, server.forget_at = [], {}, None, None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


if __name__ == "__main__":
    noise, is_planned = "", "--plan" in sys.argv
    if is_planned:
        with open(sys.argv[-1]) as plan:
            tools, noise = json.load(plan)
        PAGES = {None: {"tools": tools}}
    for line in sys.stdin:
        message = json.loads(line)
        with open(sys.argv[1], "a") as log:
            print(message["method"], file=log)
        refusal = {"error": {"code": -32603, "message": "What is a ping?"}}
        has_tools = "--no-tools" not in sys.argv
        if answer := reply(message, ping=refusal, has_tools=has_tools, echoes=is_planned):
            sys.stdout.buffer.write(noise.encode(errors="surrogateescape"))
            print(json.dumps(answer), flush=True)
