"""One odd part of a handshake, listing or result never costs the rest, on any transport."""

import base64
import json
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from orchestrator.core.problems import Problem
from tests.support import mcp_scripted
from tests.support.mcp_scripted import answer, http_handler
from tests.support.mcp_server import PNG
from tests.support.mcp_wire import call, hold, pool_with, reply, serving, tool, wire_server
from tests.support.pdf import pdf

WAYS = ["handshake", "stateless", "sse", "stdio"]
every_way = pytest.mark.parametrize("way", WAYS)


def encoded(data):
    return base64.b64encode(data).decode()


def text(value):
    return {"type": "text", "text": value}


def resource(**fields):
    return {"type": "resource", "resource": {"uri": "file:///a"} | fields}


PICTURE = encoded(PNG[:-12] + bytes(300) + PNG[-12:])
IMAGE = {"type": "image", "data": PICTURE, "mimeType": "image/png"}
SHOWN = [f"data:image/png;base64,{PICTURE}"]
OK = text("ok")


@asynccontextmanager
async def scripted(way, script=None, **settings):
    script = {"stateless": way == "stateless"} | (script or {})
    async with serving(http_handler(script, sse=way == "sse")) as port:
        config = {
            "url": f"http://127.0.0.1:{port}/",
            "transport": "sse" if way == "sse" else "http",
        }
        if way == "stdio":
            args = ["-IS", mcp_scripted.__file__, json.dumps(script)]
            config = {"command": sys.executable, "args": args}
        servers = {"shop": config | {"timeout_seconds": 20}}
        async with pool_with(mcp_servers=servers, **settings) as pool:
            yield hold(pool)


async def result_of(server, result):
    return await call(server, fields={"result": result})


RESULTS = [
    ({"content": [IMAGE], "structuredContent": {"content": [IMAGE]}}, "", SHOWN),
    (
        {"content": [IMAGE], "structuredContent": {"width": 3, "png": PICTURE}},
        '{"width":3,"png":"[as in the result\'s content]"}',
        SHOWN,
    ),
    ({"content": [text("1 found.")], "structuredContent": {"id": 7}}, '1 found.\n{"id":7}', []),
    ({"content": [text("3")], "structuredContent": {"errors": 3}}, '3\n{"errors":3}', []),
    ({"content": [text('{\n "a": 1}')], "structuredContent": {"a": 1}}, '{\n "a": 1}', []),
    ({"content": [text('Got: {"a": 1}')], "structuredContent": {"a": 1}}, 'Got: {"a": 1}', []),
    ({"content": [OK], "structuredContent": {"result": "ok"}}, "ok", []),
    ({"content": [text("1"), text("2")], "structuredContent": {"result": [1, 2]}}, "1\n2", []),
    ({"content": [{"type": "chart", "x": [1]}, OK]}, '{"type":"chart","x":[1]}\nok', []),
    (
        {"content": [None, "a", 5, {"text": "b"}, text(None), text({"c": 1})]},
        'a\n5\nb\n{"c":1}',
        [],
    ),
    ({"content": [OK | {"annotations": {"priority": 9}, "_meta": 1}], "_meta": []}, "ok", []),
    ({"content": "ok", "isError": "false", "resultType": None}, "ok", []),
    ({"content": OK}, "ok", []),
    ("ok", "ok", []),
    ([OK], "ok", []),
    (None, "", []),
    ({}, "", []),
    ({"toolResult": 4}, '{"toolResult":4}', []),
    ({"content": [{"type": "resource_link", "uri": "a b"}]}, "[a b](a b)", []),
    ({"content": [{"type": "resource", "resource": {"text": "ok"}}]}, "ok", []),
    ({"content": [{"type": "image", "data": PICTURE}]}, "", SHOWN),
    ({"content": [IMAGE | {"data": SHOWN[0], "mimeType": "image/jpeg"}]}, "", SHOWN),
    ({"content": [resource(blob=PICTURE, mimeType="application/octet-stream")]}, "", SHOWN),
    (
        {"content": [OK, IMAGE | {"data": PICTURE[:60]}, IMAGE]},
        "ok\n[An image was left out: it is damaged.]",
        SHOWN,
    ),
    ({"content": [resource(blob=encoded(b"a,b"))]}, "[The file 'file:///a':]\na,b", []),
    (
        {"content": [IMAGE | {"data": encoded(b"<svg/>"), "mimeType": "image/svg+xml"}]},
        "<svg/>",
        [],
    ),
    (
        {"content": [resource(blob=encoded(b"\0\1")), OK]},
        "[The file 'file:///a' was left out: only PDF, Word, HTML and text files can be read.]\nok",
        [],
    ),
]


