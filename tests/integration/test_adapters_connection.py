"""The HTTP under the adapters, against servers that write exact bytes."""

import asyncio
import ssl
from contextlib import asynccontextmanager

import pytest
import trustme

from orchestrator.engine import EngineError, EngineUnavailable
from orchestrator_adapters.client import Client

SIZED = b'HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\n{"a": 1}'
CHUNKED = (
    b'HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\n{"a\r\n5\r\n": 1}\r\n0\r\n\r\n'
)
UNTIL_CLOSED = b'HTTP/1.0 200 OK\r\n\r\n{"a": 1}'


@asynccontextmanager
async def answering(reply, *, replies_each=1000, step=1 << 30, tls=None, timeout=5):
    """Yields a client, and for each connection the heads of its requests."""
    connections = []

    async def serve(reader, writer):
        connections.append(heads := [])
        try:
            while True:
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                if len(heads) > replies_each:
                    break
                for start in range(0, len(reply), step):
                    writer.write(reply[start : start + step])
                    await asyncio.sleep(0)
                if reply is UNTIL_CLOSED:
                    break
        except (asyncio.IncompleteReadError, OSError):
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        client = Client(f"{'https' if tls else 'http'}://{address}/a b/v1?k=é", None, timeout)
        try:
            yield client, connections
        finally:
            await client.close()


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(
    ("reply", "opened"),
    [(SIZED, 1), (CHUNKED, 1), (b"HTTP/1.1 103 Early Hints\r\n\r\n" + SIZED, 1), (UNTIL_CLOSED, 2)],
)
async def test_every_framing_is_read_and_a_connection_is_kept_if_it_can_be(reply, opened, step):
    async with answering(reply, step=step) as (client, connections):
        assert [await client.fetch("/v1/x", dict) for _ in range(2)] == [{"a": 1}] * 2
    assert len(connections) == opened
    assert connections[0][0].startswith(b"GET /a%20b/v1/x?k=%C3%A9 HTTP/1.1\r\nHost: 127.0.0.1:")


async def test_a_body_larger_than_the_buffer_arrives_whole():
    body = b'"%b"' % (b"x" * 5_000_000)
    reply = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    async with answering(reply) as (client, connections):
        assert [len(await client.fetch("/", str)) for _ in range(2)] == [5_000_000] * 2
    assert len(connections) == 1


async def test_only_a_request_on_a_reused_connection_is_sent_again():
    async with answering(SIZED, replies_each=1) as (client, connections):
        assert [await client.fetch("/", dict) for _ in range(2)] == [{"a": 1}] * 2
    assert list(map(len, connections)) == [2, 1]
    async with answering(SIZED, replies_each=0) as (client, connections):
        with pytest.raises(EngineUnavailable, match="closed the connection"):
            await client.fetch("/", dict)
    assert len(connections) == 1


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (b"SSH-2.0-x\r\n", "engine_unavailable"),
        (b"", "engine_timeout"),
        (SIZED[:-1], "engine_timeout"),
    ],
)
async def test_a_reply_that_is_not_http_or_never_ends_is_an_error(reply, code):
    async with answering(reply, timeout=0.2) as (client, _):
        with pytest.raises(EngineError) as raised:
            await client.fetch("/", dict)
    assert raised.value.code == code


async def test_https_needs_a_certificate_that_is_trusted(monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    async with answering(SIZED, tls=tls) as (client, _):
        with pytest.raises(EngineUnavailable, match="certificate"):
            await client.fetch("/", dict)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with answering(CHUNKED, tls=tls) as (client, _):
        assert await client.fetch("/", dict) == {"a": 1}
