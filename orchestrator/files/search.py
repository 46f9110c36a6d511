"""Searching stores: by keywords, and by meaning too where there is an embeddings server."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from heapq import nlargest
from typing import TYPE_CHECKING, NamedTuple

from msgspec import json
from sqlalchemy import select, update

from orchestrator.core.access import Caller
from orchestrator.core.problems import Problem
from orchestrator.files.chunks import PLACE_BITS
from orchestrator.files.corpus import Corpus, corpus_of
from orchestrator.files.filters import Value
from orchestrator.files.keywords import KeywordSearch
from orchestrator.files.options import HybridWeights, Ranking, SearchOptions
from orchestrator.files.rows import AnyRow
from orchestrator.files.stores import Stores, check_not_expired
from orchestrator.files.terms import Terms
from orchestrator.files.uploads import files_of
from orchestrator.files.wakeup import Wakeup
from orchestrator.log.database import Database
from orchestrator.log.file_tables import file_chunks, files, store_files
from orchestrator.memory.budget import reserve

if TYPE_CHECKING:
    from orchestrator.files.embeddings import Embedder, Nearness, Vectors

MOST_QUESTIONS = 10
LONGEST_QUESTION = 4096
_NEAREST = 100
_file = store_files.c


class Hit(NamedTuple):
    file_id: str
    filename: str
    score: float
    attributes: dict[str, Value]
    text: str


class Findings(NamedTuple):
    hits: list[Hit]
    searched: int  # files
    unread: int  # files that were not searched, since they are still being read
    failed: int  # or could not be


class Searcher:
    def __init__(
        self, database: Database, stores: Stores, embedder: Embedder | None, wakeup: Wakeup
    ) -> None:
        self._database = database
        self._stores = stores
        self._embedder = embedder
        self._wakeup = wakeup

    def embedding_share(self, ranking: Ranking) -> float:
        weights = ranking.hybrid_search or HybridWeights(1, 1)
        if not weights.text_weight and not (self._embedder and weights.embedding_weight):
            why = "text_weight is 0, so embedding_weight and [file_search] embeddings are needed."
            raise Problem(why, param="ranking_options.hybrid_search")
        share = weights.embedding_weight / (weights.embedding_weight + weights.text_weight)
        return share if self._embedder else 0

    async def run(
        self,
        store_ids: Sequence[str],
        caller: Caller,
        questions: Sequence[str],
        options: SearchOptions,
    ) -> Findings:
        """A chunk's score is its best for any of the questions."""
        fit = all(each.strip() and len(each) <= LONGEST_QUESTION for each in questions)
        if not (fit and 0 < len(questions) <= MOST_QUESTIONS):
            why = f"Give 1 to {MOST_QUESTIONS} queries, of 1 to {LONGEST_QUESTION} characters each."
            raise Problem(why, param="query")
        stores = [await self._stores.get(each, caller) for each in dict.fromkeys(store_ids)]
        for store in stores:
            check_not_expired(store)
            await self._stores.note_use(store)
        share = self.embedding_share(options.ranking)
        model = None
        vectors = None
        if self._embedder and share:
            model = await self._embedder.model()
            vectors = await self._embedder.embed(model, questions)
        scores: dict[int, float] = {}
        statuses: Counter[str] = Counter()
        for store in stores:
            corpus = await corpus_of(self._database, store, options.choice)
            statuses += corpus.statuses
            if corpus.statuses["in_progress"]:
                self._wakeup.set()
            if not corpus.statuses["completed"]:
                continue
            nearness = await self._nearness(store, corpus, model, vectors)
            for index, question in enumerate(questions):
                near = nearness[index] if nearness else None
                ranked = await self._rank(store, corpus, question, near, share)
                for number, score in ranked.items():
                    scores[number] = max(score, scores.get(number, 0))
        threshold = options.ranking.score_threshold or 0
        good = {number: score for number, score in scores.items() if score and score >= threshold}
        hits = await self._hits(good, caller, options.limit)
        return Findings(hits, statuses["completed"], statuses["in_progress"], statuses["failed"])

    async def _nearness(
        self, store: AnyRow, corpus: Corpus, model: str | None, vectors: Vectors | None
    ) -> list[Nearness]:
        if model is None or vectors is None:
            return []
        from orchestrator.files.embeddings import scan

        if corpus.models != {model}:  # some files were read without it, or with another
            stale = (_file.status == "completed") & _file.embedded_by.is_distinct_from(model)
            marking = update(store_files).where(_file.store_id == store.id, stale, ~_file.pending)
            await self._database.run(marking.values(pending=True))
            self._wakeup.set()
        return await scan(self._database, store.id, model, corpus.chosen, vectors)

    async def _rank(
        self, store: AnyRow, corpus: Corpus, question: str, near: Nearness | None, share: float
    ) -> dict[int, float]:
        keywords = KeywordSearch(self._database, corpus, Terms(store.salt).of_question(question))
        candidates = await keywords.candidates()
        if near is None:
            return await keywords.scores(candidates)
        scores = await keywords.scores({*candidates, *near.nearest(_NEAREST)})
        for number, score in scores.items():
            nearness = near.of(number)
            if nearness is not None:
                scores[number] = share * nearness + (1 - share) * score
        return scores

    async def _hits(self, scores: dict[int, float], caller: Caller, limit: int) -> list[Hit]:
        """Twice as many are read, since a file may be in two of the stores."""
        best = nlargest(2 * limit, scores, key=lambda number: (scores[number], -number))
        if not best:
            return []
        chunk = file_chunks.c
        texts = select(chunk.number, chunk.text).where(chunk.number.in_(best))
        text_of = {row.number: row.text for row in await self._database.run(texts)}
        reserve(4 * sum(map(len, text_of.values())))
        # Not a join, which SQLite would begin with all of the tenant's files.
        readable = files_of(Caller(caller.tenant))  # whoever may search a store may read its files
        name = select(files.c.filename).where(files.c.id == _file.file_id, readable)
        named = select(_file.number, _file.file_id, _file.attributes, name.label("filename")).where(
            _file.number.in_({number >> PLACE_BITS for number in best}),
            _file.store_id.is_not(None),
            _file.status == "completed",
        )
        file_of = {row.number: row for row in await self._database.run(named)}
        hits: dict[tuple[str, str], Hit] = {}
        for number in best:
            file = file_of.get(number >> PLACE_BITS)
            if file and file.filename and number in text_of:
                attributes = json.decode(file.attributes)
                hit = Hit(file.file_id, file.filename, scores[number], attributes, text_of[number])
                hits.setdefault((hit.file_id, hit.text), hit)
        return list(hits.values())[:limit]
