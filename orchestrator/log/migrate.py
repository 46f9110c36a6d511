"""Creating and upgrading the schema."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import anyio
from sqlalchemy import Connection, func, inspect, select, text

from orchestrator.concurrency.threads import in_thread
from orchestrator.concurrency.waiting import until_first_ends
from orchestrator.core.problems import Problem
from orchestrator.log.database import TIMEOUT_SECONDS, Database, DatabaseUnavailable
from orchestrator.log.schema import leases
from orchestrator_migrations import BUILT_FIRST, NEED_STOPPED_SERVERS, REVISIONS, VERSION_TABLE

_LOCK = 0x6F726368  # any number: the advisory lock that lets one process at a time migrate
_REPORT_SECONDS = 2
_BUILDING = text("""SELECT phase, blocks_done, blocks_total FROM pg_stat_progress_create_index
    WHERE datname = current_database()""")

Progress = Callable[[str], None]


async def prepare(
    database: Database, *, upgrade: bool = False, progress: Progress = lambda step: None
) -> str | None:
    """Give an empty database its schema, and return the revision that it had.

    An existing Postgres schema changes only with `upgrade`, since other replicas may be using it.
    """
    return await database.within(None, partial(_prepare, database, upgrade, progress))


async def _prepare(database: Database, upgrade: bool, progress: Progress) -> str | None:
    try:
        if database.file:
            await in_thread(_create_file, database.file)
        async with database.link() as link:
            found = await link.connection.run_sync(_revision)
    except database.faults as error:
        raise DatabaseUnavailable(f"{database.name}: {getattr(error, 'orig', error)}") from error
    if found == REVISIONS[-1]:
        return found
    if found and found not in REVISIONS:
        raise Problem(f"{database.name} was written by a newer release. Upgrade this one.")
    if found and not database.file and not upgrade:
        raise Problem(f"{database.name} has an older schema. Run `orchestrator db upgrade`.")
    if not found:
        await _apply(database, REVISIONS[-1])
        return None
    for revision in REVISIONS[REVISIONS.index(found) + 1 :]:
        for name, definition in BUILT_FIRST.get(revision, {}).items() if not database.file else ():
            progress(f"Building the index {name}")
            building = partial(_build_index, database, name, definition)
            await until_first_ends(building, partial(_report_building, database, progress))
        progress(f"Applying revision {revision}, once no other transaction uses the log's tables")
        await _apply(database, revision)
    return found


async def _apply(database: Database, revision: str) -> None:
    async with database.transaction(idle_seconds=0) as connection:
        if not database.file:
            await connection.execute(text("SELECT pg_advisory_xact_lock(:lock)"), {"lock": _LOCK})
        found = await connection.run_sync(_revision)
        if found and REVISIONS.index(found) >= REVISIONS.index(revision):
            return  # another process was first
        if revision in NEED_STOPPED_SERVERS:
            live = (
                select(func.count()).select_from(leases).where(leases.c.expires_at > database.now)
            )
            count = (await connection.execute(live)).scalar()
            if count:
                raise Problem(
                    f"{database.name} is in use by an earlier release, which could not write after "
                    f"the upgrade. Stop its processes ({count}), and try again. One that was "
                    "killed counts until its lease has run out, in 15 seconds by default."
                )
        await connection.run_sync(_upgrade, revision)
    await database.pool.close_idle()  # that session would keep megabytes of Postgres's caches


async def _build_index(database: Database, name: str, definition: str) -> None:
    """A build that was interrupted leaves an index that is not valid."""
    validity = text("SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass(:name)")
    found = await database.run(validity, {"name": name})
    if found and not found[0].indisvalid:
        await database.run(text(f"DROP INDEX CONCURRENTLY IF EXISTS {name}"), seconds=None)
    building = f"CREATE INDEX CONCURRENTLY IF NOT EXISTS {name} ON {definition}"
    await database.run(text(building), seconds=None)


async def _report_building(database: Database, progress: Progress) -> None:
    while True:
        await anyio.sleep(_REPORT_SECONDS)
        with suppress(DatabaseUnavailable):
            for phase, done, total in await database.run(_BUILDING):
                progress(f"  {phase}: {done / total:.0%}" if total else f"  {phase}")


def _create_file(path: Path) -> None:
    """Private to the user. SQLite gives its journal files the same mode."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with closing(sqlite3.connect(path)) as connection:
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                # Changing the mode does not wait for locks as other statements do.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.execute(text(f"SELECT version_num FROM {VERSION_TABLE}")).scalar()


def _upgrade(connection: Connection, revision: str) -> None:
    from alembic import command  # slow to import, and rarely needed
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "orchestrator_migrations:.")
    command.upgrade(config, revision)
