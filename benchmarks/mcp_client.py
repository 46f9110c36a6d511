"""Client CPU for one MCP call: the SDK on its own HTTP transport, and through our pool.

Usage:  start any MCP server with a tool `echo(text)`, such as gateways/mcp_server.py, then
        python benchmarks/mcp_client.py http://127.0.0.1:18401/mcp
"""

import asyncio
import statistics
import sys
import time

import uvloop
from mcp import Client

from orchestrator.calls.mcp.pool import McpPool
from orchestrator.calls.provider import CallContext
from orchestrator.core.tools import McpTool
from orchestrator.settings import Settings

RUNS, CALLS, ROUNDS = 100, 5, 5


async def cpu_per_call(run, at_once):
    async def in_turn():
        for _ in range(RUNS // at_once):
            await run()

    start = time.process_time()
    await asyncio.gather(*(in_turn() for _ in range(at_once)))
    return (time.process_time() - start) * 1000 / (RUNS * CALLS)


async def main(url):
    spec = McpTool(server_label="bench", server_url=url)
    async with Client(url, validate_tool_results=False) as client, McpPool(Settings()) as pool:

        async def stock():
            for _ in range(CALLS):
                assert not (await client.call_tool("echo", {"text": "hi"})).is_error

        async def pooled():
            server = pool.server(spec, "bench", keyless=True, param="tools[0]")
            await server.list_tools()
            for _ in range(CALLS):
                returned = await server.call("echo", {"text": "hi"}, CallContext("mcp_1", "bench"))
                assert returned.outcome == "ok"
            server.release()

        for at_once in (1, 20):
            rounds = [
                (await cpu_per_call(stock, at_once), await cpu_per_call(pooled, at_once))
                for _ in range(ROUNDS)
            ]
            before, after = map(statistics.median, zip(*rounds, strict=True))
            print(f"{at_once:2} at once: SDK's transport {before:.2f} ms, pool {after:.2f} ms")


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
