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
from itertools import islice

from anyio.lowlevel import checkpoint
from msgspec import json
from sqlalchemy import select, text

from orchestrator.files.chunks import PLACE_BITS
from orchestrator.files.corpus import Corpus
from orchestrator.files.terms import SAMPLE_LEVEL, SAMPLED, TIMES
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
_POSTGRES_ONLY = f"AND number >> {PLACE_BITS} = ANY(CAST(:files AS bigint[]))"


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
        # A filter costs the database more than it does us, so it gets only lists that may be cut.
        is_cut = self._frequency[rare[-1]] > most
        keys = [term + level for term in rare for level in TIMES]
        lists = await self._lists(keys, most, filtered=is_cut)
        for term in rare:
            found = sum(len(lists[term + level]) for level in TIMES)
            if found < most and not is_cut:  # so it is exact
                self._frequency[term] = found
        if common:
            keys = [term + "3" for term in common]
            lists |= await self._lists(keys, _OFTEN_BUDGET // len(common), filtered=True)
        sums: dict[int, float] = {}
        for key, numbers in lists.items():
            gain = self._weight(key[:-1]) * _saturated(TIMES[key[-1]], 1)
            for number in numbers:
                sums[number] = sums.get(number, 0) + gain
            if len(numbers) > _CANDIDATES:
                await checkpoint()
        chosen = self._corpus.chosen
        if chosen is None:
            return nlargest(_CANDIDATES, sums, key=sums.__getitem__)
        wanted = [number for number in sums if number >> PLACE_BITS in chosen]
        best = nlargest(_CANDIDATES, wanted, key=sums.__getitem__)
        if is_cut or len(rare) < len(self._shares):
            # The chosen files may have only the common words, whose lists were not read.
            every = (
                file << PLACE_BITS | at for file, count in chosen.items() for at in range(count)
            )
            others = (number for number in every if number not in sums)
            best += islice(others, _CANDIDATES - len(best))
        return best

    async def scores(self, numbers: Collection[int]) -> dict[int, float]:
        """From 0 to 1. A chunk of the usual size that has each word once gets 0.86."""
        chunk = file_chunks.c
        query = select(chunk.number, chunk.size, chunk.terms).where(chunk.number.in_(numbers))
        whole = sum(map(self._weight, self._shares)) or 1
        asked = {
            term + level: (self._weight(term), times)
            for term in self._shares
            for level, times in TIMES.items()
        }
        scores = {}
        for number, size, terms in await self._database.run(query):
            length = size / self._corpus.mean_size
            found = filter(None, map(asked.get, terms.split()))
            total = math.fsum(weight * _saturated(times, length) for weight, times in found)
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

    async def _lists(self, terms: list[str], most: int, *, filtered: bool) -> dict[str, list[int]]:
        found = await self._ask(terms, most, self._corpus.chosen if filtered else None)
        lists = {term: json.decode(f"[{numbers or ''}]") for term, numbers in found.items()}
        if hidden := self._corpus.hidden:
            for numbers in lists.values():
                numbers[:] = [number for number in numbers if number >> PLACE_BITS not in hidden]
        return lists

    async def _ask(
        self,
        terms: list[str],
        most: int = 2**31 - 1,
        files: Collection[int] | None = None,
        *,
        counting: bool = False,
    ) -> dict[str, str]:
        values: dict[str, object] = {"terms": json.encode(terms).decode(), "most": most}
        if self._database.file:
            sql, only, joined = _SQLITE_LISTS, _SQLITE_ONLY, "group_concat(number)"
        else:
            sql, only, joined = _POSTGRES_LISTS, _POSTGRES_ONLY, "string_agg(number || '', ',')"
        if files is None:
            only = ""
        elif self._database.file:
            values["files"] = json.encode(list(files)).decode()
        else:
            values["files"] = list(files)  # an array, so that Postgres makes a hash table of it
        query = text(sql.format(total="count(*)" if counting else joined, only=only))
        return {
            row[0]: row[1] for row in await self._database.run_planned(query.bindparams(**values))
        }


def _saturated(times: float, length: float) -> float:
    return times * (_K1 + 1) / (times + _K1 * (1 - _B + _B * length))
