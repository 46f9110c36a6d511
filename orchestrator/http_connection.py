"""A kept-alive HTTP/1.1 connection to an engine or an MCP server, on httptools' parser.

An engine sends each token as an HTTP chunk of its own. A general client runs Python for every
chunk, which would be a third of all that a token costs us. Here the parser appends them to a list.

How this works. The event loop calls `data_received`, which feeds the parser and wakes the one task
that waits in `send` or `read`. A failure is kept, and raised only once all that came before it has
been read. A reply is complete when the parser says so or, if it declared no length, when the server
closes. One timer serves every wait, so that a read costs no timer of its own.
"""

from __future__ import annotations

import asyncio
import os
import ssl
from collections.abc import Callable, Iterator
from typing import cast

import anyio
import httptools

_IDLE_SECONDS = 4  # uvicorn, Node and llama.cpp close an idle connection after 5
_LINGER_SECONDS = 1  # the end of a body may follow its last event: waiting saves the connection
_UNREAD_BYTES = 1 << 20
_POLL_BYTES = 64 * 1024

OutgoingBody = bytes | Callable[[], Iterator[bytes]]  # whole, or what makes its pieces


class Silence(TimeoutError):
    """The server said nothing for as long as we wait."""


class ProxyFault(OSError):
    """The proxy could not be reached, as `__cause__` says, or refused a tunnel with `status`."""

    def __init__(self, status: int = 0) -> None:
        self.status = status


