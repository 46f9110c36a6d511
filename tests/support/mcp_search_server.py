"""An MCP server on standard input and output, whose one tool searches and counts its calls."""

import json
import os
import sys

from mcp_scripted import answer

PROPERTIES = {"lang": {"type": "string"}, "terms": {"type": "string"}}
TOOL = {
    "name": "find_pages",
    "inputSchema": {"type": "object", "properties": PROPERTIES, "required": ["terms"]},
}


def found(terms, count):
    if terms == "fail":
        why = f"No route to {os.environ['SEARCH_URL']}/search (search.internal, 192.0.2.7:80)."
        return {"isError": True, "content": [{"type": "text", "text": why}]}
    hosts = ("wasps.example", "bees.example")
    hits = [{"link": f"https://{host}/{count}?q={terms}", "title": host} for host in hosts]
    return {"content": [{"type": "text", "text": "2 hits"}], "structuredContent": {"hits": hits}}


if __name__ == "__main__":
    calls = 0
    for line in sys.stdin:
        message = json.loads(line)
        reply = answer({"pages": {"null": {"tools": [TOOL]}}}, message)
        if message.get("method") == "tools/call":
            calls += 1
            reply["result"] = found(message["params"]["arguments"]["terms"], calls)
        if reply:
            print(json.dumps(reply), flush=True)
