"""An MCP server written by hand, for replies that the SDK's server would never give."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web

from orchestrator.calls.mcp.pool import McpPool
from orchestrator.calls.provider import CallContext
from orchestrator.core.tools import McpTool
from orchestrator.settings import Settings


def reply(message, **result):
    return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})


def text_reply(message, text, **more):
    return reply(message, content=[{"type": "text", "text": text}], **more)


def error_reply(message, text, code=-32603, status=200):
    error = {"code": code, "message": text}
    return web.json_response({"jsonrpc": "2.0", "id": message["id"], "error": error}, status=status)


def tool(name, **more):
    return {"name": name, "inputSchema": {"type": "object"}, **more}


async def event_stream(request):
    stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await stream.prepare(request)
    return stream


@asynccontextmanager
async def serving(handler, host="127.0.0.1", tls=None):
    """Yields the port."""
    runner = web.ServerRunner(
        web.Server(handler, handler_cancellation=True, access_log=None), shutdown_timeout=0.1
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host, 0, ssl_context=tls).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


class Wire:
    """Speaks the 2025 protocol. `on` holds a handler for each method, and for GET."""

    def __init__(self):
        self.seen = []
        self.sessions = set()
        self.request = None
        self.url = None
        self.on = {
            "initialize": self._initialize,
            "ping": reply,
            "tools/list": lambda message: reply(message, tools=[tool("work")]),
            "tools/call": lambda message: text_reply(message, "done"),
            "GET": lambda _: web.Response(status=405),
        }

    def count(self, method):
        return sum(message["method"] == method for message in self.seen)

    def _initialize(self, message):
        info = {"name": "wire", "version": "1"}
        response = reply(message, protocolVersion="2025-11-25", capabilities={}, serverInfo=info)
        response.headers["mcp-session-id"] = session = str(len(self.seen))
        self.sessions.add(session)
        return response

    async def handle(self, request):
        message = json.loads(await request.read() or b"{}")
        method = message.setdefault("method", request.method)
        self.seen.append(message)
        self.request = request
        session = request.headers.get("mcp-session-id")
        if session and session not in self.sessions:
            return web.Response(status=404)
        if method == "DELETE":
            self.sessions.remove(session)
        if method not in self.on:
            return web.Response(status=400 if "id" in message else 202)
        response = self.on[method](message)
        return await response if asyncio.iscoroutine(response) else response


@asynccontextmanager
async def wire_server():
    wire = Wire()
    async with serving(wire.handle) as port:
        wire.url = f"http://127.0.0.1:{port}/mcp"
        yield wire


def pool_with(**settings):
    return McpPool(Settings(**settings))


def hold(pool, url=None, tenant="acme", keyless=True, **spec):
    spec = McpTool(server_label="shop", server_url=url, **spec)
    return pool.server(spec, tenant, keyless=keyless, param="tools[0]")


async def call(server, name="work", **arguments):
    return await server.call(name, arguments, CallContext("mcp_1", "acme", "00-trace"))


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)