class HttpConnection(asyncio.Protocol):
    """One exchange at a time: `send`, `read` until it gives b"", then `release`."""

    def __init__(self, idle: dict[HttpConnection, None], alive: set[HttpConnection]) -> None:
        self.status = 0
        self.retry_after = ""
        self.location = ""  # of the last redirect
        self.is_page = False  # is this reply HTML?
        self.heard = False  # has any byte of this reply come?
        self.has_length = False  # if not, a cut reply looks just like a whole one
        self._idle = idle
        self._alive = alive
        self._loop = asyncio.get_running_loop()
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self._parser = httptools.HttpResponseParser(self)
        self._unread = 0
        self.complete = self._reusable = self._released = False
        self._fault: OSError | None = None
        self._patience = 0.0
        self._congested = False
        self._paused = False
        self._waiter: asyncio.Future[None] | None = None
        # One timer serves every wait, and is moved only when a deadline comes before it.
        self._deadline: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        secured = await self._loop.start_tls(self._transport, self, context, server_hostname=host)
        if secured is None:
            raise OSError(0, "it closed the connection")
        self._transport: asyncio.Transport = secured

    async def tunnel(self, head: bytes, patience: float) -> None:
        """Send a CONNECT. From then on the connection is one to the server."""
        await self.send(head, b"", patience)
        if self.status >= 300:
            raise ProxyFault(self.status)
        if self._fault:
            raise self._fault
        # The parser would take all that follows for the body of the proxy's reply.
        self._parser = httptools.HttpResponseParser(self)
        self.status = 0
        self.complete = False

    async def send(self, head: bytes, body: OutgoingBody, patience: float) -> None:
        """Return once the reply's head is here. Every wait ends after `patience` seconds."""
        self.status = 0
        self.retry_after = ""
        self._patience = patience
        self.heard = self.has_length = self.is_page = self.complete = self._released = False
        if isinstance(body, bytes):
            self._transport.write(
                head + body
            )  # not writelines: asyncio may never drain an empty part
        else:
            self._transport.write(head)
            await self._send_pieces(body())
        while not self.status:
            await self._wait()

    async def _send_pieces(self, pieces: Iterator[bytes]) -> None:
        for piece in pieces:
            await anyio.lowlevel.checkpoint()
            while self._congested and not self.status:
                await self._wait()
            if self.status:  # it has refused early, and would take the next request for the rest
                self._reusable = False
                return
            if self._fault:
                raise self._fault
            self._transport.write(piece)

    async def read(self) -> bytes:
        """All of the body that has arrived. Raises OSError if the connection fails first."""
        while not self._body and not self.complete:
            await self._wait()
        return self._take_body()

    def pause(self) -> None:
        """Leave what arrives in the kernel, until a `read` has to wait for it."""
        # The socket is paused, and never TLS. Paused TLS goes on reading into a buffer of its own,
        # which uvloop throws away if the engine closes without close_notify.
        if not self.complete and not self._fault:
            self._paused = True
            self._socket.pause_reading()

    def poll(self) -> bytes | None:
        """What has arrived since a `pause`, which goes on. None if only a `read` can tell.

        It is read past the event loop, which would take two more system calls to watch the socket.
        """
        if self._transport is not self._socket or os.name != "posix":
            return None
        while not self.complete and not self._socket.is_closing():
            try:
                data = os.read(self._descriptor, _POLL_BYTES)
            except BlockingIOError:
                return self._take_body()
            except OSError as error:
                self.close(error)
                break
            if not data:  # the event loop will find the same, and report it
                break
            self.data_received(data)
            if len(data) < _POLL_BYTES or self._unread > _UNREAD_BYTES:
                return self._take_body()
        return self._take_body() or None

    def _take_body(self) -> bytes:
        data = b"".join(self._body)
        if data:
            self._body.clear()
            self._unread = 0
        return data

    def _resume(self) -> None:
        if self._paused:
            self._paused = False
            self._socket.resume_reading()

    def release(self, *, linger: bool = False) -> None:
        """Closing a connection whose reply is unfinished is what aborts a generation."""
        self._released = True
        self._body.clear()
        if self._fault or not self._reusable or not (self.complete or linger):
            return self.close()
        self._resume()
        self._unread = 0
        if self.complete:
            self._idle[self] = None
        self._expect_within(_IDLE_SECONDS if self.complete else _LINGER_SECONDS)

    def close(self, fault: OSError | None = None) -> None:
        self._fault = self._fault or fault or ConnectionAbortedError()
        self._idle.pop(self, None)
        self._alive.discard(self)
        if self._timer:
            self._timer.cancel()
        self._transport.abort()
        self._wake()

    async def _wait(self) -> None:
        if self._fault:
            raise self._fault
        self._resume()
        self._expect_within(self._patience)
        self._waiter = self._loop.create_future()
        try:
            await self._waiter
        finally:
            self._deadline = None

    def _wake(self) -> None:
        waiter = self._waiter
        self._waiter = None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def _expect_within(self, seconds: float) -> None:
        self._deadline = deadline = self._loop.time() + seconds
        if self._timer is None or deadline < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(deadline, self._check)
            self._timer_at = deadline

    def _check(self) -> None:
        self._timer = None
        if self._deadline is None:
            return
        if self._deadline > self._timer_at:
            self._expect_within(self._deadline - self._loop.time())
        else:
            self.close(Silence())

    # Called by the transport and the parser.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._transport = self._socket  # until TLS is put on top
        self._descriptor = transport.get_extra_info("socket").fileno()
        self._alive.add(self)

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self._wake()

    def data_received(self, data: bytes) -> None:
        if self.complete:  # nothing was asked
            return self.close()
        self.heard = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.close(OSError(0, "the reply is not HTTP"))
        if self._released:
            self._body.clear()
            if self.complete:
                self.release()
            return
        self._unread += len(data)
        if self._unread > _UNREAD_BYTES:
            if not self._body:  # the parser gathers a header for as long as it goes on
                return self.close(OSError(0, "its headers are too long"))
            self.pause()
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        closed_by_server = error is None and self._fault is None
        if self.status and not self.has_length and closed_by_server:
            self.complete = True
        self.close(error if isinstance(error, OSError) else OSError(0, "it closed the connection"))

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-length":
            self.has_length = True
        elif name == b"transfer-encoding":
            self.has_length = b"chunked" in value.lower()
        elif name == b"retry-after":
            self.retry_after = value.decode("latin-1")
        elif name == b"content-type":
            self.is_page = value.startswith(b"text/html")
        elif name == b"location":
            self.location = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:
            self.status = status
            self._reusable = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)
