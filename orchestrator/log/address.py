"""Where a Postgres is and how to connect to it, from anything that psql takes.

libpq reads the string, and asyncpg connects. So each of libpq's options is passed on, is applied by
us, or has no effect on what we do. Any other is refused by name.
"""

from __future__ import annotations

import json
import os
import re
import ssl
import subprocess
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlencode

from orchestrator.core.problems import Problem

_SCHEME = re.compile(r"postgres(?:ql)?(?:\+\w+)?://")
_KEYWORDS = re.compile(r"\s*\w+\s*=")
# A URL with nothing to interpret, which spares start-up a third of a second.
_PLAIN = re.compile(
    r"postgresql://(?:(?P<user>[\w.-]+)(?::(?P<password>[\w.~+=-]+))?@)?"
    r"(?P<host>[\w.-]+)(?::(?P<port>\d+))?/(?P<dbname>[\w.-]+)",
    re.ASCII,
)
_CONNECT_SECONDS = 5

_FOR_THE_DRIVER = {
    *("user", "password", "passfile", "dbname", "target_session_attrs", "krbsrvname", "gsslib"),
    *("sslmode", "sslnegotiation", "sslcert", "sslkey", "sslpassword", "sslrootcert", "sslcrl"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version", "options", "application_name"),
}
_NUMBERS = {
    *("connect_timeout", "tcp_user_timeout"),
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
}
_FOR_US = {"host", "hostaddr", "port", "fallback_application_name", *_NUMBERS}
_WITHOUT_EFFECT = {"client_encoding", "sslcompression", "max_protocol_version"}
_ONLY_AS = {
    "channel_binding": ("disable", "prefer", "require"),
    "load_balance_hosts": ("disable", "random"),
    "gssencmode": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "off", "no"),
}
NO_CHANNEL_BINDING = (
    "the driver has no channel binding, so channel_binding=require is met by verifying the "
    "server's certificate and name, as with sslmode=verify-full"
)


class PostgresHost(NamedTuple):
    name: str  # or a socket's folder. Empty for the usual folders
    port: int


@dataclass(frozen=True, repr=False)
class Address:
    hosts: list[PostgresHost]
    options: dict[str, str]

    @property
    def name(self) -> str:
        """For messages. It has no password."""
        user = quote(self.options.get("user", ""), safe="")
        login = user + (":***" if "password" in self.options else "")
        hosts = ",".join(_in_url(host) for host in self.hosts)
        database = quote(self.options.get("dbname", ""), safe="")
        return f"postgresql://{login}{'@' if login else ''}{hosts}/{database}"

    @property
    def is_local(self) -> bool:
        local = ("", "localhost", "127.0.0.1", "::1")
        return all(host.name in local or host.name.startswith("/") for host in self.hosts)

    @property
    def connect_seconds(self) -> int:
        """For each host. Unlike psql we never wait for ever."""
        return max(self.number("connect_timeout"), 0) or _CONNECT_SECONDS

    @property
    def wants_channel_binding(self) -> bool:
        return self.options.get("channel_binding") == "require"

    @property
    def driver_url(self) -> str:
        """All but the host, as asyncpg takes it."""
        passed = {key: value for key, value in self.options.items() if key in _FOR_THE_DRIVER}
        fallback = self.options.get("fallback_application_name", "orchestrator")
        passed.setdefault("application_name", fallback)
        return f"postgresql://?{urlencode(passed)}"

    def number(self, option: str, default: int = 0) -> int:
        return int(self.options.get(option, default))


def names_postgres(text: str) -> bool:
    return bool(_SCHEME.match(text) or _KEYWORDS.match(text))


def parse_address(text: str) -> Address:
    options = {key: value for key, value in _options(text).items() if value}
    for key, value in options.items():
        _check(key, value)
    _settle_verification(options)
    return Address(_hosts(options), options)


