"""What uvicorn's connections lack: bounds on what they hold, and word of their closing."""

from __future__ import annotations

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from orchestrator.api.reply import CLOSED
from orchestrator.api.responses.websocket import ARRIVING
from orchestrator.core.problems import Problem
from orchestrator.intake.capacity import Share

MAX_HEAD_BYTES = 64 * 1024
MAX_PIPELINED = 64
_TRY_AGAIN_LATER = 1013


class BoundedHttp(HttpToolsProtocol):
    """With httptools, uvicorn limits neither a request's head nor how many wait in line."""

    _unfinished = 0  # bytes of the reads since a head ended or a piece of body came

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        # Through ASGI, each request would need a second task to learn this.
        self._closed: asyncio.Future[None] = self.loop.create_future()
        self.app_state = {**self.app_state, CLOSED: self._closed}
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._unfinished += len(data)
        super().data_received(data)
        if self._unfinished > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and headers are over {MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._unfinished = 0
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("too many pipelined requests")  # the parser stops: a 400
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unfinished = 0
        super().on_body(body)


class BoundedSocket(WebSocketsSansIOProtocol):
    """A message counts towards max_held_bytes while it arrives, as a body does."""

    def data_received(self, data: bytes) -> None:
        try:
            share = self._arriving()
            if share:
                share.grow(len(data))
        except Problem as problem:
            self.conn.fail(_TRY_AGAIN_LATER, problem.message)
            self.transport.write(b"".join(self.conn.data_to_send()))
            self.close_sent = True
            self.transport.close()
        else:
            super().data_received(data)

    def send_receive_event_to_app(self) -> None:
        share = self._arriving()
        if share:
            share.resize(0)
        super().send_receive_event_to_app()

    def _arriving(self) -> Share | None:
        scope = getattr(self, "scope", None)  # there is none before the handshake
        return scope["state"].get(ARRIVING) if scope else None
