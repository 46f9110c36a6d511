"""Sending a response to an HTTP client, whole or as a stream, for any API's view of it."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Any, Protocol

from starlette.types import Receive, Scope, Send

from orchestrator.api.access import check_not_revoked
from orchestrator.api.endpoint import CALLER, encode, send_last
from orchestrator.api.streaming import send_piece, until_disconnect
from orchestrator.concurrency.waiting import Work, until_first_ends
from orchestrator.core.changes import Change, Concluded
from orchestrator.core.problems import Problem
from orchestrator.memory.budget import is_large
from orchestrator.memory.large_json import LateJson, json_pieces
from orchestrator.runtime.feed import Feed, LiveFeed, opening, outcome

CLOSED = "orchestrator.closed"  # in a request's state, under `serve`: its connection has closed
OUTLET = "orchestrator.outlet"  # likewise: its connection's `Outlet`
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class View(Protocol):
    def frames(self, changes: list[Change]) -> list[bytes]:
        """The server-sent events for the next changes."""

    def broken(self, problem: Problem) -> bytes:
        """The last frame of a stream that cannot go on."""

    def whole(self) -> Any:
        """The body for a response that has ended. May raise a Problem."""


class Outlet(Protocol):
    """A way to write a stream's next piece without awaiting, once ASGI has sent the first."""

    def has_room(self) -> bool: ...

    def write(self, piece: bytes) -> None: ...


class Reply:
    """An ASGI app. `eager` opens the stream at once, for a response that already exists.

    `late` is what the view encodes with, if its frames may be large.
    """

    def __init__(
        self,
        feed: Feed,
        view: View,
        *,
        stream: bool,
        eager: bool = False,
        late: LateJson | None = None,
    ) -> None:
        self._feed = feed
        self._view = view
        self._stream = stream
        self._eager = eager
        self._late = late
        self._body: bytes | None = None  # encoded while the end is being committed
        self.headers = [(b"x-request-id", feed.state.id.encode())]
        ignored = feed.state.request.extensions.ignored
        if ignored:
            self.headers.append((b"x-ignored-fields", ", ".join(ignored).encode()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope.get("state") or {}
        sending = partial(self._send_whole, scope, send)
        if self._stream:
            sending = partial(self._send_stream, scope, send, state.get(OUTLET))
        closed = state.get(CLOSED)
        try:
            if closed is not None and type(self._feed) is LiveFeed:
                await self._send_unless(closed, sending)
            else:
                await until_first_ends(sending, partial(until_disconnect, receive))
        except Problem as problem:
            problem.response_id = self._feed.state.id
            raise
        finally:
            self._feed.leave()

    async def _send_unless(self, closed: asyncio.Future[None], sending: Work[None]) -> None:
        """Leaving a live feed ends the wait for it, so no task has to watch the connection."""
        closed.add_done_callback(self._leave)
        try:
            await sending()
        except Problem:
            if not closed.done():
                raise
        finally:
            closed.remove_done_callback(self._leave)

    def _leave(self, _closed: object) -> None:
        self._feed.leave()

    async def _send_whole(self, scope: Scope, send: Send) -> None:
        await outcome(self._feed, self._encode_ahead)
        if type(self._feed) is not LiveFeed:
            _check_key(scope)
        if is_large():
            self._body = None  # made if the reply became large only at its end
            whole = self._view.whole()
            headers = [(b"content-type", b"application/json"), *self.headers]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await _send_pieces(send, json_pieces(whole))
            return await send_last(send, b"")
        body = self._body or encode(self._view.whole())
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(body)),
            *self.headers,
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send_last(send, body)

    def _encode_ahead(self) -> None:
        if self._feed.state.status == "completed":  # the other ends are rare, and a view may raise
            self._body = encode(self._view.whole())

    async def _send_stream(self, scope: Scope, send: Send, outlet: Outlet | None) -> None:
        feed = self._feed
        view = self._view
        changes = await (feed.read() if self._eager else opening(feed))
        late = self._late
        read = read_on = feed.read
        if type(feed) is not LiveFeed:
            read = read_on = partial(_read_stored, feed, scope)
        elif outlet and not is_large():
            read_on = partial(feed.read_showing, partial(_show, view, outlet))
        headers = [*STREAM_HEADERS, *self.headers]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            while type(changes[-1]) is not Concluded:
                body = b"".join(view.frames(changes))
                if late and late.has_marks:
                    await _send_pieces(send, late.pieces(body))
                    late.clear()
                elif body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    read = read_on  # the head has gone too
                changes = await read()
            body = b"".join(view.frames(changes))
            if late and late.has_marks:
                await _send_pieces(send, late.pieces(body))
                body = b""
        except Problem as problem:
            body = view.broken(problem)
        await send_last(send, body)


async def _read_stored(feed: Feed, scope: Scope) -> list[Change]:
    changes = await feed.read()
    _check_key(scope)
    return changes


def _check_key(scope: Scope) -> None:
    """Revoking a key cancels its own responses, but it may be following another key's."""
    check_not_revoked(scope[CALLER], scope["app"].state.services)


def _show(view: View, outlet: Outlet, changes: list[Change]) -> bool:
    if not outlet.has_room():
        return False
    body = b"".join(view.frames(changes))
    if body:
        outlet.write(body)
    return True


async def _send_pieces(send: Send, pieces: Iterable[bytes]) -> None:
    for piece in pieces:
        await send_piece(send, piece)
