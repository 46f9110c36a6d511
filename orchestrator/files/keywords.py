"""Ranking a store's chunks by BM25, on the database's full-text index.

Neither database's own ranking would do. Each scores every chunk that has any word of the question,
which with "the" is all of them, and Postgres's takes no account of how rare a word is. So:

1. The sample tells how common each term is.
2. The index lists the chunks that have the rarest terms, until a budget is spent. For the other
   terms it lists only chunks that have them often.
3. The chunks that do best on those lists are read, and scored on every term.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from heapq import nlargest
from typing import NamedTuple

from anyio.lowlevel import checkpoint
from msgspec import json
from sqlalchemy import select, text

from orchestrator.files.chunks import PLACE_BITS
from orchestrator.files.terms import SAMPLE_LEVEL, SAMPLED, TIMES, level_in
from orchestrator.log.database import Database
from orchestrator.log.file_tables import file_chunks

_BUDGET = 24_000  # entries of the index
_OFTEN_BUDGET = 6_000
_CANDIDATES = 250
_SCORED_AT_ONCE = 32  # and then other requests get the loop
_K1 = 1.2
_B = 0.75

# Made with the first store, so that a SQLite without FTS5 can do everything else.
SQLITE_INDEX = (
    """CREATE VIRTUAL TABLE IF NOT EXISTS file_terms USING fts5(terms, tokenize = 'ascii',
        content = '', detail = none, columnsize = 0)""",
    """CREATE TRIGGER IF NOT EXISTS file_chunk_added AFTER INSERT ON file_chunks BEGIN
        INSERT INTO file_terms (rowid, terms) VALUES (new.number, new.terms);
    END""",
    """CREATE TRIGGER IF NOT EXISTS file_chunk_removed AFTER DELETE ON file_chunks BEGIN
        INSERT INTO file_terms (file_terms, rowid, terms) VALUES ('delete', old.number, old.terms);
    END""",
)
_SQLITE_LISTS = """SELECT asked.value, (SELECT {total} FROM (
        SELECT rowid AS number FROM file_terms WHERE file_terms MATCH asked.value {only} LIMIT :most
    )) FROM json_each(:terms) AS asked"""
_SQLITE_ONLY = f"AND rowid >> {PLACE_BITS} IN (SELECT value FROM json_each(:files))"
_POSTGRES_LISTS = """SELECT term, (SELECT {total} FROM (
        SELECT number FROM file_chunks
        WHERE array_to_tsvector(string_to_array(terms, ' ')) @@ CAST(term AS tsquery) {only}
        LIMIT :most
    ) AS found) FROM json_array_elements_text(CAST(CAST(:terms AS text) AS json)) AS term"""
_POSTGRES_ONLY = (
    f"AND number >> {PLACE_BITS} = ANY(CAST(translate(:files, '[]', '{{}}') AS bigint[]))"
)


class Corpus(NamedTuple):
    """What of a store is to be searched."""

    chunks: int
    mean_size: float
    files: Collection[int]
    is_narrowed: bool  # the store has chunks of other files too


class KeywordSearch:
    """One question to one store. `shares` has its terms."""

    def __init__(self, database: Database, corpus: Corpus, shares: Mapping[str, float]) -> None:
        self._database = database
        self._corpus = corpus
        self._shares = shares
        self._frequency: dict[str, int] = {}

    async def candidates(self) -> list[int]:
        if not self._shares:
            return []
        in_sample = await self._ask([term + SAMPLE_LEVEL for term in self._shares], counting=True)
        self._frequency = {term[:-1]: int(count) * SAMPLED for term, count in in_sample.items()}
        rare, common = self._by_budget()
        most = _BUDGET if len(rare) > 1 else _BUDGET // 2
        lists = await self._lists([term + level for term in rare for level in TIMES], most)
        for term in rare:
            found = sum(len(lists[term + level]) for level in TIMES)
            if found < most and not self._corpus.is_narrowed:  # so it is exact
                self._frequency[term] = found
        if common:
            lists |= await self._lists(
                [term + "3" for term in common], _OFTEN_BUDGET // len(common)
            )
        sums: dict[int, float] = {}
        for key, numbers in lists.items():
            gain = self._weight(key[:-1]) * _saturated(TIMES[key[-1]], 1)
            for number in numbers:
                sums[number] = sums.get(number, 0) + gain
            if len(numbers) > _CANDIDATES:
                await checkpoint()
        files = self._corpus.files
        wanted = [number for number in sums if number >> PLACE_BITS in files]
        return nlargest(_CANDIDATES, wanted, key=sums.__getitem__)

    async def scores(self, numbers: Collection[int]) -> dict[int, float]:
        """From 0 to 1. A chunk of the usual size that has each word once gets 0.86."""
        chunk = file_chunks.c
        query = select(chunk.number, chunk.size, chunk.terms).where(chunk.number.in_(numbers))
        weights = {term: self._weight(term) for term in self._shares}
        whole = sum(weights.values()) or 1
        scores = {}
        for number, size, terms in await self._database.run(query):
            length = size / self._corpus.mean_size
            levels = ((weight, level_in(terms, term)) for term, weight in weights.items())
            total = sum(weight * _saturated(TIMES[at], length) for weight, at in levels if at)
            scores[number] = 1 - math.exp(-2 * total / whole)
            if len(scores) % _SCORED_AT_ONCE == 0:
                await checkpoint()
        return scores

    def _by_budget(self) -> tuple[list[str], list[str]]:
        """The terms whose lists are read, and the others that are worth a look."""
        rare: list[str] = []
        common: list[str] = []
        spent = 0
        for term in sorted(self._frequency, key=self._frequency.__getitem__):
            frequency = self._frequency[term]
            if spent + frequency <= _BUDGET or not spent:
                rare.append(term)
                spent += frequency
            elif frequency < self._corpus.chunks // 2:
                common.append(term)
        return rare, common

    def _weight(self, term: str) -> float:
        chunks = self._corpus.chunks
        having = min(max(self._frequency[term], 1), chunks)
        return self._shares[term] * math.log(1 + (chunks - having + 0.5) / (having + 0.5))

    async def _lists(self, terms: list[str], most: int) -> dict[str, list[int]]:
        found = await self._ask(terms, most)
        return {term: json.decode(f"[{numbers or ''}]") for term, numbers in found.items()}

    async def _ask(
        self, terms: list[str], most: int = 2**31 - 1, *, counting: bool = False
    ) -> dict[str, str]:
        values = {"terms": json.encode(terms).decode(), "most": most}
        if self._database.file:
            sql, only, joined = _SQLITE_LISTS, _SQLITE_ONLY, "group_concat(number)"
        else:
            sql, only, joined = _POSTGRES_LISTS, _POSTGRES_ONLY, "string_agg(number || '', ',')"
        if self._corpus.is_narrowed and not counting:
            values["files"] = json.encode(list(self._corpus.files)).decode()
        else:
            only = ""
        query = text(sql.format(total="count(*)" if counting else joined, only=only))
        return {
            row[0]: row[1] for row in await self._database.run_planned(query.bindparams(**values))
        }


def _saturated(times: float, length: float) -> float:
    return times * (_K1 + 1) / (times + _K1 * (1 - _B + _B * length))
