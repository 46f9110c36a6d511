"""The audit page's files. They hold no data, so they need no key."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

from starlette.responses import Response
from starlette.types import ASGIApp

from orchestrator.api.endpoint import Endpoint, Exchange
from orchestrator.core.problems import Problem

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Trusted Types makes the browser itself refuse to turn any string into markup.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


@cache
def _files() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}


def _reply(name: str) -> Response:
    return Response(_files()[name], headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])


async def audit_page(exchange: Exchange) -> ASGIApp:
    """The audit page. It asks for a key if the server needs one."""
    return _reply("index.html")


async def audit_file(exchange: Exchange) -> ASGIApp:
    """A script or style of the audit page."""
    name = exchange.path("name")
    if name not in _files():
        raise Problem(f"The audit page has no file {name!r}.", status=404, code="not_found")
    return _reply(name)


ENDPOINTS = [
    Endpoint("GET", "/audit", audit_page, access="public"),
    Endpoint("GET", "/audit/{name}", audit_file, access="public"),
]
