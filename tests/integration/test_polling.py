"""A paused connection that is read without being watched loses nothing, and never hangs."""

import asyncio
import socket

import pytest

from orchestrator.http_connection import HttpConnection

pytestmark = pytest.mark.anyio


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@pytest.fixture
async def paused():
    """A connection in the middle of a reply, and the server's end."""
    ours, theirs = socket.socketpair()
    loop = asyncio.get_running_loop()
    _, connection = await loop.create_connection(lambda: HttpConnection({}, set()), sock=ours)
    theirs.sendall(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
    await connection.send(b"GET / HTTP/1.1\r\n\r\n", b"", 20)
    theirs.recv(99)
    connection.pause()
    yield connection, theirs
    connection.close()
    theirs.close()


async def rest_of(connection):
    body = b""
    while data := await connection.read():
        body += data
    return body


@pytest.mark.parametrize(("waiting", "polled"), [(0, 0), (2, 0), (100, 93), (70_000, 69_993)])
async def test_the_rest_arrives_whatever_was_waiting_at_the_tick(paused, waiting, polled):
    connection, server = paused
    reply = chunk(b"x" * 80_000) + chunk(b"")
    server.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 18)
    server.sendall(reply[:waiting])
    assert connection.poll() == b"x" * polled
    server.sendall(reply[waiting:])
    assert await rest_of(connection) == b"x" * (80_000 - polled)


async def test_a_connection_that_was_closed_meanwhile_fails_its_reader(paused):
    connection, server = paused
    server.sendall(chunk(b"half"))
    server.close()
    assert [connection.poll(), connection.poll()] == [b"half", None]
    with pytest.raises(OSError, match="closed"):
        await connection.read()


async def test_a_reply_that_has_ended_is_left_to_the_reader(paused):
    connection, server = paused
    server.sendall(chunk(b"all") + chunk(b""))
    assert [connection.poll(), connection.poll()] == [b"all", None]
    assert await connection.read() == b""
