"""Headers that are quick to look up in a request, and to add to a reply."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

# In a request's state, under `serve`: a list of `Lines` for its connection's next head.
MORE_LINES = "orchestrator.more_lines"

Lines = Callable[[], bytes]  # headers as they are sent, each with its line end


@lru_cache(256)
def _as_sent(name: str) -> bytes:
    return name.lower().encode("latin-1")


class _IndexedHeaders(Headers):
    """Most that we ask for are absent. For each, Starlette's would search them all, and raise."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope=scope)
        self._first_values: dict[bytes, bytes] = dict(reversed(scope["headers"]))

    def get(self, key: str, default: Any = None) -> Any:
        value = self._first_values.get(_as_sent(key))
        return default if value is None else value.decode("latin-1")

    def __contains__(self, key: Any) -> bool:
        return _as_sent(key) in self._first_values


class HttpRequest(Request):
    def __init__(self, scope: Scope, receive: Receive) -> None:
        super().__init__(scope, receive)
        self._indexed = _IndexedHeaders(scope)

    @property
    def headers(self) -> Headers:
        return self._indexed


def with_headers(scope: Scope, send: Send, lines: Lines) -> Send:
    """`lines` is called as the reply begins. Nothing checks them, so they may hold no user's text.

    Through ASGI, the nine headers of quotas and CORS would take 2% of a short request's CPU.
    """
    more = scope["state"].get(MORE_LINES) if "state" in scope else None
    if more is None:
        return partial(_send_with, lines, send)
    more.append(lines)
    return send


def _send_with(lines: Lines, send: Send, message: Message) -> Awaitable[None]:
    if message["type"] == "http.response.start":
        added = [tuple(line.split(b": ", 1)) for line in lines().splitlines()]
        message["headers"] = [*message.get("headers", ()), *added]
    return send(message)
