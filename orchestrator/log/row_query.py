"""Reading rows: from both tables at once, inflated, and with their shared text filled in.

A request's share of memory is told their size before they are loaded. Most reads are small, and
take one query, which withholds the rows' bytes if there are many. Only then is it asked again, for
as many rows as make one portion.

Hot rows may be packed at any moment, so those of one log are never split between two reads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    FromClause,
    Integer,
    Select,
    Table,
    bindparam,
    case,
    func,
    literal_column,
    null,
    select,
    true,
    union_all,
)

from orchestrator.log.database import TIMEOUT_SECONDS, Database, sending_seconds
from orchestrator.log.rows import Row
from orchestrator.log.schema import as_bytes, hot_rows, log_rows
from orchestrator.log.stored_rows import filled, inflated, keys_in
from orchestrator.log.texts import TextReader
from orchestrator.memory.budget import briefly, current_share, reserve
from orchestrator.memory.large_work import aside_if_large, give_way
from orchestrator.memory.weights import WIDEST, parsed_bytes

PORTION_BYTES = 4 * 1024 * 1024  # in one read of several rows or logs
ALL_ROWS = 2**31 - 1
_SMALL_BYTES = 512 * 1024
_ANY_SIZE = 2**62
_ROW_BYTES = 500  # besides its content
_FACTS_BYTES = 40  # for each event
_WEIGHT = len(Row._fields) + 1  # where a record has these, after its row's fields and its size
_HOT = _WEIGHT + 1
_new_row = partial(tuple.__new__, Row)  # `Row(*record)` takes twice as long, and a log has many


class Page(NamedTuple):
    rows: list[Row]
    more: bool  # may other rows follow? If so, none of the last log's here is hot


def size_of(table: Any) -> ColumnElement[int]:
    """Of a row's content once it is read, or null if it has none."""
    return func.coalesce(table.c.size, func.length(table.c.content))


