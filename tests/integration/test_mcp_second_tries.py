"""Trying another way to connect repeats no call, and stays within what the operator allows."""

import sys

import pytest
from aiohttp import web

from orchestrator.core.problems import Problem
from tests.support import mcp_scripted
from tests.support.mcp_scripted import http_handler
from tests.support.mcp_wire import call, hold, pool_with, serving


@pytest.mark.parametrize("status", [400, 404, 405])
@pytest.mark.parametrize("sse", [False, True])
async def test_a_refused_call_is_not_sent_on_the_other_transport(sse, status):
    inner = http_handler({}, sse=sse)
    calls = []

    async def handle(request):
        if b"tools/call" not in await request.read():
            return await inner(request)
        calls.append(request.path)
        return web.Response(status=status)

    async with serving(handle) as port, pool_with() as pool:
        returned = await call(hold(pool, f"http://127.0.0.1:{port}/"))
    assert (returned.outcome != "ok", len(calls)) == (True, 1)


@pytest.mark.parametrize("allowed", [["sse"], ["sse", "messages"]])
async def test_a_stream_cannot_name_an_endpoint_outside_the_allowed_prefixes(allowed):
    inner = http_handler({}, sse=True)
    paths = set()

    async def handle(request):
        paths.add(request.path.lstrip("/"))
        return await inner(request)

    async with serving(handle) as port:
        prefixes = [f"http://127.0.0.1:{port}/{path}" for path in allowed]
        async with pool_with(allow_mcp=prefixes) as pool:
            server = hold(pool, prefixes[0], keyless=False)
            if "messages" in allowed:
                assert len(await server.list_tools()) == 1
            else:
                with pytest.raises(Problem, match="--allow-mcp"):
                    await server.list_tools()
    assert paths == set(allowed)


DIES_ON_A_CALL = """
import json, runpy, sys
answer = runpy.run_path(sys.argv[1])["answer"]
for number, line in enumerate(sys.stdin):
    message = json.loads(line)
    if number == 0 and message["method"] != "initialize":
        sys.exit(1)
    if message["method"] == "tools/call":
        print("called", file=open(sys.argv[2], "a"), flush=True)
        sys.exit(1)
    if "id" in message:
        print(json.dumps(answer({}, message)), flush=True)
"""


async def test_a_program_that_dies_during_a_call_does_not_get_it_again(tmp_path):
    calls = tmp_path / "calls"
    args = ["-ISc", DIES_ON_A_CALL, mcp_scripted.__file__, str(calls)]
    async with pool_with(mcp_servers={"shop": {"command": sys.executable, "args": args}}) as pool:
        server = hold(pool)
        assert [(await call(server)).outcome for _ in range(2)] == ["unknown"] * 2
    assert calls.read_text().split() == ["called"] * 2
