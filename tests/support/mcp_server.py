"""A real MCP server for tests: `with ToolServer() as tools`, or run this file for stdio."""

import asyncio
import base64
import logging
import socket
import threading
import time

import anyio
import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)


class Shop(MCPServer):
    def __init__(self, calls, release):
        root = logging.getLogger()
        level, handlers = root.level, list(root.handlers)
        super().__init__("shop")
        root.level, root.handlers = level, handlers  # the SDK sets up logging for the process
        self._calls = calls
        tool = self.tool(structured_output=False)

        @self.tool(structured_output=False, annotations=ToolAnnotations(read_only_hint=True))
        async def echo(text: str):
            """Return the text."""
            return text

        @tool
        async def add(a: int, b: int):
            """Add two numbers."""
            return str(a + b)

        @tool
        async def pay(amount: int):
            """Pay an amount."""
            return f"paid {amount}"

        @tool
        async def ping():
            """Answer pong."""
            return "pong"

        @tool
        async def fail():
            """Always fail."""
            raise ToolError("out of stock")

        @tool
        async def wait():
            """Wait until released."""
            while not release.is_set():
                await anyio.sleep(0.005)
            return "released"

        @tool
        async def big(size: int):
            """Return so many bytes."""
            return "x" * size

        @tool
        async def picture():
            """Return an image."""
            return Image(data=PNG, format="png")

    async def call_tool(self, name, arguments, *args, **kwargs):
        self._calls.append((name, arguments))
        return await super().call_tool(name, arguments, *args, **kwargs)


class ToolServer:
    """The shop on loopback, in a thread of its own.

    `transport` is "http", "session" (HTTP with the handshake of 2025 only) or "sse".
    """

    def __init__(self, transport="http", port=0, **http_options):
        self.calls = []
        self.headers = {}
        self.release = threading.Event()
        self.shop = Shop(self.calls, self.release)
        self.port = port
        self._transport = transport
        self._http_options = http_options

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/{'sse' if self._transport == 'sse' else 'mcp'}"

    @property
    def spec(self):
        return {
            "type": "mcp",
            "server_label": "shop",
            "server_url": self.url,
            "require_approval": "never",
        }

    def reset(self):
        """Let waiting calls end, and forget what was seen."""
        self.release.set()
        if any(name == "wait" for name, _ in self.calls):
            time.sleep(0.02)
        self.release.clear()
        self.calls.clear()
        self.headers = {}

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", self.port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        sse = self._transport == "sse"
        self._app = (
            self.shop.sse_app() if sse else self.shop.streamable_http_app(**self._http_options)
        )
        config = uvicorn.Config(
            self._serve, interface="asgi3", log_config=None, access_log=False, ws="none"
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=asyncio.run, args=[self._run(listener)], daemon=True)
        self._thread.start()
        while not self._server.started:
            assert self._thread.is_alive(), "the MCP server did not start"
            time.sleep(0.005)
        return self

    def __exit__(self, *_):
        """Stop as a killed process would: open connections are cut."""
        self._loop.call_soon_threadsafe(self._stop)
        self._thread.join(10)

    def _stop(self):
        for listener in self._server.servers:
            listener.close()
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        self._server.config.timeout_graceful_shutdown = 0.2
        self._server.should_exit = True

    async def _run(self, listener):
        self._loop = asyncio.get_running_loop()
        await self._server.serve([listener])

    async def _serve(self, scope, receive, send):
        if scope["type"] == "http":
            self.headers = {name.decode(): value.decode() for name, value in scope["headers"]}
            if self._transport == "session" and self.headers.get("mcp-method"):
                await send({"type": "http.response.start", "status": 400, "headers": []})
                return await send({"type": "http.response.body"})
        await self._app(scope, receive, send)


if __name__ == "__main__":
    Shop([], threading.Event()).run()
