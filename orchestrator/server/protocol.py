"""Bounds on what a connection can make us hold before any key has been checked."""

from __future__ import annotations

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024
MAX_PIPELINED = 64


class BoundedHttp(HttpToolsProtocol):
    """With httptools, uvicorn limits neither a request's head nor how many wait in line."""

    _unfinished = 0  # bytes of the reads since a head ended or a piece of body came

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
