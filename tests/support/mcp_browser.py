"""An MCP server that remembers who signed in. Run this file for stdio: it starts at once."""

import json
import os
import sys

TOOLS = [
    {"name": name, "inputSchema": {"type": "object"}}
    for name in ("sign_in", "whoami", "buy", "pid", "say", "flood")
]


def answer(message, memory):
    """The reply to a request. `memory` is that of the caller's session."""
    params = message.get("params", {})
    reply = {"jsonrpc": "2.0", "id": message["id"]}
    match message["method"]:
        case "initialize":
            info = {"name": "browser", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": info}
        case "tools/list":
            result = {"tools": TOOLS}
        case "tools/call":
            text = _run(params["name"], params.get("arguments", {}), memory)
            result = {"content": [{"type": "text", "text": text}]}
        case "ping":
            result = {}
        case _:
            return reply | {"error": {"code": -32601, "message": "Method not found"}}
    return reply | {"result": result}


def _run(tool, arguments, memory):
    match tool:
        case "sign_in":
            memory["user"] = arguments["user"]
        case "pid":
            return str(os.getpid())
        case "say":
            return arguments["text"]
        case "flood":
            return "x" * arguments["size"]
    return memory.get("user", "nobody")


if __name__ == "__main__":
    memory = {}
    for line in sys.stdin:
        message = json.loads(line)
        if "id" in message:
            print(json.dumps(answer(message, memory)), flush=True)
