"""Who is calling, and whether they may."""

from __future__ import annotations

import re
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Literal

from msgspec.structs import replace
from starlette.requests import HTTPConnection
from starlette.types import Scope

from orchestrator.core.access import Caller, KeyRole
from orchestrator.core.problems import Problem
from orchestrator.log.api_keys import PREFIX
from orchestrator.services import Services

Access = Literal["tenant", "audit", "usage", "metrics", "admin", "openapi", "public"]

_MAY_USE: dict[KeyRole, tuple[Access, ...]] = {
    "tenant": ("tenant", "audit", "usage", "metrics", "openapi"),
    "auditor": ("audit", "usage", "metrics", "openapi"),
    "admin": ("admin", "usage", "metrics", "openapi"),
    "metrics": ("metrics",),
}
_ONLY: dict[KeyRole, str] = {
    "tenant": "This needs an admin key. Make one with `orchestrator keys create --admin`.",
    "auditor": "An auditor's key only reads, under /v1/audit. Use a tenant's key for this.",
    "admin": "An admin key manages keys, and reads no content. Use a tenant's key for this.",
    "metrics": "A metrics key reads only /metrics.",
}

MAKE_A_KEY = "Make one with `orchestrator keys create --tenant NAME`, or set ORCHESTRATOR_API_KEY."
_ANYONE = Caller()
_OURS = PREFIX.encode()
_AUTHORITY = re.compile(rb"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]+)?")
_FORWARDING = (b"forwarded", b"x-forwarded-for", b"x-real-ip", b"x-forwarded-host")
_FORWARDED_FOR = re.compile(r'\bfor="?([^",;]+)', re.IGNORECASE)
_TRACEPARENT = re.compile(rb"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


async def authenticate(connection: HTTPConnection, services: Services, access: Access) -> Caller:
    scope = connection.scope
    headers: dict[bytes, bytes] = dict(scope["headers"])
    offered = _offered(headers) if access != "public" else []
    caller = None
    # With no keys at all, only one that was made a moment ago could be found.
    if offered and (services.keys.required or _OURS in offered[0] + offered[-1]):
        first = offered[0]
        if services.tokens and len(offered) == 1 and not first.startswith(_OURS):
            caller = services.tokens.remembered(first)
        caller = caller or services.keys.remembered(first) or await _identified(offered, services)
    if caller is None:
        if not services.keys.required:
            _require_local(scope, headers, services.settings.cors_origins)
        elif offered:
            raise invalid_key()
        elif access != "public":
            raise _missing("an API key or a token" if services.tokens else "an API key")
        caller = _ANYONE
    trace = headers.get(b"traceparent")
    if trace and _TRACEPARENT.fullmatch(trace):
        caller = replace(caller, traceparent=trace.decode())
    return _permitted(caller, access)


async def _identified(offered: list[bytes], services: Services) -> Caller | None:
    keys = services.keys
    key = next(filter(None, map(keys.find, offered)), None)
    if key is None:
        has_ours = any(each.startswith(_OURS) for each in offered)
        if services.tokens and not has_ours:
            for each in offered:
                if each.count(b".") == 2:
                    return await services.tokens.caller(each)
        # It may be new. The very first key counts too, or its work would go to the default tenant.
        if keys.required or has_ours:
            await keys.catch_up()
            key = next(filter(None, map(keys.find, offered)), None)
    if key and key.has_expired():
        raise invalid_key()
    return key.caller() if key else None


def readmit(caller: Caller, services: Services) -> Caller:
    """A caller who was let in earlier, on today's terms. Raises if they would not be now."""
    if caller.token is None:
        current = services.keys.current(caller)
        if current is None:
            raise invalid_key()
        return current
    if not (services.tokens and services.tokens.holds(caller.token)):
        why = "The token has expired, or its issuer has withdrawn it. Connect again with a new one."
        raise Problem(why, status=401, code="invalid_token")
    return caller


def check_not_revoked(caller: Caller, services: Services) -> None:
    """What was begun with a token may finish after that expires, since tokens are short-lived."""
    if services.keys.has_lapsed(caller.key_id):
        raise invalid_key()


def _missing(what: str) -> Problem:
    why = f"This server needs {what}. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
    return Problem(why, status=401, code="missing_api_key")


def _permitted(caller: Caller, access: Access) -> Caller:
    if access == "metrics" and caller.confined:
        why = "Metrics are of a whole tenant. Use a metrics key, or one that has no user."
    elif access in _MAY_USE[caller.role] or access == "public":
        return caller
    else:
        why = _ONLY[caller.role]
    raise Problem(why, status=403, code="permission_denied")


def invalid_key() -> Problem:
    why = "The API key is not valid, has expired or has been revoked. Ask the operator for one."
    return Problem(why, status=401, code="invalid_api_key")


def _offered(headers: dict[bytes, bytes]) -> list[bytes]:
    """Some clients send both headers, one of them with a placeholder."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offered = [token.strip()] if token and scheme.lower() == b"bearer" else []
    other = headers.get(b"x-api-key")
    if other:
        offered.append(other)
    return offered


def _require_local(scope: Scope, headers: dict[bytes, bytes], origins: list[str]) -> None:
    """Without keys, neither another machine nor a web page in a local browser may call us.

    The addresses are checked too: an app that mounts ours may listen anywhere. A page of
    one of `origins` may call, but `*` does not count: it would hand the tools to every site.
    """
    server = (scope.get("server") or [""])[0]
    client = (scope.get("client") or [""])[0]
    origin = headers.get(b"origin")
    if origin and origin != b"*" and origin.decode("latin-1") in origins:
        origin = None
    if _is_remote(server) or _is_remote(client) or _is_forwarded_from_afar(headers):
        what = "from another machine"
    elif not _names_us(headers.get(b"host", b"localhost"), server):
        what = "for a foreign Host"
    elif origin is not None and not _names_us(origin.partition(b"://")[2], server):
        what = "from a foreign Origin"
    else:
        return
    why = f"This server has no API key, so it refuses requests {what}. {MAKE_A_KEY}"
    raise Problem(why, status=403, code="permission_denied")


def _is_forwarded_from_afar(headers: dict[bytes, bytes]) -> bool:
    """A proxy on this machine may rewrite `Host`, and then only these show whom it serves."""
    if headers.keys().isdisjoint(_FORWARDING):
        return False
    lists = [headers.get(name, b"").decode("latin-1") for name in _FORWARDING]
    senders = [*_FORWARDED_FOR.findall(lists[0]), *",".join(lists[1:]).replace(",", " ").split()]
    return not all(is_loopback(each) or _names_us(each.encode(), "localhost") for each in senders)


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address is not None and address.is_loopback


@lru_cache(64)
def _is_remote(host: str) -> bool:
    """What is no IP address is a Unix socket, or a test client in this process."""
    return _address(host) is not None and not is_loopback(host)


@lru_cache(64)
def _names_us(authority: bytes, server: str) -> bool:
    found = _AUTHORITY.fullmatch(authority.lower())
    name = (found[1] or found[2]).decode() if found else None
    return name is not None and (name in ("localhost", server) or is_loopback(name))


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
