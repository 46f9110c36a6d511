"""Tools whose names or arguments are unusual are still called, exactly as the model meant."""

import asyncio
import json
import re

import pytest

from tests.support.mcp_wire import reply, tool, wire_server
from tests.support.wire import prompt

NAMES = ["List Volumes", "files.read", "files_read", "files/read", "天気", "x" * 90]
SCHEMA = {
    "type": "object",
    "properties": {
        "query": {"type": "string"},
        "parent": {"type": ["string", "null"]},
        "limit": {"type": "integer"},
        "filter": {"type": "object", "properties": {"tag": {"type": "string"}}},
    },
    "required": ["query", "parent"],
    "additionalProperties": False,
}


@pytest.fixture
async def wire():
    async with wire_server() as wire:
        listed = [*map(tool, NAMES), tool("find", inputSchema=SCHEMA)]
        wire.on["tools/list"] = lambda message: reply(message, tools=listed)
        yield wire


async def respond(server, wire, **options):
    spec = {"type": "mcp", "server_label": "s", "server_url": wire.url, "require_approval": "never"}
    create = server.client.responses.create
    return await asyncio.to_thread(create, input="Go", tools=[spec], **options)


def sent(wire):
    return [message["params"] for message in wire.seen if message["method"] == "tools/call"]


async def test_a_tool_is_offered_under_a_safe_name_and_called_by_its_own(server, engine, wire):
    engine.says("Hello.")
    await respond(server, wire)
    shown = json.dumps(engine.requests[-1].get("tools", "")) + prompt(engine)
    offered = re.findall(r'"name": "([^"]+)"', shown)[: len(NAMES)]
    assert len(set(offered)) == len(NAMES)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in offered)
    assert (offered[0], offered[2]) == ("List_Volumes", "files_read")
    for name in [*offered, "files.read"]:
        engine.calls(name)
    engine.says("Done.")
    response = await respond(server, wire)
    assert [params["name"] for params in sent(wire)] == [*NAMES, "files.read"]
    assert [item.name for item in response.output if item.type == "mcp_call"][:-1] == NAMES


@pytest.mark.parametrize(
    ("more", "is_sent"),
    [
        ({"limit": None}, True),
        ({"filter": {"tag": None}}, True),
        ({"query": None}, False),
        ({"unknown": None}, False),
        ({"limit": None, "filter": 5}, False),
    ],
)
async def test_null_for_an_optional_argument_is_sent_as_it_is(server, engine, wire, more, is_sent):
    arguments = {"query": "a", "parent": None} | more
    engine.calls("find", **arguments)
    engine.says("Done.")
    await respond(server, wire)
    assert [params["arguments"] for params in sent(wire)] == [arguments] * is_sent
