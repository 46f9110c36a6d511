"""Holding a tenant to `max_file_bytes_per_tenant`.

To add up its files for each upload would take longer with every file. So a tally counts what is
added, and never what is deleted. Only when that passes the limit are the files added up.
"""

from __future__ import annotations

from sqlalchemy import func, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from orchestrator.core.problems import Problem
from orchestrator.log.database import Database
from orchestrator.log.file_tables import file_tallies, files, store_files

_tally = file_tallies.c


class Allowance:
    def __init__(self, database: Database, limit: int) -> None:
        self._database = database
        self._limit = limit

    async def take(self, connection: AsyncConnection, tenant: str, more: int) -> None:
        """Before the rows are written. A file counts once, and again for each store that has it."""
        # This locks the tenant's row, or else writes at the same time would each find room.
        adding = self._database.insert(file_tallies).values(tenant=tenant, size=more)
        adding = adding.on_conflict_do_update(
            index_elements=["tenant"], set_={"size": _tally.size + more}
        )
        if (await connection.execute(adding.returning(_tally.size))).scalar_one() <= self._limit:
            return
        sums = (
            select(func.sum(table.c.size)).where(table.c.tenant == tenant).scalar_subquery()
            for table in (files, store_files)
        )
        size = more + int(sum(filter(None, (await connection.execute(select(*sums))).one())))
        if size > self._limit:
            why = f"Your files would be over max_file_bytes_per_tenant ({self._limit})."
            raise Problem(f"{why} Delete some.", status=413, code="storage_limit_exceeded")
        await connection.execute(
            update(file_tallies).where(_tally.tenant == tenant).values(size=size)
        )
