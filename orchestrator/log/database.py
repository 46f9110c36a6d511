"""Connecting to Postgres or SQLite, and turning their faults into one clear error."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

import anyio
from platformdirs import user_data_path
from sqlalchemy import (
    URL,
    BigInteger,
    ColumnElement,
    Executable,
    Row,
    Table,
    Text,
    any_,
    event,
    literal,
    literal_column,
    make_url,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine

from orchestrator.concurrency.waiting import cancelled_once
from orchestrator.core.problems import Problem

T = TypeVar("T")

TIMEOUT_SECONDS = 10
OUTAGE_SECONDS = 8  # how long a caller waits for its commit
_DIRECT_SECONDS = 1
_POSTGRES_NOW = "CAST(extract(epoch FROM clock_timestamp()) * 1000 AS bigint)"
_POSTGRES_START = "CAST(extract(epoch FROM pg_postmaster_start_time()) * 1000 AS bigint)"
_SQLITE_NOW = "CAST((julianday('now') - 2440587.5) * 86400000 AS integer)"


class DatabaseUnavailable(Problem):
    def __init__(self, cause: BaseException | str) -> None:
        reason = str(getattr(cause, "orig", cause)) or "it did not answer in time"
        super().__init__(
            f"The database is not available: {reason.splitlines()[0]}",
            status=503,
            code="database_unavailable",
            retry_after=1,
        )


def data_folder() -> Path:
    return user_data_path("orchestrator")


def _parse(url: str | None) -> URL:
    if url is None:
        return URL.create("sqlite", database=str(data_folder() / "log.db"))
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        parsed = URL.create("unknown")
    backend = parsed.get_backend_name()
    if backend in ("postgresql", "postgres"):
        return parsed.set(drivername="postgresql")
    if backend == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return URL.create(
            "sqlite", database=str(Path(parsed.database or "").expanduser().resolve())
        )
    raise Problem("database must be postgresql://USER@HOST/NAME or sqlite:///FILE.")


def prepare_sqlite(connection: Any, _record: object = None) -> None:
    cursor = connection.cursor()
    cursor.execute(f"PRAGMA busy_timeout = {TIMEOUT_SECONDS * 1000}")
    cursor.execute("PRAGMA synchronous = FULL")
    cursor.execute("PRAGMA secure_delete = ON")  # erased content must not linger in free pages
    cursor.close()


class Database:
    def __init__(self, url: str | None) -> None:
        self.url = _parse(url)
        self.name = self.url.set(query={}).render_as_string(hide_password=True)
        self.file = Path(self.url.database or "") if self.url.drivername == "sqlite" else None
        self.now = literal_column(_SQLITE_NOW if self.file else _POSTGRES_NOW, BigInteger)
        self.up_since = literal_column("0" if self.file else _POSTGRES_START, BigInteger)
        self._connections: WeakSet[Any] = WeakSet()
        self._direct: Any = None  # a connection outside the pool, for `holds`
        self._direct_busy = False
        self._compiled: dict[Executable, tuple[str, Sequence[str]]] = {}
        self.faults: tuple[type[BaseException], ...] = (OSError, SQLAlchemyError, sqlite3.Error)
        options: dict[str, Any] = {"isolation_level": "AUTOCOMMIT", "hide_parameters": True}
        if self.file:
            self.engine = create_async_engine(
                self.url.set(drivername="sqlite+aiosqlite"), **options
            )
            event.listen(self.engine.sync_engine, "connect", prepare_sqlite)
        else:
            import asyncpg

            self.faults += (
                asyncpg.PostgresError,
                asyncpg.InterfaceError,
                asyncpg.InternalClientError,
            )
            self.engine = create_async_engine(
                "postgresql+asyncpg://",
                async_creator=self.connect_postgres,
                pool_size=8,
                max_overflow=0,
                **options,
            )

    @property
    def is_local(self) -> bool:
        host = (
            self.url.host or self.url.query.get("host") or os.environ.get("PGHOST") or "localhost"
        )
        return bool(self.file) or host in ("localhost", "127.0.0.1", "::1") or host[0] == "/"

    async def connect_postgres(self) -> Any:
        import asyncpg

        # asyncpg reads the URL itself, so libpq's options (sslmode...) work as typed.
        url = self.url.render_as_string(hide_password=False)
        connection = await asyncpg.connect(url, timeout=5)
        self._connections.add(connection)
        return connection

    def drop_connections(self) -> None:
        """After a failover they all lead nowhere, and each would take a timeout to find out."""
        for connection in list(self._connections):
            connection.terminate()

    def insert(self, table: Table) -> postgresql.Insert | sqlite.Insert:
        """An INSERT that has `on_conflict_do_nothing`."""
        return sqlite.insert(table) if self.file else postgresql.insert(table)

    def among(self, column: ColumnElement[str], values: Iterable[str]) -> ColumnElement[bool]:
        """IN. On Postgres each length of list would be a prepared statement of its own."""
        if self.file:
            return column.in_(list(values))
        return column == any_(literal(list(values), postgresql.ARRAY(Text)))

    async def run(
        self,
        statement: Executable,
        parameters: Mapping[str, Any] | None = None,
        *,
        seconds: float | None = TIMEOUT_SECONDS,
    ) -> Sequence[Row[*tuple[Any, ...]]]:
        """Run one statement in a transaction of its own. It must be safe to run twice."""
        return await self.within(
            seconds, partial(self._run_on_live_connection, statement, parameters)
        )

    async def within(self, seconds: float | None, work: Callable[[], Awaitable[T]]) -> T:
        """Run work that uses `engine`. Cancelled twice, SQLAlchemy would lose its connection."""
        try:
            with anyio.fail_after(seconds):
                return await cancelled_once(work)
        except self.faults as error:
            raise DatabaseUnavailable(error) from error

    async def holds(self, condition: Executable, **values: str) -> bool:
        """`run` for a `SELECT EXISTS` on a request's path, past SQLAlchemy's costly pool."""
        if not self.file and not self._direct_busy:
            self._direct_busy = True
            try:
                self._direct = self._direct or await self.connect_postgres()
                sql, names = self._compile(condition)
                arguments = [values[name] for name in names]
                return bool(await self._direct.fetchval(sql, *arguments, timeout=_DIRECT_SECONDS))
            except BaseException as error:
                if self._direct:
                    self._direct.terminate()
                self._direct = None
                if not isinstance(error, self.faults):
                    raise
            finally:
                self._direct_busy = False
        return bool((await self.run(condition, values))[0][0])

    def _compile(self, statement: Any) -> tuple[str, Sequence[str]]:
        if statement not in self._compiled:
            compiled = statement.compile(dialect=self.engine.dialect)
            self._compiled[statement] = str(compiled), compiled.positiontup
        return self._compiled[statement]

    async def _run_on_live_connection(
        self, statement: Executable, parameters: Mapping[str, Any] | None
    ) -> Sequence[Row[*tuple[Any, ...]]]:
        try:
            return await self._run(statement, parameters)
        except DBAPIError as error:
            if not error.connection_invalidated:
                raise
            return await self._run(statement, parameters)  # it was a stale connection

    async def _run(
        self, statement: Executable, parameters: Mapping[str, Any] | None
    ) -> Sequence[Row[*tuple[Any, ...]]]:
        async with self.engine.connect() as connection:
            result = await connection.execute(statement, parameters)
            return result.all() if result.returns_rows else []

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[AsyncConnection]:
        """Where a cancel scope may reach it, use it under `within`."""
        try:
            async with self.engine.connect() as connection:
                await connection.exec_driver_sql("BEGIN IMMEDIATE" if self.file else "BEGIN")
                try:
                    yield connection
                except BaseException:
                    await connection.invalidate()  # closing the connection rolls back
                    raise
                await connection.exec_driver_sql("COMMIT")
        except self.faults as error:
            raise DatabaseUnavailable(error) from error

    async def close(self) -> None:
        with anyio.move_on_after(2, shield=True):
            await self.engine.dispose()
        self.drop_connections()
