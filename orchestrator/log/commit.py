"""One commit for many responses, in each dialect.

Rows go in only if the worker still holds its lease, nobody has written their place, and their
claim, if they have one, is new. A row that fails leaves the others alone. These statements go
straight to the driver: they run for every token, and SQLAlchemy would double their cost.
"""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

from msgspec import Struct

from orchestrator.log.commit_statement import (
    ON_END,
    PACKED_UP_TO,
    PARTS,
    arguments_for,
    commit_statement,
)
from orchestrator.log.database import (
    BY_INDEX,
    TIMEOUT_SECONDS,
    Database,
    prepare_sqlite,
    sending_seconds,
)
from orchestrator.log.failures import sqlstate
from orchestrator.log.lookup import Summary
from orchestrator.log.stored_rows import StoredRow
from orchestrator.log.thread import OwnThread
from orchestrator.log.usage.charges import Charge

_PLACE_TAKEN = "23505"
FAST_PLANS = f"SET plan_cache_mode = force_generic_plan; {BY_INDEX}"


class Entry(Struct, frozen=True, gc=False):
    """One response's share of a commit."""

    row: StoredRow
    hot: bool
    summary: Summary | None  # with its first and last rows
    tags: Collection[str]
    claim: str | None = None
    marks: Sequence[str] = ()  # keys for `claims` that no other response can want
    replaces_hot: bool = False
    spent: Sequence[Charge] = ()  # with the row that ends it
    texts: Mapping[str, bytes] = MappingProxyType({})  # new ones, by key
    holds: Collection[tuple[str, str]] = ()  # a text's key, and its holder

    @property
    def size(self) -> int:
        size = len(self.row.facts) + len(self.row.content or b"")
        return size + sum(map(len, self.texts.values())) if self.texts else size


class Committer(Protocol):
    async def commit(self, worker: str, entries: Sequence[Entry]) -> set[str]:
        """Return the ids of the responses whose rows went in.

        With no entries it finds out whether the database takes commits at all.
        """

    async def close(self) -> None: ...


def committer_for(database: Database) -> Committer:
    return _Sqlite(database.file) if database.file else _Postgres(database)


def _values_by_part(entries: Sequence[Entry]) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = defaultdict(list)
    for entry in entries:
        log_id = entry.row.log_id
        values["hot" if entry.hot else "packed"].append(entry.row)
        if entry.summary:
            values["listed"].append(entry.summary)
        for charge in entry.spent:
            values["counted"].append((log_id, charge))
        if entry.replaces_hot:
            values["replaced"].append(log_id)
        if entry.claim:
            values["claimed"].append((entry.claim, log_id))
        if entry.tags:
            values["tagged"] += [(tag, log_id) for tag in entry.tags]
        if entry.marks:
            values["marked"] += [(mark, log_id) for mark in entry.marks]
        if entry.texts:
            values["shared"] += [(log_id, *text) for text in entry.texts.items()]
        if entry.holds:
            values["held"] += [(log_id, *hold) for hold in entry.holds]
    return values


class _Postgres:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def commit(self, worker: str, entries: Sequence[Entry]) -> set[str]:
        values = _values_by_part(entries)
        # An empty commit names every table, so that it waits for any lock that a real one would.
        used = tuple([name for name in PARTS if name in values]) or PARTS
        # A response that changed its model has a charge for each, and those need an array.
        lone = len(entries) == 1 and len(entries[0].spent) <= 1
        first = bool(entries) and not any(e.row.seq or e.replaces_hot for e in entries)
        arguments = arguments_for(used, values, lone)
        seconds = TIMEOUT_SECONDS + sending_seconds(sum([entry.size for entry in entries]))
        async with self._database.link() as link:
            postgres = link.postgres
            try:
                statement = commit_statement(used, lone, postgres.pooled, "hot" in values, first)
                return set(await postgres.value(statement, worker, *arguments, seconds=seconds))
            except self._database.faults as error:
                if sqlstate(error) != _PLACE_TAKEN:
                    raise
            statement = commit_statement(used, lone, postgres.pooled)
            return set(await postgres.value(statement, worker, *arguments, seconds=seconds))

    async def close(self) -> None:
        """Its connections close with the database."""


_ROW = ", ".join(f"?{number}" for number in range(1, len(StoredRow._fields) + 1))
_INSERT_HOT, _INSERT_PACKED = (
    f"INSERT OR IGNORE INTO {table} SELECT {_ROW} WHERE ?2 >= {PACKED_UP_TO.format('?1')}"
    for table in ("hot_rows", "log_rows")
)
_INSERT_CLAIM = "INSERT OR IGNORE INTO claims VALUES (?, ?)"
_INSERT_CHARGE = f"INSERT INTO usage_inbox VALUES ({', '.join('?' * len(Charge._fields))})"
_UPSERT_SUMMARY = f"INSERT INTO responses VALUES ({', '.join('?' * len(Summary._fields))}) {ON_END}"


class _Sqlite:
    def __init__(self, file: Path) -> None:
        self._connection = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
        prepare_sqlite(self._connection)
        self._thread = OwnThread("log-writer")

    async def commit(self, worker: str, entries: Sequence[Entry]) -> set[str]:
        return await self._thread.run(lambda: self._commit(worker, entries))

    def _commit(self, worker: str, entries: Sequence[Entry]) -> set[str]:
        run = self._connection.execute
        with self._connection:
            run("BEGIN IMMEDIATE")
            if not run("SELECT 1 FROM leases WHERE worker = ?", [worker]).fetchall():
                return set()
            return {entry.row.log_id for entry in entries if self._write(entry)}

    def _write(self, entry: Entry) -> bool:
        run = self._connection.execute
        log_id = entry.row.log_id
        if entry.claim and not run(_INSERT_CLAIM, [entry.claim, log_id]).rowcount:
            return False
        if not run(_INSERT_HOT if entry.hot else _INSERT_PACKED, entry.row).rowcount:
            return False
        if entry.replaces_hot:
            run("DELETE FROM hot_rows WHERE log_id = ?", [log_id])
        if entry.summary:
            run(_UPSERT_SUMMARY, entry.summary)
        for charge in entry.spent:
            run(_INSERT_CHARGE, charge)
        for tag in entry.tags:
            run("INSERT OR IGNORE INTO tags VALUES (?, ?)", [tag, log_id])
        for mark in entry.marks:
            run(_INSERT_CLAIM, [mark, log_id])
        for text in entry.texts.items():
            run("INSERT OR IGNORE INTO texts VALUES (?, ?)", text)
        for hold in entry.holds:
            run("INSERT INTO text_holders VALUES (?, ?)", hold)
        return True

    async def close(self) -> None:
        await self._thread.end_with(self._connection.close)