def _options(text: str) -> dict[str, str]:
    if scheme := _SCHEME.match(text):
        text = "postgresql://" + text[scheme.end() :]
    variables = {name: value for name, value in os.environ.items() if re.match("PG[A-Z]", name)}
    plain = _PLAIN.fullmatch(text)
    if plain and variables.keys() <= {"PGPASSWORD"}:  # the driver reads that one
        return plain.groupdict("")
    return _ask_libpq(text, frozenset(variables.items()))


@lru_cache(8)
def _ask_libpq(text: str, _variables: frozenset[tuple[str, str]]) -> dict[str, str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("libpq_parser.py"))]
    request = json.dumps({"text": text, "path": [str(entry) for entry in sys.path]})
    done = subprocess.run(command, input=request, capture_output=True, text=True)
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2]
        raise Problem(f"The database's address needs psycopg to read it, which failed: {why}")
    answer = json.loads(done.stdout)
    if "error" in answer:
        why = answer["error"].strip()
        if not why.startswith(("invalid URI query parameter", "invalid connection option")):
            why = re.sub(r'"(?!.").*"', '"..."', why, flags=re.DOTALL)  # it may quote the password
        raise Problem(f"database is not an address that psql takes: {why}.")
    return dict(answer["options"])


def _check(key: str, value: str) -> None:
    if key in _NUMBERS and not re.fullmatch(r"\s*-?[0-9]{1,9}\s*", value):
        raise Problem(f"The database's {key} must be a whole number, not {value!r}.")
    if key in _ONLY_AS:
        if value not in _ONLY_AS[key]:
            allowed = " or ".join(_ONLY_AS[key])
            raise Problem(f"The database's {key}={value} cannot be obeyed. It may be {allowed}.")
    elif key not in _FOR_THE_DRIVER | _FOR_US | _WITHOUT_EFFECT:
        raise Problem(
            f"The database's option {key} cannot be obeyed. Remove it from the address, the "
            "service file or the PG* variables. To be sure of the server, use sslmode=verify-full."
        )


def _settle_verification(options: dict[str, str]) -> None:
    mode = options.get("sslmode")
    if options.get("channel_binding") == "require":
        if mode == "disable":
            raise Problem("The database's channel_binding=require needs TLS, and sslmode=disable.")
        if any(host.name[:1] in ("", "/") for host in _hosts(options)):
            raise Problem("The database's channel_binding=require needs TLS, which no socket has.")
        mode = options["sslmode"] = "verify-full"
        if not os.path.exists(os.path.expanduser("~/.postgresql/root.crt")):
            options.setdefault("sslrootcert", "system")
    if options.get("sslrootcert") == "system":
        if mode not in (None, "verify-full"):
            raise Problem("The database's sslrootcert=system needs sslmode=verify-full.")
        authorities = ssl.get_default_verify_paths().cafile
        if authorities is None:
            raise Problem("This system has no file of root certificates. Name one in sslrootcert.")
        options["sslmode"] = "verify-full"
        options["sslrootcert"] = authorities
    if "hostaddr" in options and "host" in options and options.get("sslmode") == "verify-full":
        raise Problem("The database's hostaddr cannot be used with sslmode=verify-full. Use host.")


def _hosts(options: dict[str, str]) -> list[PostgresHost]:
    names = options.get("host", "").split(",")
    if "hostaddr" in options:
        numeric = options["hostaddr"].split(",")
        names = names if "host" in options else numeric
        if len(names) != len(numeric):
            raise Problem("The database's host and hostaddr must be lists of the same length.")
        names = [address or name for address, name in zip(numeric, names, strict=True)]
    ports = [port.strip() or "5432" for port in options.get("port", "").split(",")]
    if len(ports) == 1:
        ports *= len(names)
    if len(ports) != len(names) or not all(p.isdecimal() and 0 < int(p) < 65536 for p in ports):
        raise Problem("The database's port must be a number up to 65535, or one for each host.")
    return [PostgresHost(name, int(port)) for name, port in zip(names, ports, strict=True)]


def _in_url(host: PostgresHost) -> str:
    name = f"[{host.name}]" if ":" in host.name else quote(host.name, safe="")
    return name if host.port == 5432 else f"{name}:{host.port}"