@every_way
async def test_every_part_of_a_result_is_shown_once(way):
    async with scripted(way) as server:
        for result, output, images in RESULTS:
            got = await result_of(server, result)
            assert (got.outcome, got.result.output, got.result.images) == ("ok", output, images)


async def test_a_pdf_in_a_result_is_read_and_its_secrets_are_masked():
    block = resource(blob=encoded(pdf("Total 12 for a8f3k2m9x7q1")), mimeType="application/pdf")
    async with wire_server() as wire, pool_with() as pool:
        wire.on["tools/call"] = lambda message: reply(message, content=[block])
        returned = await call(hold(pool, wire.url, authorization="a8f3k2m9x7q1"))
    assert returned.result.output == "[The file 'file:///a':]\nTotal 12 for [redacted]"


async def test_an_image_too_large_to_read_does_not_come_back_as_text():
    image = IMAGE | {"data": "A" * 700_000}
    async with wire_server() as wire, pool_with(max_result_bytes=1000) as pool:
        result = {"content": [image], "structuredContent": {"content": [image]}}
        wire.on["tools/call"] = lambda message: reply(message, **result)
        returned = await call(hold(pool, wire.url))
    assert returned.result.output.strip().startswith("[Cut:")


@every_way
async def test_an_odd_envelope_is_read_for_what_it_says(way):
    async with scripted(way) as server:
        for fields in ({"error": None}, {"jsonrpc": "1.0"}, {"extra": 1}):
            returned = await call(server, fields={"result": {"content": [OK]}} | fields)
            assert returned.result.output == "ok"
        assert (await call(server, text_id=True)).result.output == "done"
        for error in ("no", {"message": "no"}, {"code": "7", "message": "no"}):
            returned = await call(server, fields={"result": None, "error": error})
            assert (returned.outcome, returned.result.error.message) == ("error", "no")
        sampling = {"resultType": "input_required", "inputRequests": {"a": {"method": "sample"}}}
        assert "neither a form nor" in (await result_of(server, sampling)).result.error.text
        assert (await result_of(server, {"resultType": "task"})).outcome == "unknown"
        assert (await call(server, fields={})).outcome == "unknown"


@every_way
async def test_what_is_no_message_is_skipped(way):
    noise = ["ping", "[DONE]", "7", '{"level": "info", "id": 3, "result": "?"}', '{"jsonrpc": 1}']
    async with scripted(way, {"noise": noise}) as server:
        assert [listed.name for listed in await server.list_tools()] == ["work"]
        for _ in range(3):
            assert (await call(server)).result.output == "done"


async def test_a_reply_after_text_without_a_newline_is_found():
    async with scripted("stdio") as server:
        assert (await call(server, before="Working...")).result.output == "done"


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        ("data: %s\n\n", "application/json"),
        (": hello\n\nevent: response\ndata: %s\n\n", "text/plain"),
        ("data: %s", "text/event-stream"),
        ("%s", "text/event-stream"),
        ("\ufeff%s", "text/html"),
        ("[%s]", "application/json"),
    ],
)
async def test_a_body_is_read_as_what_it_is(body, content_type):
    def respond(message):
        return web.Response(text=body % json.dumps(answer({}, message)), content_type=content_type)

    async with wire_server() as wire, pool_with() as pool:
        wire.on |= dict.fromkeys(["initialize", "tools/list", "tools/call"], respond)
        server = hold(pool, wire.url)
        assert len(await server.list_tools()) == 1
        assert (await call(server)).result.output == "done"


