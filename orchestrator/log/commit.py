"""One commit for many responses, in each dialect.

Rows go in only if the worker still holds its lease, nobody has written their place, and their
claim, if they have one, is new. A row that fails leaves the others alone. These statements go
straight to the driver: they run for every token, and SQLAlchemy would double their cost.
"""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

from msgspec import Struct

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

# Part of a condition. It makes this one transaction wait for the disk, whatever the session says.
FLUSHED = (
    "(current_setting('synchronous_commit') <> 'off'"
    " OR set_config('synchronous_commit', 'on', true) IS NOT NULL)"
)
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


_AT_END = ("model", *Summary._fields[Summary._fields.index("status") :])
_ON_END = "ON CONFLICT (id) DO UPDATE SET " + ", ".join(f"{c} = excluded.{c}" for c in _AT_END)
# No row may go inside a packed one. A commit that was given up for lost may yet arrive.
_PACKED_UP_TO = (
    "coalesce((SELECT ends FROM log_rows p WHERE p.log_id = {} ORDER BY p.seq DESC LIMIT 1), 0)"
)
_PLACE_TAKEN = "23505"
_WRITTEN = "IN (SELECT log_id FROM written)"
_FEW_WRITTEN = "= ANY (ARRAY(TABLE written))"  # for a row or two a response, with no hash table
# Each is used if it has something to write, and then takes the next parameters in place of `?`.
_BESIDE_ROWS = {
    "replaced": f"""DELETE FROM hot_rows
        WHERE log_id = ANY (ARRAY(SELECT id FROM unnest(?::text[]) id WHERE id {_WRITTEN}))""",
    "listed": f"""INSERT INTO responses SELECT * FROM unnest(?::responses[])
        WHERE id {_FEW_WRITTEN} {_ON_END}""",
    "counted": f"""INSERT INTO usage_inbox SELECT {", ".join(Charge._fields)}
        FROM unnest(?::text[], ?::usage_inbox[]) c (id) WHERE id {_FEW_WRITTEN}""",
    "tagged": f"""INSERT INTO tags SELECT * FROM unnest(?::tags[])
        WHERE response_id {_WRITTEN} ON CONFLICT DO NOTHING""",
    "marked": f"""INSERT INTO claims SELECT * FROM unnest(?::claims[])
        WHERE response_id {_WRITTEN} ON CONFLICT DO NOTHING""",
    "shared": f"""INSERT INTO texts SELECT key, data
        FROM unnest(?::text[], ?::text[], ?::bytea[]) t (id, key, data)
        WHERE id {_WRITTEN} ORDER BY key ON CONFLICT DO NOTHING""",
    "held": f"""INSERT INTO text_holders SELECT key, holder
        FROM unnest(?::text[], ?::text[], ?::text[]) h (id, key, holder) WHERE id {_WRITTEN}""",
}
_PARTS = ("claimed", "hot", "packed", *_BESIDE_ROWS)
_IN_COLUMNS = {"counted": 2, "shared": 3, "held": 3}  # these take that many arrays


@cache
def _postgres_statement(used: tuple[str, ...], pooled: bool, hopeful: bool) -> str:
    """Parts with nothing to write are left out: each costs Postgres time even when empty.

    A `hopeful` one fails as a whole if a hot row's place is taken, and costs a quarter less.
    """
    # A takeover deletes the lease, so it waits for this lock, and later commits find no lease.
    ours = f"worker = $1 AND {FLUSHED}" if pooled else "worker = $1"
    parts = {"lease": f"SELECT FROM leases WHERE {ours} FOR KEY SHARE"}
    free = "true"
    if "claimed" in used:
        parts["wanted"] = "SELECT * FROM unnest(?::claims[])"
        parts["claimed"] = (
            "INSERT INTO claims SELECT c.* FROM lease, wanted c ORDER BY key"
            " ON CONFLICT DO NOTHING RETURNING response_id"
        )
        lost = "SELECT response_id FROM wanted EXCEPT SELECT response_id FROM claimed"
        free = f"r.log_id NOT IN ({lost})"
    outside = f"r.seq >= {_PACKED_UP_TO.format('r.log_id')}"
    for name, table, where in [
        ("hot", "hot_rows", f"{free} AND {outside}"),
        ("packed", "log_rows", f"{free} AND (r.seq = 0 OR {outside})"),  # at 0 the key sees to it
    ]:
        if name in used:
            if_taken = "" if hopeful and name == "hot" else " ON CONFLICT DO NOTHING"
            parts[name] = (
                f"INSERT INTO {table} SELECT r.* FROM lease, unnest(?::{table}[]) r WHERE {where}"
                f"{if_taken} RETURNING log_id"
            )
    parts["written"] = " UNION ALL ".join(f"TABLE {n}" for n in ("hot", "packed") if n in used)
    parts |= {name: part for name, part in _BESIDE_ROWS.items() if name in used}
    first, *rest = ", ".join(f"{name} AS ({part})" for name, part in parts.items()).split("?")
    numbered = "".join(f"${number}{part}" for number, part in enumerate(rest, 2))
    return f"WITH {first}{numbered} SELECT array(SELECT log_id FROM written)"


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
        used = tuple([name for name in _PARTS if name in values]) or _PARTS
        arguments: list[Any] = []
        for name in used:
            if name in _IN_COLUMNS:
                arguments += (
                    zip(*values[name], strict=True) if values[name] else [()] * _IN_COLUMNS[name]
                )
            else:
                arguments.append(values[name])
        seconds = TIMEOUT_SECONDS + sending_seconds(sum([entry.size for entry in entries]))
        async with self._database.link() as link:
            postgres = link.postgres
            try:
                statement = _postgres_statement(used, postgres.pooled, "hot" in values)
                return set(await postgres.value(statement, worker, *arguments, seconds=seconds))
            except self._database.faults as error:
                if sqlstate(error) != _PLACE_TAKEN:
                    raise
            statement = _postgres_statement(used, postgres.pooled, False)
            return set(await postgres.value(statement, worker, *arguments, seconds=seconds))

    async def close(self) -> None:
        """Its connections close with the database."""


_ROW = ", ".join(f"?{number}" for number in range(1, len(StoredRow._fields) + 1))
_INSERT_HOT, _INSERT_PACKED = (
    f"INSERT OR IGNORE INTO {table} SELECT {_ROW} WHERE ?2 >= {_PACKED_UP_TO.format('?1')}"
    for table in ("hot_rows", "log_rows")
)
_INSERT_CLAIM = "INSERT OR IGNORE INTO claims VALUES (?, ?)"
_INSERT_CHARGE = f"INSERT INTO usage_inbox VALUES ({', '.join('?' * len(Charge._fields))})"
_UPSERT_SUMMARY = (
    f"INSERT INTO responses VALUES ({', '.join('?' * len(Summary._fields))}) {_ON_END}"
)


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
