"""A reply whose body is made a piece at a time, as the client takes it."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable, Mapping
from functools import partial

import anyio
from starlette.types import Receive, Scope, Send

from orchestrator.concurrency.waiting import until_first_ends


class StreamedReply:
    """Starlette's own leaves a cut reply, and all that it refers to, for the garbage collector."""

    def __init__(
        self,
        pieces: AsyncGenerator[bytes],
        kind: str,
        first: bytes = b"",
        headers: Mapping[str, str] = {},
    ) -> None:
        self._pieces = pieces
        self._headers = {"content-type": kind, **headers}
        self._first = first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await until_first_ends(partial(self._send, send), partial(until_disconnect, receive))
        finally:
            with anyio.CancelScope(shield=True):
                await self._pieces.aclose()

    async def _send(self, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in self._headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send_piece(send, self._first)
        self._first = b""
        async for piece in self._pieces:
            await send_piece(send, piece)
        await send({"type": "http.response.body", "body": b""})


async def each_of(pieces: Iterable[bytes]) -> AsyncGenerator[bytes]:
    for piece in pieces:
        yield piece


async def send_piece(send: Send, piece: bytes) -> None:
    """Others run after it, however fast the client takes it."""
    await send({"type": "http.response.body", "body": piece, "more_body": True})
    await anyio.lowlevel.checkpoint()


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
