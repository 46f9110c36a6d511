"""An MCP server that says what a script, or a call's own arguments, tell it to.

Run as a program, with the script as JSON, it serves on its standard input and output.
"""

import json
import sys

DONE = {"result": {"content": [{"type": "text", "text": "done"}]}}
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "serverInfo": {"name": "scripted", "version": "1"},
}
PAGES = {"null": {"tools": [{"name": "work", "inputSchema": {"type": "object"}}]}}


def answer(script, message):
    if "id" not in message or "method" not in message:
        return None
    params = message.get("params") or {}
    arguments = params.get("arguments") or {}
    pages = script.get("pages", PAGES)
    cursor = json.dumps(params.get("cursor"))
    fields = {"error": {"code": -32601, "message": "Not found"}}
    match message["method"]:
        case "server/discover" if script.get("stateless"):
            fields = {"result": script.get("hello", HELLO) | {"supportedVersions": ["2026-07-28"]}}
        case "initialize" if not script.get("stateless"):
            fields = {"result": script.get("hello", HELLO)}
        case "tools/list" if cursor in pages:
            fields = {"result": pages[cursor]}
        case "tools/call":
            fields = arguments.get("fields", DONE)
    reply_id = str(message["id"]) if arguments.get("text_id") else message["id"]
    return {"jsonrpc": "2.0", "id": reply_id} | fields


def lines(script, message):
    reply = answer(script, message)
    return [*script.get("noise", []), json.dumps(reply)] if reply else []


def http_handler(script, sse):
    import asyncio  # here, so that the program starts quickly

    from aiohttp import web

    streams = []

    async def handle(request):
        if sse and request.path != "/messages":
            if request.method != "GET" and not script.get("streams_on_post"):
                return web.Response(status=405)
            stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await stream.prepare(request)
            streams.append(stream)
            await stream.write(b"event: endpoint\ndata: /messages?n=%d\n\n" % (len(streams) - 1))
            await asyncio.Event().wait()
        if request.method != "POST":
            return web.Response(status=405)
        events = "".join(f"data: {line}\n\n" for line in lines(script, await request.json()))
        if sse:
            await streams[int(request.query["n"])].write(events.encode())
        if sse or not events:
            return web.Response(status=202)
        return web.Response(text=events, content_type="text/event-stream")

    return handle


def serve(script):
    for number, line in enumerate(sys.stdin):
        message = json.loads(line)
        if number == 0 and "must_be_greeted" in script:
            with open(script["must_be_greeted"], "a") as starts:
                print(message["method"], file=starts)
            if message["method"] != "initialize":
                sys.exit(1)
        print(message.get("params", {}).get("arguments", {}).get("before", ""), end="")
        for each in lines(script, message):
            print(each, flush=True)


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
