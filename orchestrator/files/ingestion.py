"""Reading the files that have been added to stores, into chunks and vectors.

The queue is the `pending` rows of `store_files`. A process claims one under its lease, so the row
is free again once that process has been fenced. Each write checks the claim in its transaction, and
whoever takes a file over begins it again. Chunks are searched only once their file is `completed`.

Nothing polls. A process looks when it starts, when it adds a file, when it is asked about one that
is unfinished, and when it fences another process.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import anyio
from sqlalchemy import ColumnElement, Table, and_, delete, exists, select, text, update
from sqlalchemy.ext.asyncio import AsyncConnection

from orchestrator import clock
from orchestrator.concurrency.waiting import start_in
from orchestrator.core.access import Caller
from orchestrator.core.problems import Problem
from orchestrator.diagnostics import get_logger
from orchestrator.files.chunks import PLACE_BITS, Chunk, Chunking, chunks_of, of_file
from orchestrator.files.removal import delete_chunks
from orchestrator.files.rows import AnyRow, in_transaction
from orchestrator.files.terms import Terms
from orchestrator.files.uploads import Uploads
from orchestrator.files.wakeup import Wakeup
from orchestrator.log.database import Database, DatabaseUnavailable
from orchestrator.log.file_tables import file_chunks, file_vectors, store_files, vector_stores
from orchestrator.log.leases import OwnLease
from orchestrator.log.pool import patiently
from orchestrator.log.schema import leases
from orchestrator.memory.budget import Share, briefly, counting_for, reserve
from orchestrator.memory.large_work import aside, give_way
from orchestrator.safety.documents import ReaderFailed, Unreadable, Unsupported, extract

if TYPE_CHECKING:
    from orchestrator.files.embeddings import Embedder

logger = get_logger(__name__)

EMBEDDING_PAUSES = (1.0, 4.0, 15.0)  # before each further try
_JOBS_AT_ONCE = 3
_PORTION_TOKENS = 40_000  # a write keeps every commit on SQLite waiting
_EMBEDDED_AT_ONCE = 32
_MOST_ATTEMPTS = 4
_RETRY_SECONDS = 1
_file = store_files.c


class _ClaimLost(Exception):
    """The file has been cancelled, taken out, or taken over."""


class Ingestion:
    def __init__(
        self,
        database: Database,
        uploads: Uploads,
        embedder: Embedder | None,
        lease: OwnLease,
        wakeup: Wakeup,
        share_for: Callable[[str], Share],
    ) -> None:
        self._database = database
        self._uploads = uploads
        self._embedder = embedder
        self._lease = lease
        self._wakeup = wakeup
        self._share_for = share_for
        self._last_tenant = ""
        self._last_store: dict[str, str] = {}  # by tenant
        self._jobs: dict[str, AnyRow] = {}  # those being worked on, by store

    async def keep_working(self) -> None:
        """A chore. It reads a few files at once, so that a long one holds up no other store."""
        self._jobs.clear()
        claim = partial(patiently, self._claim)
        async with anyio.create_task_group() as group:
            while True:
                woken = self._wakeup.next
                try:
                    while len(self._jobs) < _JOBS_AT_ONCE and (job := await claim()):
                        self._jobs[job.store_id] = job
                        start_in(group, "read a file", partial(self._work_on, job))
                except DatabaseUnavailable:
                    await anyio.sleep(_RETRY_SECONDS)
                else:
                    await woken.wait()

    async def _claim(self) -> AnyRow | None:
        """A row that is ours already was left by a failure."""
        ours = self._lease.worker
        held = exists().where(leases.c.worker == _file.worker, leases.c.worker != ours)
        while found := await self._next_in_turn(~held):
            unchanged = (_file.number == found.number) & _file.pending & ~held
            # Only a claim that was never let go counts as an attempt.
            crashed = _file.worker.is_not(None) & (_file.worker != ours)
            attempts = _file.attempts + crashed.cast(_file.attempts.type)
            claim = update(store_files).where(unchanged).values(worker=ours, attempts=attempts)
            for job in await self._database.run(claim.returning(store_files)):
                self._last_tenant = job.tenant
                self._last_store[job.tenant] = job.store_id
                return job
        if not self._jobs:
            self._last_store.clear()
        return None

    async def _next_in_turn(self, is_free: ColumnElement[bool]) -> AnyRow | None:
        """Tenants take turns, and so do the stores of each. No tenant gets every place."""
        order = (_file.tenant, _file.store_id, _file.number)
        first = select(*order).where(text("pending"), is_free).order_by(*order).limit(1)
        taken = Counter(job.tenant for job in self._jobs.values())
        for tenant, count in taken.items():
            if count >= _JOBS_AT_ONCE - 1:
                first = first.where(_file.tenant != tenant)
        first = first.where(*(_file.store_id != store_id for store_id in self._jobs))
        for after in dict.fromkeys((self._last_tenant, "")):
            for found in await self._database.run(first.where(_file.tenant > after)):
                last = self._last_store.get(found.tenant, "")
                later = first.where(_file.tenant == found.tenant, _file.store_id > last)
                if found.store_id > last:
                    return found
                return next(iter(await self._database.run(later)), found)
        return None

    async def _work_on(self, job: AnyRow) -> None:
        try:
            await self._run(job)
        except DatabaseUnavailable:
            await anyio.sleep(_RETRY_SECONDS)
        finally:
            del self._jobs[job.store_id]
            self._wakeup.set()

    async def _run(self, job: AnyRow) -> None:
        try:
            with suppress(_ClaimLost), counting_for(self._share_for(job.tenant)):
                await self._do_or_fail(job)
        except anyio.get_cancelled_exc_class():
            with anyio.move_on_after(2, shield=True), suppress(DatabaseUnavailable):
                await self._hand_over(job)
            raise

    async def _hand_over(self, job: AnyRow) -> None:
        await self._database.run(update(store_files).where(_claimed(job)).values(worker=None))
        # Another process will fence this lease, and so look for work.
        expired = {"worker": clock.new_id("worker", clock.now()), "expires_at": 0}
        await self._database.run(self._database.insert(leases).on_conflict_do_nothing(), expired)

    async def _do_or_fail(self, job: AnyRow) -> None:
        code = "server_error"
        try:
            return await self._do(job)
        except (DatabaseUnavailable, _ClaimLost):
            raise
        except Unreadable as error:
            why = f"The file cannot be read: {error}."
            if not isinstance(error, ReaderFailed):
                code = "unsupported_file" if isinstance(error, Unsupported) else "invalid_file"
        except Problem as problem:
            if problem.status == 429:  # there is no memory for it just now
                return await anyio.sleep(_RETRY_SECONDS)
            why = problem.message
        except Exception:
            logger.exception("a file could not be ingested", file=job.file_id)
            why = "The server failed; its log says where."
        if job.status == "in_progress":  # it stays pending, for its chunks to be deleted
            await self._write(job, status="failed", error_code=code, error=why)
        else:
            logger.warning("a file's vectors could not be made", file=job.file_id, reason=why)
            await self._write(job, pending=False, worker=None)

    async def _do(self, job: AnyRow) -> None:
        done: dict[str, Any] = {"pending": False, "worker": None}
        chunks = job.chunks
        if job.status != "completed":
            await delete_chunks(self._database, job.number, only_if=exists().where(_claimed(job)))
        if job.status == "in_progress":
            if job.attempts >= _MOST_ATTEMPTS:
                raise ReaderFailed("each process that began to read it has ended")
            with briefly():
                chunks, size = await self._index(job)
            done |= {"status": "completed", "progress": 100, "chunks": chunks, "text_bytes": size}
        if self._embedder and chunks:
            done["embedded_by"] = await self._embed(self._embedder, job, chunks)
        await self._write(job, **done)

    async def _index(self, job: AnyRow) -> tuple[int, int]:
        """How many chunks there are, and their bytes."""
        file = await self._uploads.get(job.file_id, Caller(job.tenant))
        data = await self._uploads.read(file)
        extracted = await extract(data, file.filename, file.media_type, background=True)
        if extracted.cut:
            raise Unreadable(f"{extracted.cut}. Divide it into smaller files")
        if extracted.text.isspace():
            raise Unreadable("it has no text")
        reserve(4 * len(extracted.text))
        whole = "\n\n".join(filter(None, (extracted.title, extracted.text))).encode()
        del data, extracted
        salted = select(vector_stores.c.salt).where(vector_stores.c.id == job.store_id)
        store = await self._database.run(salted)
        if not store:
            raise _ClaimLost
        terms = Terms(store[0].salt)
        chunks = enumerate(chunks_of(whole, Chunking(job.chunk_tokens, job.overlap_tokens)))
        count = 0
        size = 0
        while True:
            rows, end = await aside(partial(_next_rows, job, chunks, terms))
            if not rows:
                return count, size
            count += len(rows)
            size += sum(row["size"] for row in rows)
            progress = (20 if self._embedder else 99) * end // len(whole)
            await self._write(job, file_chunks, rows, progress=progress)

    async def _embed(self, embedder: Embedder, job: AnyRow, chunks: int) -> str:
        from orchestrator.files.embeddings import packed

        await self._write(job, embedded_by=None)
        mine = exists().where(_claimed(job))
        await self._database.run(
            delete(file_vectors).where(of_file(file_vectors, job.number), mine)
        )
        model = None
        key = file_chunks.c.number
        for place in range(0, chunks, _EMBEDDED_AT_ONCE):
            first = job.number << PLACE_BITS | place
            query = select(file_chunks.c.text).where(key >= first, key < first + _EMBEDDED_AT_ONCE)
            texts = [row.text for row in await self._database.run(query.order_by(key))]
            if not texts:
                raise _ClaimLost
            for pause in (*EMBEDDING_PAUSES, None):
                try:
                    model = model or await embedder.model()
                    vectors = await embedder.embed(model, texts)
                    break
                except Problem:
                    if pause is None:
                        raise
                    await anyio.sleep(pause)
            row = {"number": first, "dimensions": vectors.shape[1], "data": packed(vectors)}
            progress = max(job.progress, 20 + 79 * (place + len(texts)) // chunks)
            await self._write(job, file_vectors, [row], progress=progress)
        assert model
        return model

    async def _write(
        self, job: AnyRow, table: Table | None = None, rows: Sequence[Any] = (), **values: Any
    ) -> None:
        async def write(connection: AsyncConnection) -> bool:
            noting = update(store_files).where(_claimed(job)).values(values)
            is_ours = bool((await connection.execute(noting)).rowcount)
            if is_ours and table is not None:
                await connection.execute(table.insert(), rows)
            return is_ours

        if not await in_transaction(self._database, write):
            raise _ClaimLost


def _claimed(job: AnyRow) -> ColumnElement[bool]:
    unchanged = (_file.worker == job.worker, _file.status == job.status, _file.pending)
    return and_(_file.number == job.number, *unchanged)


def _next_rows(
    job: AnyRow, chunks: Iterator[tuple[int, Chunk]], terms: Terms
) -> tuple[list[dict[str, Any]], int]:
    """And how far they reach in the text."""
    rows = []
    end = 0
    for place, chunk in islice(chunks, _PORTION_TOKENS // job.chunk_tokens):
        rows.append(
            {
                "number": job.number << PLACE_BITS | place,
                "overlap": chunk.overlap,
                "size": len(chunk.text.encode()),
                "terms": terms.of_chunk(chunk.text),
                "text": chunk.text,
            }
        )
        end = chunk.end
        give_way()
    return rows, end
