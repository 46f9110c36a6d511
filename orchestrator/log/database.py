"""Running statements on Postgres or SQLite, and turning their faults into one clear error."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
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
    NullPool,
    Row,
    SelectBase,
    Table,
    Text,
    any_,
    bindparam,
    event,
    func,
    literal,
    literal_column,
    make_url,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine

from orchestrator.concurrency.waiting import cancelled_once, deadline_in, together
from orchestrator.core.problems import Problem
from orchestrator.diagnostics import get_logger
from orchestrator.log.address import NO_CHANNEL_BINDING, names_postgres, parse_address
from orchestrator.log.failures import (
    SMALL_BYTES,
    DatabaseBusy,
    WriteRefused,
    is_bad_data,
    is_read_only,
    is_too_much,
    sqlstate,
)
from orchestrator.log.failures import DatabaseUnavailable as DatabaseUnavailable
from orchestrator.log.pool import Pool, PooledConnection, asking_tenant

logger = get_logger(__name__)
T = TypeVar("T")

TIMEOUT_SECONDS = 10
OUTAGE_SECONDS = 8  # how long a caller waits for its commit
SLOWEST_BYTES_A_SECOND = 256 * 1024  # a write gets time for a link as slow as this
# A plan is kept, and `hot_rows` may be empty when it is made and large a moment later.
BY_INDEX = "SET enable_seqscan = off; SET jit = off;"
_SHARED_CONNECTIONS = 7
_DIRECT_SECONDS = 1
# Whatever the database's default. What follows a lock must see what was committed before it.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_ANSWERING_SECONDS = 2  # the chores ask more often than this
_POSTGRES_NOW = "CAST(extract(epoch FROM clock_timestamp()) * 1000 AS bigint)"
_POSTGRES_START = "CAST(extract(epoch FROM pg_postmaster_start_time()) * 1000 AS bigint)"
_SQLITE_NOW = "CAST((julianday('now') - 2440587.5) * 86400000 AS integer)"


def data_folder() -> Path:
    return user_data_path("orchestrator")


def _sqlite_file(url: str | None) -> Path:
    if url is None:
        return data_folder() / "log.db"
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        parsed = URL.create("unknown")
    if parsed.get_backend_name() == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return Path(parsed.database or "").expanduser().resolve()
    raise Problem("database must be postgresql://USER@HOST/NAME or sqlite:///FILE.")


def prepare_sqlite(connection: Any, _record: object = None) -> None:
    cursor = connection.cursor()
    cursor.execute(f"PRAGMA busy_timeout = {TIMEOUT_SECONDS * 1000}")
    cursor.execute("PRAGMA synchronous = FULL")
    cursor.execute("PRAGMA secure_delete = ON")  # erased content must not linger in free pages
    cursor.execute("PRAGMA foreign_keys = ON")
    cursor.close()


def sending_seconds(size: int) -> float:
    return size / SLOWEST_BYTES_A_SECOND


class _Connections:
    """What a database has in common with those that `reserve` made from it."""

    def __init__(self, shared: Pool) -> None:
        self.shared = shared
        self.pools = [shared]
        self.to_postgres: WeakSet[Any] = WeakSet()
        self.answered_at = 0.0

    @property
    def are_answering(self) -> bool:
        return time.monotonic() - self.answered_at < _ANSWERING_SECONDS


@dataclass(slots=True)
class _Loan:
    """A class, because every commit takes one and a generator costs more."""

    connections: _Connections
    pool: Pool
    tenant: str | None
    link: PooledConnection = field(init=False)

    async def __aenter__(self) -> PooledConnection:
        try:
            self.link = await self.pool.take(self.tenant)
        except DatabaseBusy:
            if self.connections.are_answering:
                raise
            raise DatabaseUnavailable("") from None
        return self.link

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error is None:
            self.connections.answered_at = time.monotonic()
            return await self.pool.give_back(self.link, self.tenant)
        # To have lost a race for a row leaves a connection as good as it was.
        postgres = self.link.postgres
        sound = sqlstate(error) == "23505" and not postgres.is_closed()
        sound = sound and not postgres.is_in_transaction()
        await self.pool.give_back(self.link, self.tenant, failed=not sound)
        if _was_stale(error):  # then so are the others, very likely
            await self.pool.close_idle()


class Database:
    def __init__(self, url: str | None) -> None:
        self.file: Path | None = None
        self.faults: tuple[type[BaseException], ...] = (OSError, SQLAlchemyError, sqlite3.Error)
        options = {"isolation_level": "AUTOCOMMIT", "hide_parameters": True, "poolclass": NullPool}
        if url is not None and names_postgres(url):
            from orchestrator.log import postgres  # its driver is slow to import

            address = parse_address(url)
            if address.wants_channel_binding:
                logger.warning(NO_CHANNEL_BINDING)
            self.name = address.name
            self.is_local = address.is_local
            self.faults += postgres.FAULTS
            self.engine = create_async_engine(
                "postgresql+asyncpg://",
                async_creator=postgres.Connector(address).connect,
                **options,
            )
        else:
            self.file = _sqlite_file(url)
            self.name = URL.create("sqlite", database=str(self.file)).render_as_string()
            self.is_local = True
            driven = URL.create("sqlite+aiosqlite", database=str(self.file))
            self.engine = create_async_engine(driven, **options)
            event.listen(self.engine.sync_engine, "connect", prepare_sqlite)
        self.now = literal_column(_SQLITE_NOW if self.file else _POSTGRES_NOW, BigInteger)
        self.up_since = literal_column("0" if self.file else _POSTGRES_START, BigInteger)
        self.pool = Pool(partial(self._connect, BY_INDEX), _SHARED_CONNECTIONS)
        self._all = _Connections(self.pool)
        self._compiled: dict[Executable, tuple[str, dict[str, object]]] = {}

    def reserve(self, settings: str = "") -> Database:
        """The same database, through one connection that nothing else uses. It closes with this.

        `settings` are `SET` statements that only add speed: behind a pooler they are left out.
        """
        reserved = copy(self)
        reserved.pool = Pool(partial(self._connect, settings), 1, ahead_of=self._all.shared)
        self._all.pools.append(reserved.pool)
        return reserved

    async def _connect(self, settings: str) -> PooledConnection:
        link: PooledConnection | None = None

        async def open_link() -> PooledConnection:
            nonlocal link  # a cancellation may come after it has opened, and lose what is returned
            connection = await self.engine.connect()
            assert connection.sync_connection is not None
            driver = connection.sync_connection.connection.driver_connection
            link = PooledConnection(connection, None if self.file else driver)
            return link

        try:
            link = await cancelled_once(open_link, unhurried=bool(self.file))
            if link.postgres:
                self._all.to_postgres.add(link.postgres)
                with anyio.fail_after(TIMEOUT_SECONDS):
                    await link.postgres.set_up(settings)
        except BaseException:
            if link:
                await link.close()
            raise
        return link

    def drop_connections(self) -> None:
        """After a failover they all lead nowhere, and each would take a timeout to find out."""
        for connection in list(self._all.to_postgres):
            connection.drop()

    @property
    def is_answering(self) -> bool:
        return self._all.are_answering

    def insert(self, table: Table) -> postgresql.Insert | sqlite.Insert:
        """An INSERT that has `on_conflict_do_nothing`."""
        return sqlite.insert(table) if self.file else postgresql.insert(table)

    def among(self, column: ColumnElement[str], values: Iterable[str]) -> ColumnElement[bool]:
        """IN. On Postgres each length of list would be a prepared statement of its own."""
        if self.file:
            return column.in_(list(values))
        return column == any_(literal(list(values), postgresql.ARRAY(Text)))

    def among_found(self, column: ColumnElement[str], query: SelectBase) -> ColumnElement[bool]:
        """IN, for a query that is to be run first. As a join, a whole table might be read."""
        if self.file:
            return column.in_(query)
        return column == any_(func.array(query.scalar_subquery()))

    def among_bound(self, column: ColumnElement[str], name: str) -> ColumnElement[bool]:
        """`among`, for a list that is given when the statement is run."""
        if self.file:
            return column.in_(bindparam(name, expanding=True))
        return column == any_(bindparam(name, type_=postgresql.ARRAY(Text)))

    async def run(
        self,
        statement: Executable,
        parameters: Mapping[str, Any] | None = None,
        *,
        seconds: float | None = TIMEOUT_SECONDS,
    ) -> Sequence[Row[*tuple[Any, ...]]]:
        """Run one statement in a transaction of its own. It must be safe to run twice."""
        return await self.within(seconds, partial(self._run_on_live_link, statement, parameters))

    async def run_planned(
        self, query: Executable, *, seconds: float = TIMEOUT_SECONDS
    ) -> Sequence[Row[*tuple[Any, ...]]]:
        """`run`, with a plan for these very values: no one plan suits a rare and a common one."""
        if self.file:
            return await self.run(query, seconds=seconds)
        settings = "SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off;"
        settings += "SET LOCAL enable_seqscan = off; SET LOCAL max_parallel_workers_per_gather = 0;"
        settings += "SET LOCAL work_mem = '32MB'"  # for sums, and for all that an index finds

        async def plan_and_run() -> Sequence[Row[*tuple[Any, ...]]]:
            async with self.link() as link:
                await link.postgres.execute(f"{_BEGIN}; {settings}")
                found = (await link.connection.execute(query)).all()
                await link.postgres.execute("COMMIT")
                return found

        return await self.within(seconds, plan_and_run)

    async def within(self, seconds: float | None, work: Callable[[], Awaitable[T]]) -> T:
        """Run work that uses SQLAlchemy, which would lose its connection if cancelled twice."""
        try:
            with anyio.fail_after(seconds):
                return await cancelled_once(work, unhurried=bool(self.file))
        except self.faults as error:
            raise DatabaseUnavailable(error) from error

    async def write(self, size: int, work: Callable[[], Awaitable[T]]) -> T:
        """`within`, for a write of `size` bytes, which may fail only because of what it is."""
        try:
            return await self.within(TIMEOUT_SECONDS + sending_seconds(size), work)
        except DatabaseUnavailable as problem:
            cause = problem.__cause__
            too_much = cause and size > SMALL_BYTES and is_too_much(cause) and self.is_answering
            if cause and (too_much or is_bad_data(cause)):
                refusal = WriteRefused(size, cause)
                logger.error("write refused", reason=refusal.message)
                raise refusal from None
            raise

    async def poll(self, query: Executable, **values: object) -> Sequence[Sequence[Any]]:
        """`run` for a fixed query that a chore repeats, past SQLAlchemy's costs."""
        if not self.file:
            with deadline_in(TIMEOUT_SECONDS) as deadline, suppress(*self.faults):
                return await self._fetch(query, values, None)
            if deadline.cancelled_caught:
                timeout = TimeoutError()
                raise DatabaseUnavailable(timeout) from timeout
        return await self.run(query, values)  # which says what is wrong, if anything still is

    async def holds(self, condition: Executable, **values: str) -> bool:
        """`poll` for a `SELECT EXISTS` on a request's path, which soon tries another connection."""
        if not self.file:
            with suppress(*self.faults):
                return bool((await self._fetch(condition, values, _DIRECT_SECONDS))[0][0])
        return bool((await self.run(condition, values))[0][0])

    async def _fetch(
        self, query: Any, values: Mapping[str, object], seconds: float | None
    ) -> Sequence[Sequence[Any]]:
        """Straight from Postgres's driver, so SQLAlchemy converts no value in either direction."""
        if query not in self._compiled:
            compiled = query.compile(dialect=self.engine.dialect)
            own = compiled.params
            self._compiled[query] = str(compiled), {key: own[key] for key in compiled.positiontup}
        sql, parameters = self._compiled[query]
        arguments = [values.get(name, own) for name, own in parameters.items()]
        async with self.link() as link:
            return list(await link.postgres.rows(sql, *arguments, seconds=seconds))

    async def _run_on_live_link(
        self, statement: Executable, parameters: Mapping[str, Any] | None
    ) -> Sequence[Row[*tuple[Any, ...]]]:
        try:
            return await self._run(statement, parameters)
        except self.faults as error:
            if not _was_stale(error):
                raise
            return await self._run(statement, parameters)

    async def _run(
        self, statement: Executable, parameters: Mapping[str, Any] | None
    ) -> Sequence[Row[*tuple[Any, ...]]]:
        async with self.link() as link:
            flush = statement.is_dml and link.postgres and link.postgres.unflushed
            if flush:
                await self._begin(link)
            result = await link.connection.execute(statement, parameters)
            if flush:
                await link.connection.exec_driver_sql("COMMIT")
            return result.all() if result.returns_rows else []

    def link(self) -> _Loan:
        """A connection, for an `async with`. After a failure it is closed, and so rolled back."""
        tenant = asking_tenant.get() if self.pool is self._all.shared else None
        return _Loan(self._all, self.pool, tenant)

    @asynccontextmanager
    async def transaction(
        self, idle_seconds: float = TIMEOUT_SECONDS
    ) -> AsyncIterator[AsyncConnection]:
        """Where a cancel scope may reach it, use it under `within`.

        Postgres ends it after `idle_seconds` without a statement, unless that is 0. Otherwise a
        process that is cut off or frozen would keep its locks, and so stall all the others.
        """
        try:
            async with self.link() as link:
                await self._begin(link, idle_seconds)
                yield link.connection
                await link.connection.exec_driver_sql("COMMIT")
        except self.faults as error:
            raise DatabaseUnavailable(error) from error

    async def _begin(self, link: PooledConnection, idle_seconds: float = TIMEOUT_SECONDS) -> None:
        if self.file:
            await link.connection.exec_driver_sql("BEGIN IMMEDIATE")
            return
        begin = (
            f"{_BEGIN}; SET LOCAL idle_in_transaction_session_timeout = {idle_seconds * 1000:.0f}"
        )
        flush = "; SET LOCAL synchronous_commit = on" if link.postgres.unflushed else ""
        await link.postgres.execute(begin + flush)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            if not self.is_answering:
                self.drop_connections()
            if self.file:  # two that close at once each leave the write-ahead log to the other
                for pool in self._all.pools:
                    await pool.close()
            else:
                await together(pool.close for pool in self._all.pools)
        self.drop_connections()


def _was_stale(error: BaseException) -> bool:
    """Might a new connection do what this one could not?"""
    return getattr(error, "connection_invalidated", False) or is_read_only(error)
