"""Which MCP servers a request may name. Nothing here dials anything but its own loopback server."""

import asyncio
import socket
from ipaddress import ip_address

import pytest

from orchestrator.core.problems import Problem
from orchestrator.safety.addresses import Reach, is_public
from tests.support.mcp_wire import call, hold, pool_with, wire_server

ALLOWED = ["https://tools.example/team/a", "http://crm.example:9000"]


def refused(settings, *url, **options):
    """The parameter at fault, or None. This does no I/O."""

    async def ask():
        async with pool_with(**settings) as pool:
            hold(pool, *url, **options)

    try:
        asyncio.run(ask())
    except Problem as problem:
        assert (problem.status, "hunter2" in problem.message) == (400, False)
        return problem.param.removeprefix("tools[0].")
    return None


@pytest.mark.parametrize(
    "url",
    [
        "https://tools.example/team/a",
        "https://TOOLS.example:443/team/a/mcp?key=1#part",
        "https://tools.example/team/b/../%61/mcp",
        "https://me:pw@tools.example/team/a/",
        "http://crm.example:9000/anything",
    ],
)
def test_a_url_under_an_allowed_prefix_is_accepted(url):
    assert refused({"allow_mcp": ALLOWED}, url, keyless=False) is None


@pytest.mark.parametrize(
    "url",
    [
        "https://tools.example/team/ab?key=hunter2",
        "https://tools.example/team",
        "http://tools.example/team/a",
        "https://tools.example:444/team/a",
        "https://tools.example.evil.example/team/a",
        "https://tools.example@evil.example/team/a",
        "https://tools.example\\@evil.example/team/a",
        "https://tools.example/team/a/../b",
        "https://tools.example/team/a/%2e%2E/b",
        "https://tools.example/team/a/..%2fb",
        "https://tools.example/team/a/..%5cb",
        "https://tools.example/team/a/%252e%252e/b",
        "https://tools.example/team/a/%25252e%25252e/b",
        "https://tools.example/team/a/..;/b",
        "https://tools.example/team/a/.\t./b",
        "https://tools.example/team/a/\ud800",
        "http://crm.example:90001/",
        "http://127.0.0.1:9000/mcp",
        "file:///mcp",
        "https://[",
        "tools.example/team/a",
    ],
)
def test_a_url_that_only_looks_allowed_is_refused(url):
    assert refused({"allow_mcp": ALLOWED}, url, keyless=False) == "server_url"


@pytest.mark.parametrize(
    ("url", "keyless", "public"),
    [
        ("http://localhost:1/mcp", True, False),
        ("http://127.0.0.2:1/mcp", True, False),
        ("http://[::1]:1/mcp", True, False),
        ("https://tools.example/mcp", True, True),
        ("http://tools.example/mcp", False, False),
        ("https://10.0.0.1/mcp", False, False),
        ("https://[::ffff:10.0.0.1]/mcp", False, False),
    ],
)
def test_loopback_needs_a_server_without_keys_and_public_needs_https(url, keyless, public):
    assert (refused({}, url) is None) == keyless
    assert (refused({"allow_public_mcp": True}, url, keyless=False) is None) == public
    assert refused({}, url, keyless=False) == "server_url"


def test_only_addresses_on_the_open_internet_are_public():
    inner = "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.0.1 172.16.0.1 192.168.0.1 192.0.0.192"
    inner += " 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00::1 fec0::1 ff0e::1 ::10.0.0.1"
    inner += " ::ffff:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001::1"
    assert [address for address in inner.split() if Reach.PUBLIC.allows(address)] == []
    assert all(is_public(ip_address(a)) for a in ("1.2.3.4", "2a00::1", "64:ff9b::1.2.3.4"))


async def test_a_name_is_judged_by_the_address_that_it_resolves_to(monkeypatch):
    resolve = socket.getaddrinfo
    async with wire_server() as wire:
        monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))
        url = wire.url.replace("127.0.0.1", "tools.example")
        async with pool_with(allow_mcp=[url]) as pool:
            server = hold(pool, url.replace("http:", "https:"))
            with pytest.raises(Problem, match="not one that this server may call"):
                await server.list_tools()
            assert (await call(server)).outcome == "not_run"
            assert (await call(hold(pool, url))).outcome == "ok"


def test_a_request_cannot_change_or_borrow_a_configured_server():
    config = {"url": "https://tools.example/mcp", "tenants": ["acme"]}
    shop = {"mcp_servers": {"shop": config}}
    assert refused(shop) is None
    assert refused(shop, "http://localhost:1/mcp") == "server_url"
    assert refused(shop, authorization="hunter2") == "authorization"
    assert refused(shop, headers={"a": "hunter2"}) == "headers"
    assert refused(shop, tenant="other") == refused({}) == "server_label"


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "a"},
        {"Transfer-Encoding": "chunked"},
        {"content-length": "1"},
        {"Mcp-Session-Id": "another's"},
        {"X-Original-URL": "/admin"},
        {"a": "hunter2\r\nHost: b"},
        {"a": "hunter2é"},
        {"a": "x" * 20_000},
        {"Bearer hunter2": "a"},
        {"": "a"},
        {str(n): "a" for n in range(65)},
    ],
)
def test_headers_that_would_change_the_request_are_refused(headers):
    assert refused({}, "http://localhost:1/mcp", headers=headers) == "headers"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"allow_mcp": ["tools.example"]}, "allow_mcp"),
        ({"mcp_servers": {"a": {}}}, "mcp_servers.a needs either"),
        ({"mcp_servers": {"a": {"url": "ftp://b"}}}, "mcp_servers.a.url"),
    ],
)
def test_a_faulty_config_is_refused_at_start_up(settings, named):
    with pytest.raises(Problem, match=named):
        pool_with(**settings)