@every_way
async def test_odd_tools_and_cursors_cost_only_themselves(way):
    schema = {"properties": {"a": {"type": "string"}}, "required": "a"}
    deep = json.loads('{"not":' * 120 + "{}" + "}" * 120)
    first = [
        None,
        {"description": "No name."},
        {"name": 5},
        tool("a", description=7, annotations=[], icons="x"),
        tool("a", description="Another."),
        tool("large", inputSchema={"title": "x" * 2000}),
        tool("deep", inputSchema=deep),
        tool("b", inputSchema={"required": [1, None]}),
    ]
    pages = {
        "null": {"tools": first, "nextCursor": 2, "ttlMs": "soon"},
        "2": {"tools": None, "nextCursor": "last"},
        '"last"': {"tools": [tool("c", inputSchema=json.dumps(schema))], "nextCursor": "last"},
    }
    async with scripted(way, {"pages": pages}, max_schema_bytes=1500) as server:
        tools = await server.list_tools()
    assert [listed.name for listed in tools] == ["a", "b", "c"]
    assert tools[2].input_schema == schema | {"type": "object", "required": ["a"]}
    said = ["usable name", "different tools as 'a'", "'large' is larger", "'deep' is nested"]
    assert all(part in warning for part, warning in zip(said, server.warnings, strict=True))


@pytest.mark.parametrize(
    ("pages", "names", "warning"),
    [
        ({"null": {"tools": [tool("a")], "nextCursor": "gone"}}, ["a"], "may be missing"),
        ({}, [], "offers no tools"),
    ],
)
async def test_a_page_that_is_refused_is_a_warning(pages, names, warning):
    async with scripted("handshake", {"pages": pages}) as server:
        assert [listed.name for listed in await server.list_tools()] == names
    assert warning in server.warnings[0]


@every_way
@pytest.mark.parametrize(
    "hello",
    [
        {},
        {"protocolVersion": "2025-09-01", "capabilities": None, "serverInfo": {"name": "x"}},
        {"protocolVersion": 1, "capabilities": {"tools": True, "logging": []}, "instructions": 5},
    ],
)
async def test_an_odd_handshake_is_enough(way, hello):
    async with scripted(way, {"hello": hello}) as server:
        assert (await call(server)).result.output == "done"


async def test_a_server_is_addressed_in_the_version_that_it_named():
    async with wire_server() as wire, pool_with() as pool:
        wire.on["initialize"] = lambda message: reply(message, protocolVersion="2025-09-01")
        await call(hold(pool, wire.url))
        assert wire.request.headers["mcp-protocol-version"] == "2025-09-01"


async def test_a_program_that_exits_unless_greeted_is_started_again(tmp_path):
    starts = tmp_path / "starts"
    async with scripted("stdio", {"must_be_greeted": str(starts)}) as server:
        assert len(await server.list_tools()) == 1
        assert (await call(server)).result.output == "done"
    assert starts.read_text().split() == ["server/discover", "initialize"]


@pytest.mark.parametrize("path", ["sse", "events"])
@pytest.mark.parametrize("streams_on_post", [False, True])
async def test_a_request_may_name_a_server_of_the_older_transport(path, streams_on_post):
    handler = http_handler({"streams_on_post": streams_on_post}, sse=True)
    async with serving(handler) as port, pool_with() as pool:
        for _ in range(2):
            server = hold(pool, f"http://127.0.0.1:{port}/{path}")
            assert len(await server.list_tools()) == 1
            assert (await call(server)).result.output == "done"


async def test_a_server_that_has_moved_on_from_the_older_transport_is_reached():
    async with wire_server() as wire:
        config = {"url": wire.url, "transport": "sse"}
        async with pool_with(mcp_servers={"shop": config}) as pool:
            assert (await call(hold(pool))).result.output == "done"


async def test_a_wrong_address_keeps_its_own_error():
    async with wire_server() as wire, pool_with() as pool:
        wire.on["initialize"] = lambda _: web.Response(status=404)
        with pytest.raises(Problem, match="HTTP 404"):
            await hold(pool, wire.url).list_tools()
