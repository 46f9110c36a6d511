"""Copying a database of any revision. Plain drivers do it, so today's schema plays no part."""

import asyncio
import json
import sqlite3
from base64 import b64decode, b64encode
from contextlib import closing

from alembic import command as alembic
from alembic.config import Config
from sqlalchemy import MetaData, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from orchestrator_migrations import VERSION_TABLE
from tests.support.postgres import sql

_DRIVERS = {"sqlite": "sqlite+aiosqlite", "postgresql": "postgresql+asyncpg"}


def take_snapshot(url):
    """The revision and every table's rows, with bytes as base64."""

    def read(connection):
        return {
            name: [
                _recoded(table, row._asdict(), lambda value: b64encode(value).decode())
                for row in connection.execute(table.select().order_by(*table.primary_key))
            ]
            for name, table in _tables(connection).items()
        }

    tables = _in_transaction(url, read)
    (version,) = tables.pop(VERSION_TABLE)
    return {"revision": version["version_num"], "tables": tables}


def restore_snapshot(url, snapshot):
    """At the revision that wrote it, so that each later migration has to carry it forward."""

    def write(connection):
        assert not _tables(connection), "it needs an empty database"
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "orchestrator_migrations:.")
        alembic.upgrade(config, snapshot["revision"])
        tables = _tables(connection)
        for name, rows in snapshot["tables"].items():
            if rows:
                decoded = [_recoded(tables[name], row, b64decode) for row in rows]
                connection.execute(tables[name].insert(), decoded)

    _in_transaction(url, write)


def events_in_view(url):
    """What an analyst's own client gets from the view `events`, by log."""
    query = "SELECT log_id, seq, type, facts, content FROM events ORDER BY log_id, seq"
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(make_url(url).database)) as connection:
            rows = connection.execute(query).fetchall()
    else:
        rows = sql(url, query)
    logs = {}
    for log_id, seq, kind, facts, content in rows:
        event = {"seq": seq, "type": kind, "facts": json.loads(facts)}
        event["content"] = None if content is None else json.loads(content)
        logs.setdefault(log_id, []).append(event)
    return logs


def _tables(connection):
    schema = MetaData()
    schema.reflect(connection)
    return schema.tables


def _recoded(table, row, recode):
    binary = {column.name for column in table.c if column.type.python_type is bytes}
    return {
        name: recode(value) if name in binary and value is not None else value
        for name, value in row.items()
    }


def _in_transaction(url, work):
    async def run():
        address = make_url(url)
        engine = create_async_engine(address.set(drivername=_DRIVERS[address.drivername]))
        try:
            async with engine.begin() as connection:
                return await connection.run_sync(work)
        finally:
            await engine.dispose()

    return asyncio.run(run())
