"""Reading rows for a request, whose share of memory is told their size before they are loaded.

Most reads are small, and take one query: it withholds the content if there is much of it. Only then
are the sizes asked for, reserved, and the rows read again.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from sqlalchemy import Select, case, func, literal_column, select

from orchestrator.log.database import (
    TIMEOUT_SECONDS,
    Database,
    DatabaseUnavailable,
    sending_seconds,
)
from orchestrator.log.rows import Row, rows_of
from orchestrator.log.schema import log_rows
from orchestrator.memory.budget import briefly, current_share, reserve
from orchestrator.memory.large_work import aside_if_large
from orchestrator.memory.weights import WIDEST, parsed_bytes

PORTION_BYTES = 4 * 1024 * 1024  # of content, in one read of several rows or logs
_SMALL_BYTES = 512 * 1024
_ROW_BYTES = 500  # besides its content
_CONTENT = Row._fields.index("content")


class CountedQuery:
    """`query` selects whole rows of the log."""

    def __init__(self, database: Database, query: Select[*tuple[Any, ...]]) -> None:
        self._database = database
        self._query = query
        self._sizes = query.with_only_columns(func.length(log_rows.c.content).label("size"))
        total = select(func.sum(self._sizes.subquery().c.size)).scalar_subquery()
        columns: list[Any] = list(query.selected_columns)
        columns[_CONTENT] = case((total <= literal_column(str(_SMALL_BYTES)), columns[_CONTENT]))
        self._if_small = query.with_only_columns(*columns)

    async def if_small(self, values: Mapping[str, Any]) -> list[Row] | None:
        """None if they have to be read by their size."""
        if current_share.get() is None:
            return await self._if_quick(values)
        rows = rows_of(await self._database.run(self._if_small, values))
        size = 0
        for row in rows:
            if row.content is not None:
                size += len(row.content)
            elif row.salt is not None:
                return None
        reserve(size * (WIDEST + 1) + len(rows) * _ROW_BYTES)
        return rows

    async def _if_quick(self, values: Mapping[str, Any]) -> list[Row] | None:
        try:
            return rows_of(await self._database.run(self._query, values))
        except DatabaseUnavailable as problem:
            if isinstance(problem.__cause__, TimeoutError) and self._database.is_answering:
                return None
            raise

    async def portion(self, values: Mapping[str, Any]) -> tuple[list[Row], bool]:
        """The first rows, and whether any were left out for their size."""
        rows = await self.if_small(values)
        if rows is not None:
            return rows, False
        sizes = [size or 0 for (size,) in await self._database.run(self._sizes, values)]
        count = max(sum(total <= PORTION_BYTES for total in accumulate(sizes)), 1)
        rows = await self._read(self._query.limit(count), values, sum(sizes[:count]))
        return rows, count < len(sizes)

    async def of_size(self, values: Mapping[str, Any], size: int) -> list[Row]:
        return await self._read(self._query, values, size)

    async def _read(self, query: Any, values: Mapping[str, Any], size: int) -> list[Row]:
        # What had time to be written over a slow link gets time to be read back.
        seconds = TIMEOUT_SECONDS + sending_seconds(size)
        with briefly():
            reserve(3 * size)  # the driver has copies
            rows = rows_of(await self._database.run(query, values, seconds=seconds))
            parsed = await aside_if_large(lambda: sum(parsed_bytes(r.content or b"") for r in rows))
        reserve(size + parsed + len(rows) * _ROW_BYTES)
        return rows
