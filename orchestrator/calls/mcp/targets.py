"""Which server a request's `mcp` tool stands for, and whether its caller may use it."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from hashlib import sha256
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from orchestrator.calls.mcp.secrets import secrets_in, secrets_in_arguments
from orchestrator.core.problems import Problem
from orchestrator.core.tools import McpTool
from orchestrator.safety.addresses import Reach, is_address
from orchestrator.settings import McpServerSettings, Settings

MAX_URL_LENGTH = 8192
MAX_HEADERS = 64
MAX_HEADER_LENGTH = 16 * 1024

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,256}")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
_RESERVED_HEADER = re.compile(
    "host|connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|expect"
    "|content-(length|encoding)|last-event-id|mcp-(session-id|protocol-version|method|name|param-.*)"
    # These make some proxies and frameworks serve another path, host or method.
    "|forwarded|x-forwarded-(host|prefix|uri)|x-(original|rewrite)-ur[il]|x-http-method(-override)?"
)
# A dot segment as some server would read it: after a backslash, or before `;` or a blank.
_DOT_SEGMENT = re.compile(r"[/\\]\.\.(?:$|[/\\;?#\x00-\x20])")
_UNCONFIGURED = McpServerSettings()
# These say who may call what. A process or a session outlives a change to them.
_RULES = ("allowed_tools", "blocked_tools", "require_approval", "repeatable", "tenants")

Pairs = tuple[tuple[str, str], ...]


class Target(Struct, frozen=True):
    """A server and who we are to it. Equal targets share a connection and a tool list."""

    tenant: str | None  # None if the operator shares it
    configured: str | None = None  # its label in the operator's config
    url: URL | None = None  # None for a command
    headers: Pairs = ()
    reach: Reach = Reach.ANY
    prefixes: tuple[URL, ...] = ()  # if any, the rest of its host is out of bounds
    revision: int = 0  # the reload that last changed more than its rules
    holder: str | None = None  # whose OAuth tokens it uses

    def __repr__(self) -> str:
        return f"Target(tenant={self.tenant!r}, configured={self.configured!r})"

    def config(self, settings: Settings) -> McpServerSettings:
        return _UNCONFIGURED if self.configured is None else settings.mcp_servers[self.configured]

    @property
    def url_digest(self) -> str | None:
        return sha256(str(self.url).encode()).hexdigest() if self.url else None

    def may_post_to(self, url: URL) -> bool:
        """For a URL on the server's own origin, which the server has named."""
        return not self.prefixes or any(_is_under(url, prefix) for prefix in self.prefixes)

    def request_headers(self) -> dict[str, str]:
        headers = dict(self.headers)
        if self.url and (self.url.user or self.url.password):
            login = f"{self.url.user or ''}:{self.url.password or ''}".encode()
            headers.setdefault("authorization", f"Basic {base64.b64encode(login).decode()}")
        return headers

    def renews(self, older: Target) -> bool:
        """Is it the same but for the headers that hold credentials?"""
        changed = set(self.headers) ^ set(older.headers)
        names = {name for name, _ in changed}
        secret = {name for name, value in changed if any(secrets_in(name, value))}
        return names <= secret | {"authorization"} and replace(older, headers=self.headers) == self

    def secrets(self, settings: Settings) -> Iterator[str]:
        config = self.config(settings)
        for name, value in self.request_headers().items():
            yield from secrets_in(name, value)
        for name, secret in config.env.items():
            yield from secrets_in(name, secret.get_secret_value())
        if config.oauth and config.oauth.client_secret:
            yield config.oauth.client_secret.get_secret_value()
        yield from secrets_in_arguments(config.args)
        if self.url:
            yield from secrets_in("", str(self.url))


