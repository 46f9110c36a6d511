"""Which of a store's files a search covers.

A store may have a file for each chunk. So the database adds them up, and a row for each comes here
only if a filter has to be tried on it.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from msgspec import Raw, json
from sqlalchemy import ColumnElement, Text, cast, func, or_, select, text, true, union_all

from orchestrator.files.filters import FileChoice
from orchestrator.files.rows import AnyRow
from orchestrator.log.database import Database
from orchestrator.log.file_tables import store_files

_FILES_AT_ONCE = 4000
_file = store_files.c
_decode_file = json.Decoder(tuple[int, int, str, dict[str, Any]]).decode


class Corpus(NamedTuple):
    """A file is named by the number of its row in `store_files`."""

    chunks: int  # of the whole store
    mean_size: float
    models: set[str | None]  # that made the vectors of its files
    statuses: Counter[str]  # of the files that pass the filter
    chosen: dict[int, int] | None  # with a filter: the completed ones, with their counts of chunks
    hidden: set[int]  # files that may have chunks, but are unfinished or taken out


async def corpus_of(database: Database, store: AnyRow, choice: FileChoice | None) -> Corpus:
    groups = (_file.status, _file.embedded_by)
    sums = select(*groups, func.count(), func.sum(_file.chunks), func.sum(_file.text_bytes))
    rows = await database.run(sums.where(_file.store_id == store.id).group_by(*groups))
    chunks = sum(int(row[3]) for row in rows)
    mean_size = sum(int(row[4]) for row in rows) / max(chunks, 1)
    models = {row.embedded_by for row in rows if row.status == "completed"}
    if choice:
        chosen, statuses = await _passing(database, store.id, choice)
    else:
        chosen = None
        statuses = sum((Counter({row.status: row[2]}) for row in rows), Counter[str]())
    return Corpus(chunks, mean_size, models, statuses, chosen, await _hidden(database, store))


async def _hidden(database: Database, store: AnyRow) -> set[int]:
    theirs = select(_file.number).where(_file.tenant == store.tenant)
    unfinished = theirs.where(
        text("pending"), _file.store_id == store.id, _file.status != "completed"
    )
    both = union_all(unfinished, theirs.where(_file.store_id.is_(None))).subquery()
    listed = await database.run(select(_joined(cast(both.c.number, Text))))
    return set(json.decode(f"[{listed[0][0]}]"))


async def _passing(
    database: Database, store_id: str, choice: FileChoice
) -> tuple[dict[int, int], Counter[str]]:
    clues = [_file.attributes.contains(clue, autoescape=True) for clue in choice.clues]
    files = select(_file.number, _file.chunks, _file.status, _file.attributes).where(
        _file.store_id == store_id, or_(*clues) if clues else true()
    )
    chosen: dict[int, int] = {}
    statuses: Counter[str] = Counter()
    after = 0
    while True:
        page = files.where(_file.number > after).order_by(_file.number).limit(_FILES_AT_ONCE)
        row = page.subquery().c
        numbers = cast(row.number, Text) + "," + cast(row.chunks, Text)
        as_json = "[" + numbers + ',"' + row.status + '",' + row.attributes + "]"
        [(listed, after)] = await database.run_planned(
            select(_joined(as_json), func.max(row.number))
        )
        # One at a time, since so many live objects would set off the garbage collector.
        found = json.decode(f"[{listed}]", type=list[Raw])
        for number, chunks, status, attributes in map(_decode_file, found):
            if choice.test(attributes):
                statuses[status] += 1
                if status == "completed":
                    chosen[number] = chunks
        if len(found) < _FILES_AT_ONCE:
            return chosen, statuses


def _joined(texts: ColumnElement[str]) -> ColumnElement[str]:
    """One row, since each costs more here than the database spends on it."""
    return func.coalesce(func.aggregate_strings(texts, ","), "")
