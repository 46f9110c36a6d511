"""A request's allowed and blocked domains. Search engines take these only as a hint."""

from __future__ import annotations

import posixpath
import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from yarl import URL

from orchestrator.core.problems import Problem
from orchestrator.core.tools import DomainFilters

_LONGEST_URL = 4096
_MOST_HINTS = 8  # engines limit the words of a query
# Browsers and libraries disagree about the host if it has a login or a backslash beside it.
_WEB_URL = re.compile(r"https?://[^\s/?#@\\%]+([/?#][^\x00-\x1f]*)?", re.IGNORECASE)
_HOST = re.compile(r"[\w-]+(\.[\w-]+)*|[\da-f:.]+", re.ASCII)


def web_url(text: str) -> URL | None:
    """In one spelling, and without its fragment. None unless it is the address of a web page."""
    if len(text) > _LONGEST_URL or not _WEB_URL.fullmatch(text):
        return None
    try:
        url = URL(text).with_fragment(None)
    except ValueError:
        return None
    return url if _HOST.fullmatch(host_of(url)) else None


def host_of(url: URL) -> str:
    return (url.raw_host or "").lower().removesuffix(".")


def _path_of(url: URL) -> str:
    """As a lenient server would read it, and with a slash at its end."""
    path = re.sub(r"[/\\]+", "/", url.path.casefold())
    return posixpath.normpath(path).removesuffix("/") + "/"


class _Rule(NamedTuple):
    host: str
    port: int | None
    path: str  # a pattern

    def covers(self, url: URL) -> bool:
        is_within = f".{host_of(url)}".endswith(f".{self.host}")
        return is_within and self.port in (None, url.port) and fnmatchcase(_path_of(url), self.path)


class Domains:
    """A domain covers its subdomains, and a path all that is under it."""

    def __init__(self, filters: DomainFilters | None, param: str) -> None:
        filters = filters or DomainFilters()
        self._allowed = [_rule(entry, param) for entry in filters.allowed_domains or ()]
        self._blocked = [_rule(entry, param) for entry in filters.blocked_domains or ()]

    def permits(self, text: str) -> bool:
        url = web_url(text)
        if url is None or any(rule.covers(url) for rule in self._blocked):
            return False
        return not self._allowed or any(rule.covers(url) for rule in self._allowed)

    @property
    def allowed_hosts(self) -> list[str]:
        return list(dict.fromkeys(rule.host for rule in self._allowed))

    def narrowed(self, query: str) -> str:
        """The query with a hint, so that the first results are not all filtered out."""
        hosts = self.allowed_hosts
        if not hosts or len(hosts) > _MOST_HINTS or "site:" in query:
            return query
        return f"{query} {' OR '.join(f'site:{host}' for host in hosts)}"


def _rule(entry: str, param: str) -> _Rule:
    bare = re.sub(r"^(https?://)?(\*?\.)?", "", entry.strip(), flags=re.IGNORECASE)
    url = web_url(f"https://{bare}")
    if url is None or url.query_string:
        why = f"{entry[:100]!r} is not a domain. Write it as example.com or example.com/docs."
        raise Problem(f"{why} Subdomains are included.", param=param)
    path = re.sub(r"([?[])", r"[\1]", _path_of(url))
    return _Rule(host_of(url), url.explicit_port, f"{path.removesuffix('*/')}*")
