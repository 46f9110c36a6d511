"""What we rely on in dependencies beyond their public interfaces. pyproject.toml caps each one.

If a test here fails after an upgrade, read the code that it names before raising the cap.
How the MCP SDK's session is freed is tested in tests/acceptance/test_mcp_state.py.
"""

import asyncio
import importlib
import inspect
import logging
import re
from unittest.mock import Mock

import pytest
import uvicorn
from jinja2.sandbox import ImmutableSandboxedEnvironment
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from uvicorn.server import ServerState

from orchestrator.calls.mcp.sdk_logs import SDK_LOGGERS
from orchestrator.prompting.template import _LOOP_FACTS, _SANDBOX
from orchestrator.safety.schema_validator import _KEYWORDS, Validator
from orchestrator.server.process import Server
from orchestrator.server.protocol import MAX_HEAD_BYTES, MAX_PIPELINED, BoundedHttp, BoundedSocket


@pytest.mark.parametrize("ours", [Server, BoundedHttp, BoundedSocket])
def test_uvicorn_has_each_method_that_we_override(ours):
    public = [name for name in vars(ours) if not name.startswith("_")]
    assert public
    for name in public:
        mine = getattr(ours, name)
        stock = getattr(ours.__base__, name)
        if stock.__module__.startswith("uvicorn."):  # the MCP SDK's server replaces `handle_exit`
            assert [*inspect.signature(mine).parameters] == [*inspect.signature(stock).parameters]
        assert inspect.iscoroutinefunction(mine) == inspect.iscoroutinefunction(stock)


def connected(protocol_type, app):
    config = uvicorn.Config(app, log_config=None, access_log=False, ws_ping_interval=None)
    transport = Mock(**{"get_extra_info.return_value": None, "is_closing.return_value": False})
    protocol = protocol_type(config, ServerState(), {})
    protocol.connection_made(transport)
    return protocol, transport


async def answers_nothing(scope, receive, send):
    pass


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\nx: " + b"a" * MAX_HEAD_BYTES,
        b"GET / HTTP/1.1\r\nhost: a\r\n\r\n" * (MAX_PIPELINED + 2),
    ],
    ids=["head", "pipeline"],
)
@pytest.mark.parametrize("protocol_type", [HttpToolsProtocol, BoundedHttp])
async def test_we_refuse_what_stock_uvicorn_would_hold(protocol_type, data):
    protocol, transport = connected(protocol_type, answers_nothing)
    protocol.data_received(data)
    assert transport.close.called == (protocol_type is BoundedHttp)
    while protocol.tasks:
        await asyncio.wait(protocol.tasks)


@pytest.mark.parametrize(
    ("request_line", "waits", "writes"),
    [
        (b"GET / HTTP/1.1", False, 1),
        (b"GET / HTTP/1.0", False, 1),
        (b"HEAD / HTTP/1.1", False, 1),
        (b"HEAD / HTTP/1.0", False, 1),
        (b"GET / HTTP/1.1", True, 2),
    ],
)
async def test_we_write_what_stock_uvicorn_does_and_hold_no_head_over_a_wait(
    request_line, waits, writes
):
    async def written_by(protocol_type):
        async def app(scope, receive, send):
            headers = [(b"content-length", b"2")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            if waits:
                await asyncio.sleep(0)
                assert transport.write.called
            await send({"type": "http.response.body", "body": b"Hi"})

        protocol, transport = connected(protocol_type, app)
        protocol.data_received(request_line + b"\r\nhost: a\r\n\r\n")
        await asyncio.wait(protocol.tasks)
        calls = [call for call in transport.method_calls if call[0] in ("write", "close")]
        return [call.args[0] if call.args else b"<closed>" for call in calls]

    ours = await written_by(BoundedHttp)
    assert b"".join(ours) == b"".join(await written_by(HttpToolsProtocol))
    assert len([each for each in ours if each != b"<closed>"]) == writes


async def test_uvicorn_hands_a_whole_websocket_message_over_through_the_method_that_we_hook():
    handed = []
    accepted = asyncio.Event()

    class Watched(WebSocketsSansIOProtocol):
        def send_receive_event_to_app(self):
            handed.append(self.scope["state"]["mark"])
            super().send_receive_event_to_app()

    async def app(scope, receive, send):
        scope["state"]["mark"] = "the app's"
        await send({"type": "websocket.accept"})
        accepted.set()
        while (await receive())["type"] != "websocket.disconnect":
            pass

    protocol, _ = connected(Watched, app)
    protocol.data_received(
        b"GET / HTTP/1.1\r\nhost: a\r\nupgrade: websocket\r\nconnection: upgrade\r\n"
        b"sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\nsec-websocket-version: 13\r\n\r\n"
    )
    await accepted.wait()
    protocol.data_received(b"\x01\x81\0\0\0\0a")  # the first of two frames
    assert handed == []
    protocol.data_received(b"\x80\x81\0\0\0\0b")
    assert handed == ["the app's"]
    assert protocol.close_sent is False
    protocol.connection_lost(None)
    await asyncio.gather(*protocol.tasks)


OTHERS = ["upper", "format", "index0", "key", "_key", "_iterator", "__class__"]


def expressions():
    yield from (f"text.{name}" for name in dir(str))
    yield from (f"text.{name}()" for name in dir(str))
    yield from (f"mapping.{name}" for name in [*dir(dict), "key", "_key", "missing"])
    yield from (f"mapping[{name!r}]" for name in [*dir(dict), "key", "_key", "missing", "'\"", 0])
    yield from (f"{owner}['{name}']" for owner in ["text", "loop", "space"] for name in OTHERS)
    yield from ["mapping.missing.key", "missing.key", "missing['key']", "mapping.key.real"]
    yield from ["{'a': mapping}.a.key", "[mapping][mapping.key - 1]['key']", "{'a': 1}.b"]
    yield from (f"loop.{name}" for name in [*_LOOP_FACTS, "_iterator", "__class__"])
    yield from (f"space.{name}" for name in ["key", "_key", "missing", "__class__"])
    yield from ["text.split('b', maxsplit=1)", "'{0.__class__}'.format(text)", "mapping.clear()"]


def test_our_shortcuts_give_what_jinjas_own_sandbox_gives():
    def outcome(sandbox, expression):
        source = (
            "{% set space = namespace(key=1, _key=2) %}{% for n in [1, 2] %}{% set local = n %}"
            "{% set x = " + expression + " %}{{ 'callable' if x is callable else x }},"
            "{{ x is defined }}{% endfor %}"
        )
        try:
            return sandbox.from_string(source).render(text="abc", mapping={"key": 1, "_key": 2})
        except Exception as error:
            return type(error), str(error)

    stock = ImmutableSandboxedEnvironment()
    assert outcome(stock, "text.upper()") == "ABC,True" * 2
    for expression in expressions():
        assert outcome(_SANDBOX, expression) == outcome(stock, expression), expression


def test_jsonschemas_keywords_ask_of_a_validator_only_what_ours_has():
    unused = {"$ref", "$dynamicRef", "patternProperties"}  # a graph has none of these
    sources = [inspect.getsource(_KEYWORDS[name]) for name in _KEYWORDS.keys() - unused]
    asked = set(re.findall(r"\bvalidator\.(\w+)", "".join(sources)))
    assert "descend" in asked
    assert asked <= set(dir(Validator))


def test_the_mcp_sdk_logs_under_the_names_that_we_redact():
    modules = ["mcp.client.session", "mcp.shared.jsonrpc_dispatcher"]
    loggers = [importlib.import_module(module).logger for module in modules]
    assert loggers == [logging.getLogger(name) for name in SDK_LOGGERS]
