"""One connection to Postgres, which may lead through a pooler.

Behind a pooler in transaction mode each transaction may get another session. There we set nothing
for the session and name no statement. A pooler shows itself by the process id that it greets us
with, which is not the session's own.
"""

from __future__ import annotations

import random
import socket
import time
from itertools import count
from typing import Any

import asyncpg

from orchestrator.log.address import NO_CHANNEL_BINDING, Address, PostgresHost

FAULTS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)

_CANCEL_SECONDS = 1
_ABOUT = """SELECT pg_backend_pid(), current_setting('transaction_read_only') = 'on',
    current_setting('synchronous_commit') = 'off'"""
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_statement_numbers = count()


class PostgresConnection(asyncpg.Connection):  # type: ignore[misc]
    def __init__(self, protocol: Any, transport: Any, *rest: Any) -> None:
        super().__init__(protocol, transport, *rest)
        self.socket = transport.get_extra_info("socket")
        self.opened_at = time.monotonic()
        self.pooled = True
        self.read_only = False
        self.unflushed = False  # each transaction that writes must turn synchronous_commit on
        self.closed_in_order = False
        self._statements: dict[str, Any] = {}
        self._abort_transport = transport.abort
        self._dropped = False

    async def set_up(self, settings: str) -> None:
        process, self.read_only, unflushed = await self.fetchrow(_ABOUT)
        self.pooled = process != self.get_server_pid()
        if self.pooled:
            self.unflushed = unflushed
            return
        # The guarantees need a flushed commit. Stronger settings, for replicas, are kept.
        if unflushed:
            settings += "SET synchronous_commit = on;"
        if settings:
            await self.execute(settings)

    async def prepare(self, query: str, *, name: str | None = None, **options: Any) -> Any:
        """Without a name, the driver sends the text again with each use, in the same round trip."""
        name = None if self.pooled else f"orchestrator_{next(_statement_numbers)}"
        return await super().prepare(query, name=name, **options)

    async def value(self, query: str, *arguments: Any, seconds: float) -> Any:
        statement = await self._kept(query, seconds)
        return await statement.fetchval(*arguments, timeout=seconds)

    async def rows(self, query: str, *arguments: Any, seconds: float | None) -> Any:
        statement = await self._kept(query, seconds)
        return await statement.fetch(*arguments, timeout=seconds)

    async def _kept(self, query: str, seconds: float | None) -> Any:
        """For the few statements that go past SQLAlchemy."""
        statement = self._statements.get(query)
        if statement is None:
            # The driver turns `jit` off and on again around its look at the types.
            if self.pooled:
                await self.execute("BEGIN", timeout=seconds)
            statement = self._statements[query] = await self.prepare(query, timeout=seconds)
            if self.pooled:
                await self.execute("COMMIT", timeout=seconds)
        return statement

    def drop(self) -> None:
        """Cut it off, even while another task uses it.

        That task gets the error of a lost connection. `terminate` could give it an AttributeError.
        """
        if not self.is_closed():
            self._dropped = True
            self._abort_transport()

    def is_closed(self) -> bool:
        """The driver hears of a drop only in the loop's next round."""
        return self._dropped or bool(super().is_closed())

    async def close(self, *, timeout: float | None = None) -> None:
        """Wait for a cancel to arrive. A session that waits for a lock does not see us leave."""
        self._statements.clear()
        if not self.is_closed():
            await super().close(timeout=_CANCEL_SECONDS)
            self.closed_in_order = True


class Connector:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._hosts = list(address.hosts)

    async def connect(self) -> PostgresConnection:
        address = self._address
        if address.options.get("load_balance_hosts") == "random":
            random.shuffle(self._hosts)
        wanted = address.options.get("target_session_attrs")
        kinds = [wanted or "any"]
        if len(self._hosts) > 1 and wanted in (None, "prefer-standby"):
            kinds = ["standby" if wanted else "read-write", "any"]
        failures: list[BaseException] = []
        for kind in kinds:
            for host in list(self._hosts):
                try:
                    connection = await self._connect_to(host, kind)
                except (OSError, asyncpg.CannotConnectNowError) as error:
                    failures.append(error)
                except asyncpg.TargetServerAttributeNotMatched:
                    why = f"{host.name}:{host.port} is not {kind}, as target_session_attrs asks"
                    failures.append(ConnectionError(why))
                else:
                    return connection
                # A host that is silent would otherwise cost every new connection its timeout.
                self._hosts.remove(host)
                self._hosts.append(host)
        if address.wants_channel_binding:
            raise ConnectionError(f"{failures[0]} ({NO_CHANNEL_BINDING}; see sslrootcert)")
        raise failures[0]

    async def _connect_to(self, host: PostgresHost, kind: str) -> PostgresConnection:
        address = self._address
        connection: PostgresConnection = await asyncpg.connect(
            address.driver_url,
            host=host.name or None,
            port=host.port,
            target_session_attrs=kind,
            timeout=address.connect_seconds,
            statement_cache_size=0,
            connection_class=PostgresConnection,
        )
        link = connection.socket
        try:
            if link.family in (socket.AF_INET, socket.AF_INET6) and address.number("keepalives", 1):
                link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, name in _TCP_OPTIONS.items():
                    if address.number(option) > 0 and hasattr(socket, name):
                        number = getattr(socket, name)
                        link.setsockopt(socket.IPPROTO_TCP, number, address.number(option))
        except OSError:
            connection.terminate()
            raise
        return connection
