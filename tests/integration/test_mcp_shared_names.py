"""A tool that two servers offer gets a name that every engine takes, whatever their labels."""

import re

import pytest
from msgspec.structs import replace

from orchestrator.core.request import Request
from orchestrator.core.toolbox import Toolbox
from orchestrator.core.tools import McpTool
from tests.support.mcp_wire import pool_with, reply, tool, wire_server

NAMES = ["read", "x" * 63 + "a", "x" * 63 + "b"]


@pytest.mark.parametrize("labels", [("a", "b"), ("l" * 62 + "1", "l" * 62 + "2"), ("店", "倉")])
async def test_a_label_and_a_shared_name_fit_together(labels):
    async with wire_server() as wire:
        wire.on["tools/list"] = lambda message: reply(message, tools=list(map(tool, NAMES)))
        async with pool_with(mcp_servers={label: {"url": wire.url} for label in labels}) as pool:
            listed = {}
            for label in labels:
                server = pool.server(McpTool(server_label=label), "acme", keyless=True, param="t")
                listed[label] = await server.list_tools()
    tools = Toolbox(Request(), [], listed).tools
    assert [each.own_name for each in tools] == NAMES * 2
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", each.name) for each in tools)
    # A log that holds no short name must give the prompt that it was written with.
    older = {label: [replace(each, shared_as=None) for each in listed[label]] for label in labels}
    assert Toolbox(Request(), [], older).tools[1].name == f"{labels[0]}__{NAMES[1]}"