class Policy:
    """Raises a Problem at start-up for a faulty config, and later for a forbidden request."""

    def __init__(self, settings: Settings, before: Policy | None = None) -> None:
        self._settings = settings
        self._reloads: int = before._reloads + 1 if before else 0
        self._revisions: dict[str, int] = dict.fromkeys(settings.mcp_servers, self._reloads)
        for label, config in settings.mcp_servers.items():
            earlier = before._settings.mcp_servers.get(label) if before else None
            if before and earlier and _differ_only_in_rules(earlier, config):
                self._revisions[label] = before._revisions[label]
        self._allowed = [_parse_url(prefix, "allow_mcp") for prefix in settings.allow_mcp]
        self._configured = {
            label: _configured_endpoint(f"mcp_servers.{label}", config)
            for label, config in settings.mcp_servers.items()
        }

    def is_current(self, target: Target) -> bool:
        label = target.configured
        return label is None or self._revisions.get(label) == target.revision

    def target(self, spec: McpTool, tenant: str, *, keyless: bool, param: str) -> Target:
        label = spec.server_label
        config = self._settings.mcp_servers.get(label)
        if config and (config.tenants is None or tenant in config.tenants):
            for field in ("server_url", "headers", "authorization"):
                if getattr(spec, field):
                    raise Problem(
                        f"The MCP server {label!r} is set up by the operator. "
                        f"Leave out {field}, or use another server_label.",
                        param=f"{param}.{field}",
                    )
            owner = None if config.shared else tenant
            return Target(owner, label, *self._configured[label], revision=self._revisions[label])
        if config or not spec.server_url:
            raise Problem(
                f"No MCP server {label!r} is set up for you. "
                "Use a configured server_label, or another one with a server_url.",
                param=f"{param}.server_label",
            )
        url = _parse_url(spec.server_url, f"{param}.server_url")
        reach = self._reach(url, keyless)
        if reach is None:
            raise Problem(
                f"The server_url of MCP server {label!r} is not allowed. "
                "The operator can allow it with --allow-mcp URL_PREFIX.",
                param=f"{param}.server_url",
            )
        is_confined = reach is Reach.ANY and not (keyless and _is_loopback(url))
        prefixes = tuple(self._allowed) if is_confined else ()
        return Target(tenant, None, url, _request_headers(spec, param), reach, prefixes)

    def _reach(self, url: URL, keyless: bool) -> Reach | None:
        if any(_is_under(url, prefix) for prefix in self._allowed):
            return Reach.ANY
        host = url.raw_host or ""
        literal = is_address(host)
        if keyless and _is_loopback(url):
            return Reach.LOOPBACK
        if (keyless or self._settings.allow_public_mcp) and url.scheme == "https":
            return Reach.PUBLIC if not literal or Reach.PUBLIC.allows(host) else None
        return None


def _differ_only_in_rules(one: McpServerSettings, other: McpServerSettings) -> bool:
    return all(name in _RULES or value == getattr(other, name) for name, value in one)


def reach_of_oauth(url: URL, server: str, issuer: str | None, allowed: list[str]) -> Reach:
    """A server names the URLs of its OAuth, so they get no more trust than a caller's."""
    named = [URL(each) for each in (server, issuer) if each]
    if any(_is_under(url, each.origin()) for each in named):
        return Reach.ANY
    if any(_is_under(url, URL(prefix)) for prefix in allowed):
        return Reach.ANY
    return Reach.LOOPBACK if _is_loopback(named[0]) and _is_loopback(url) else Reach.PUBLIC


def _is_loopback(url: URL) -> bool:
    host = url.raw_host or ""
    return Reach.LOOPBACK.allows(host) if is_address(host) else host == "localhost"


def _parse_url(text: str, param: str) -> URL:
    """The URL as it will be sent, with its case, escapes and dot segments normalised."""
    if len(text) <= MAX_URL_LENGTH and text.isprintable() and not {" ", "\\"} & set(text):
        try:
            url = URL(text)
            if url.scheme in ("http", "https") and url.host and url.port:
                return url.with_fragment(None)
        except ValueError:
            pass
    message = f"{param} must be an http or https URL of at most {MAX_URL_LENGTH} characters."
    raise Problem(message, param=param)


def _is_under(url: URL, prefix: URL) -> bool:
    if (url.scheme, url.raw_host, url.port) != (prefix.scheme, prefix.raw_host, prefix.port):
        return False
    decoded = unquote(unquote(url.raw_path))  # a proxy and its server may each decode once
    if _DOT_SEGMENT.search(decoded) or unquote(decoded) != decoded:
        return False
    segments = prefix.raw_path.rstrip("/").split("/")
    return url.raw_path.split("/")[: len(segments)] == segments


def _configured_endpoint(param: str, config: McpServerSettings) -> tuple[URL | None, Pairs]:
    if bool(config.url) == bool(config.command):
        raise Problem(f"{param} needs either a url or a command.", param=param)
    headers = {name: value.get_secret_value() for name, value in config.headers.items()}
    url = _parse_url(config.url, f"{param}.url") if config.url else None
    return url, tuple(_checked(headers, f"{param}.headers").items())


def _request_headers(spec: McpTool, param: str) -> Pairs:
    headers = _checked(spec.headers or {}, f"{param}.headers")
    reserved = next(filter(_RESERVED_HEADER.fullmatch, headers), None)
    if reserved:
        raise Problem(f"The header {reserved!r} cannot be set.", param=f"{param}.headers")
    token = spec.authorization
    if token:
        param = f"{param}.authorization"
        if "authorization" in headers:
            raise Problem("Give authorization or an Authorization header, not both.", param=param)
        bearer = token if token.lower().startswith("bearer ") else f"Bearer {token}"
        headers |= _checked({"authorization": bearer}, param)
    return tuple(sorted(headers.items()))


def _checked(headers: dict[str, str], param: str) -> dict[str, str]:
    if len(headers) > MAX_HEADERS:
        raise Problem(f"{param} has more than {MAX_HEADERS} headers.", param=param)
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise Problem(f"{param} has a name that is not valid in HTTP.", param=param)
        if len(value) > MAX_HEADER_LENGTH or not _HEADER_VALUE.fullmatch(value):
            raise Problem(
                f"The header {name!r} must be one line of at most {MAX_HEADER_LENGTH} "
                "ASCII characters.",
                param=param,
            )
    return {name.lower(): value.strip() for name, value in headers.items()}
