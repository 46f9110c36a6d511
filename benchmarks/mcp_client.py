"""Client CPU for MCP calls: the SDK's transport on httpx2, the same on our connection, and ours.

Usage:  python benchmarks/mcp_client.py

It starts gateways/mcp_server.py. The SDK's two rows do less than ours: they bound no reply, and do
not tell a call that was not sent from one whose outcome is unknown.
"""

import asyncio
import socket
import statistics
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import httpx2
import uvloop
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from yarl import URL

from orchestrator.calls.mcp.http.sockets import McpSockets
from orchestrator.calls.mcp.pool import McpPool
from orchestrator.calls.provider import CallContext
from orchestrator.core.tools import McpTool
from orchestrator.safety.addresses import Reach
from orchestrator.settings import Settings

RUNS, CALLS, AT_ONCE, ROUNDS = 200, 5, 20, 7


class OurBody(httpx2.AsyncByteStream):
    def __init__(self, reply):
        self._reply = reply

    async def __aiter__(self):
        while chunk := await self._reply.read():
            yield chunk

    async def aclose(self):
        with self._reply:
            self._reply.let_end()


class OurConnection(httpx2.AsyncBaseTransport):
    def __init__(self, sockets, url):
        self._url = URL(url)
        self._host = sockets.host(self._url, Reach.LOOPBACK)

    async def handle_async_request(self, request):
        own = ("host", "content-length", "connection")
        headers = {name: value for name, value in request.headers.items() if name not in own}
        reply = await self._host.request(request.method, self._url, headers, await request.aread())
        read = ("content-type", "mcp-session-id")
        given = {name: value for name in read if (value := reply.header(name.encode()))}
        return httpx2.Response(reply.status, headers=given, stream=OurBody(reply))


@asynccontextmanager
async def on_sdk(url, http, shares_session):
    def session():
        transport = streamable_http_client(url, http_client=http)
        return Client(transport, mode="legacy", validate_tool_results=False)

    async def run():
        async with nullcontext(shared) if shared else session() as client:
            for _ in range(CALLS):
                assert not (await client.session.call_tool("echo", {"text": "hi"})).is_error

    async with session() if shares_session else nullcontext() as shared:
        yield run


@asynccontextmanager
async def on_ours(url, shares_session):
    config = {"url": url, "scope": "tenant" if shares_session else "session"}
    spec = McpTool(server_label="bench")

    async def run():
        server = pool.server(spec, "bench", keyless=True, param="tools[0]")
        await server.list_tools()
        for _ in range(CALLS):
            returned = await server.call("echo", {"text": "hi"}, CallContext("mcp_1", "bench"))
            assert returned.outcome == "ok"
        server.release()

    async with McpPool(Settings(mcp_servers={"bench": config})) as pool:
        yield run


async def cpu_per_run(way):
    """Closing the sessions counts too."""

    async def in_turn():
        for _ in range(RUNS // AT_ONCE):
            await run()

    start = time.process_time()
    async with way() as run:
        await asyncio.gather(*(in_turn() for _ in range(AT_ONCE)))
    return (time.process_time() - start) * 1000 / RUNS


async def main(url):
    sockets = McpSockets()
    async with (
        httpx2.AsyncClient(trust_env=False) as stock,
        httpx2.AsyncClient(trust_env=False, transport=OurConnection(sockets, url)) as mixed,
    ):
        ways = {
            "The SDK's transport, on httpx2": partial(on_sdk, url, stock),
            "The SDK's transport, on our connection": partial(on_sdk, url, mixed),
            "Our transport": partial(on_ours, url),
        }
        times = {(name, shares): [] for name in ways for shares in (False, True)}
        for _ in range(ROUNDS):
            for name, shares in times:
                times[name, shares].append(await cpu_per_run(partial(ways[name], shares)))
    await sockets.close()
    print(f"| ms of CPU for {CALLS} calls | A session for each run | One session |\n|---|---|---|")
    for name in ways:
        own, shared = (statistics.median(times[name, shares]) for shares in (False, True))
        print(f"| {name} | {own:.1f} | {shared:.1f} |")


@contextmanager
def echo_server():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = Path(__file__).parent / "gateways" / "mcp_server.py"
    with subprocess.Popen([sys.executable, program, "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            server.kill()


if __name__ == "__main__":
    with echo_server() as url:
        uvloop.run(main(url))
