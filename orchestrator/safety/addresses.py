"""Outgoing connections to addresses that a caller chose.

A name can resolve to anything, and to something else a moment later. So the rule is applied to
each address as its socket is made, which also covers literals, odd spellings and redirects.
"""

from __future__ import annotations

import errno
import os
import socket
import ssl
from enum import Enum
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from aiohappyeyeballs import AddrInfoType

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Not public, though some versions of `ipaddress` say so. The first is Azure's host service.
_SPECIAL = [ip_network(n) for n in ("168.63.129.16/32", "192.0.0.0/24", "2001::/23", "2002::/16")]
_REFUSAL = "its address is not one that this server may call"


class Reach(Enum):
    ANY = "any"
    PUBLIC = "public"
    LOOPBACK = "loopback"

    def allows(self, address: str) -> bool:
        if self is Reach.ANY:
            return True
        ip = ip_address(address)
        if isinstance(ip, IPv6Address):
            ip = ip.ipv4_mapped or ip
        return ip.is_loopback if self is Reach.LOOPBACK else is_public(ip)

    def only_allowed(self, addresses: list[str]) -> list[str]:
        allowed = list(filter(self.allows, dict.fromkeys(addresses)))
        if not allowed:
            raise OSError(errno.EACCES, _REFUSAL)
        return allowed

    def new_socket(self, info: AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = info
        if not self.allows(str(address[0])):
            raise OSError(errno.EACCES, _REFUSAL)
        return socket.socket(family, kind, protocol)


def is_public(ip: IPv4Address | IPv6Address) -> bool:
    if ip in _NAT64:
        ip = IPv4Address(ip.packed[-4:])
    if ip.version == 6 and ip not in _GLOBAL_UNICAST:
        return False
    return ip.is_global and not ip.is_multicast and not any(ip in block for block in _SPECIAL)


def is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def is_on_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


@cache
def tls_context() -> ssl.SSLContext:
    """It trusts the system's authorities, which are slow to read."""
    return ssl.create_default_context()


def why_unreachable(error: BaseException) -> str:
    """The cause in our own words, since a library's may quote the URL."""
    while _REFUSAL not in str(error) and not (isinstance(error, OSError) and error.errno):
        inner = error.__cause__ or error.__context__
        if inner is None or isinstance(error, ssl.SSLError | socket.gaierror):
            break
        error = inner
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its TLS certificate is not trusted"
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake failed"
    if isinstance(error, socket.gaierror):
        return "its host name was not found"
    if _REFUSAL in str(error):
        return _REFUSAL
    number = error.errno if isinstance(error, OSError) else None
    return os.strerror(number).lower() if number else "the connection failed"