class RowQuery:
    def __init__(
        self,
        database: Database,
        where: Callable[[Table], ColumnElement[bool]],
        *,
        for_each: FromClause | None = None,
        content: bool = True,
        trim: Callable[[Row], bytes] | None = None,
    ) -> None:
        """`where` is given each table. Rows come in the order of their log and place.

        `where` may name the columns of `for_each`, and is then looked up for each of its rows.
        `trim` gives the content that is wanted of a row with marks.
        """
        self._database = database
        self._texts = TextReader(database)
        self._trim = trim
        self._where = where
        self._for_each = for_each
        self._content = content

    @cached_property
    def _query(self) -> Select[*tuple[Any, ...]]:
        """Slow to build, and many processes never ask most of them."""
        tables = (log_rows, hot_rows)
        kept, hot = (_selected(t, self._content).where(self._where(t)) for t in tables)
        if self._for_each is not None and not self._database.file:
            kept, hot = (_looked_up_for_each(part, self._for_each) for part in (kept, hot))
        kept = kept.order_by(*kept.selected_columns[:2]).limit(bindparam("rows"))
        both = union_all(select(kept.subquery()), hot).subquery()
        is_small = func.sum(both.c.weight).over() <= bindparam("most", type_=BigInteger)
        columns = (case((is_small, c)) if c.name in ("facts", "content") else c for c in both.c)
        return select(*columns).order_by(both.c.log_id, both.c.seq)

    async def page(self, values: Mapping[str, Any], limit: int = ALL_ROWS) -> Page:
        """The first rows: about `limit` of them, and about one portion."""
        records = await self._run(values, limit, _most_at_once())
        if not _are_withheld(records):
            return await self._small(records, values, limit)
        weights = [record[_WEIGHT] for record in records if not record[_HOT]]
        count = max(sum(total <= PORTION_BYTES for total in accumulate(weights)), 1)
        size = sum(weights[:count]) + sum(record[_WEIGHT] for record in records if record[_HOT])
        return await self.of_size(values, size, count if count < len(weights) else limit)

    async def all(self, values: Mapping[str, Any]) -> list[Row]:
        rows, sizes = await self.rows_or_sizes(values)
        return (await self.of_size(values, sum(sizes.values()))).rows if sizes else rows

    async def rows_or_sizes(self, values: Mapping[str, Any]) -> tuple[list[Row], Counter[str]]:
        """All the rows if they are small. Otherwise none, and how large each log's are."""
        records = await self._run(values, ALL_ROWS, _most_at_once())
        sizes: Counter[str] = Counter()
        if not _are_withheld(records):
            return (await self._small(records, values, ALL_ROWS)).rows, sizes
        for record in records:
            sizes[record[0]] += record[_WEIGHT]
        return [], sizes

    async def of_size(self, values: Mapping[str, Any], size: int, limit: int = ALL_ROWS) -> Page:
        with briefly():
            reserve(3 * size)  # the driver has copies
            page = await self._read(await self._run(values, limit, _ANY_SIZE, size), values, limit)
            parsed = await aside_if_large(partial(_memory_for, page.rows))
        reserve(parsed)
        return page

    async def _run(
        self, values: Mapping[str, Any], limit: int, most: int, size: int = 0
    ) -> Sequence[Any]:
        # What had time to be written over a slow link gets time to be read back.
        seconds = TIMEOUT_SECONDS + sending_seconds(size if most == _ANY_SIZE else most)
        asked = {**values, "rows": limit, "most": most}
        return await self._database.run(self._query, asked, seconds=seconds)

    async def _small(self, records: Sequence[Any], values: Mapping[str, Any], limit: int) -> Page:
        page = await self._read(records, values, limit)
        size = sum([len(row.content) for row in page.rows if row.content])
        reserve(size * (WIDEST + 1) + len(page.rows) * _ROW_BYTES)
        return page

    async def _read(self, records: Sequence[Any], values: Mapping[str, Any], limit: int) -> Page:
        page, whole = await self._expand(records, limit)
        if not whole:  # a text may have been erased, with its rows, after they were read
            size = sum(record[_WEIGHT] for record in records)
            page, _ = await self._expand(await self._run(values, limit, _ANY_SIZE, size), limit)
        return page

    async def _expand(self, records: Sequence[Any], limit: int) -> tuple[Page, bool]:
        """Also whether every mark could be filled."""
        more = len(records) >= limit and sum(not record[_HOT] for record in records) == limit
        if more:
            last = max(index for index, record in enumerate(records) if not record[_HOT])
            records = records[: last + 1]
        rows, sizes = await aside_if_large(partial(self._inflate, records))
        if not sizes:
            return Page(rows, more), True
        keys = {key for index in sizes for key in keys_in(rows[index].content or b"")}
        texts = await self._texts.read(keys, sum(sizes.values()))
        return Page(rows, more), await aside_if_large(partial(self._fill, rows, sizes, texts))

    def _inflate(self, records: Sequence[Any]) -> tuple[list[Row], dict[int, int]]:
        """Also the size of each row that has marks, by its index."""
        rows: list[Row] = []
        sizes = {}
        for record in records:
            log_id, seq, facts, content, salt, digest, link, seal, size, _, _ = record
            content = content and inflated(content)
            row = _new_row((log_id, seq, inflated(facts), content, salt, digest, link, seal))
            if type(size) is int and content and size != len(content):
                sizes[len(rows)] = size
                if self._trim:
                    row = row._replace(content=self._trim(row))
            rows.append(row)
        return rows, sizes

    def _fill(self, rows: list[Row], sizes: Mapping[int, int], stored: Mapping[str, bytes]) -> bool:
        """A row that cannot be filled gets content that is no JSON, and fails its digest."""
        texts = {key: inflated(data) for key, data in stored.items()}
        whole = True
        for index, size in sizes.items():
            content = None
            with suppress(LookupError):
                content = filled(rows[index].content or b"", texts, size)
            if content is None or (len(content) != size and not self._trim):
                content = b"?"
                whole = False
            rows[index] = rows[index]._replace(content=content)
            give_way()
        return whole


def _looked_up_for_each(query: Any, for_each: FromClause) -> Any:
    """The offset keeps Postgres from making a join of it, which might read a whole table."""
    found = query.correlate(for_each).offset(literal_column("0")).lateral()
    return select(found).select_from(for_each.join(found, true()))


def _selected(table: Table, content: bool) -> Any:
    events = func.coalesce(table.c.ends - table.c.seq, literal_column("0"))
    weight: ColumnElement[int] = events * literal_column(str(_FACTS_BYTES))
    columns: list[Any] = [as_bytes(table.c[name]).label(name) for name in (*Row._fields, "size")]
    if content:
        weight = weight + func.coalesce(size_of(table), literal_column("0"))
    else:
        columns[Row._fields.index("content")] = null().label("content")
    hot = literal_column("1" if table is hot_rows else "0", Integer)
    return select(*columns, weight.label("weight"), hot.label("hot"))


def _most_at_once() -> int:
    return _SMALL_BYTES if current_share.get() else PORTION_BYTES


def _are_withheld(records: Sequence[Any]) -> bool:
    return bool(records) and records[0][2] is None


def _memory_for(rows: Sequence[Row]) -> int:
    contents = [row.content for row in rows if row.content]
    return sum(map(len, contents)) + sum(map(parsed_bytes, contents)) + len(rows) * _ROW_BYTES
