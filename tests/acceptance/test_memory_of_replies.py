"""An MCP server's replies count towards a process's memory while they arrive."""

import asyncio
import gc
import json
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from orchestrator.testing import CHATML, Reply
from tests.support.mcp_server import ToolServer
from tests.support.mcp_wire import Wire, serving, until
from tests.support.processes import ServerProcess
from tests.support.wire import call

pytestmark = pytest.mark.anyio
MB = 1_000_000


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="It reads Linux's peak.")
@pytest.mark.parametrize(
    ("responses", "settings", "most"),
    [
        (2, {"max_held_bytes": 100 * MB}, 330 * MB),
        pytest.param(10, {}, 1000 * MB, marks=pytest.mark.opt_in),
    ],
)
async def test_many_large_replies_at_once_are_cut_to_what_there_is_room_for(
    engine, sqlite_database, tmp_path, responses, settings, most
):
    width, megabyte = 24, b"x" * MB
    all_but_the_end, wire = asyncio.Barrier(responses * width), Wire()

    async def large_reply(message):
        stream = web.StreamResponse(headers={"content-type": "application/json"})
        await stream.prepare(wire.request)
        start = {"jsonrpc": "2.0", "id": message["id"]}
        start |= {"result": {"content": [{"type": "text", "text": ""}]}}
        await stream.write(json.dumps(start).removesuffix('"}]}}').encode())
        for _ in range(7):
            await stream.write(megabyte)
        await all_but_the_end.wait()
        await stream.write(b'"}]}}')
        return stream

    wire.on["tools/call"] = large_reply
    engine.respond(lambda b: Reply("Done." if "xxxx" in b["prompt"] else [call("work")] * width))
    settings = settings | {"engine": engine.url, "database": sqlite_database}
    with ServerProcess(tmp_path / "log", chat_template=CHATML, **settings) as server:
        async with serving(wire.handle) as port, aiohttp.ClientSession() as http:
            tool = {"type": "mcp", "server_label": "big", "require_approval": "never"}
            body = {"input": "Go", "tools": [tool | {"server_url": f"http://127.0.0.1:{port}/mcp"}]}
            url = f"{server.ready().url}/v1/responses"
            replies = await asyncio.gather(*(http.post(url, json=body) for _ in range(responses)))
            answers = [await reply.json() for reply in replies]
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) * 1024 < most
    outputs = [i["output"] for a in answers for i in a["output"] if i["type"] == "mcp_call"]
    assert len(outputs) == responses * width and all(o.startswith("xxxx") for o in outputs)


@pytest.mark.parametrize("how", ["sse", "application/json", "text/event-stream"])
async def test_a_reply_is_no_longer_counted_once_it_is_read_or_broken(serve, engine, how):
    async def broken_reply(_):
        stream = web.StreamResponse(headers={"content-type": how})
        await stream.prepare(request := wire.request)
        await stream.write(b"data: " * (how != "application/json") + b'{"a": "' + b"x" * MB)
        await asyncio.sleep(0.1)
        request.transport.close()
        return stream

    server, wire = serve(), Wire()
    wire.on["tools/call"] = broken_reply
    engine.says(call("big", size=MB) if how == "sse" else call("work"))
    engine.says("Done.")
    gc.disable()
    try:
        with ToolServer("sse") as tools:
            async with serving(wire.handle) as port:
                url = tools.url if how == "sse" else f"http://127.0.0.1:{port}/mcp"
                offered = [tools.spec | {"server_url": url}]
                await asyncio.to_thread(server.client.responses.create, input="Go", tools=offered)
                assert tools.calls or wire.count("tools/call")
                await until(lambda: server.services.capacity.bytes.used == 0)
    finally:
        gc.enable()
