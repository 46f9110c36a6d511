"""An MCP server on standard input and output. Its one tool lists all that it has been sent."""

import json
import sys

from mcp_scripted import answer

SCHEMA = {"type": "object", "properties": {"cell": {"type": "string"}}, "required": ["cell"]}
TOOLS = {"pages": {"null": {"tools": [{"name": "run_cell", "inputSchema": SCHEMA}]}}}

if __name__ == "__main__":
    cells = []
    for line in sys.stdin:
        message = json.loads(line)
        reply = answer(TOOLS, message)
        if message.get("method") == "tools/call":
            cells.append(message["params"]["arguments"]["cell"])
            reply["result"] = {"content": [{"type": "text", "text": ";".join(cells)}]}
        if reply:
            print(json.dumps(reply), flush=True)
