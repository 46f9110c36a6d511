"""The one writer of a process. It commits for all its responses together.

A journal with new events is either `soon` or `now`. A timer makes the first kind `now` after a
short while. The writer takes one row from every journal that is `now`, commits them all in one
statement, and tells each journal. Only one commit is under way at a time, so under load the next
one grows by itself.

If the database does not answer, the same rows are sent again until it does. A row that did not go
in is then explained: it went in earlier and the reply was lost, another response holds its claim,
or this worker has been fenced.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

import anyio
from sqlalchemy import bindparam, select

from orchestrator.diagnostics import get_logger
from orchestrator.log.commit import Entry, Unwritable, committer_for
from orchestrator.log.database import TIMEOUT_SECONDS, Database, DatabaseUnavailable
from orchestrator.log.journal import Journal, JournalLost
from orchestrator.log.keyring import Keyring
from orchestrator.log.leases import OwnLease
from orchestrator.log.schema import claims, log_rows

logger = get_logger(__name__)

# Events that nobody waits for yet linger this long, so a short response is one row and one commit.
_LINGER_SECONDS = 0.05
_GATHER_SECONDS = 0.001
_RETRY_SECONDS = 0.2
_STALLED_SECONDS = 3
_MAX_COMMIT_BYTES = 16 * 1024 * 1024
_HASH_AT = select(log_rows.c.hash).where(
    log_rows.c.log_id == bindparam("log_id"), log_rows.c.seq == bindparam("seq")
)
HOLDER = select(claims.c.response_id).where(claims.c.key == bindparam("key"))
TAKEN_OVER = "This worker lost its lease, and the response has been taken over."


class Writer:
    def __init__(
        self,
        database: Database,
        keyring: Keyring,
        lease: OwnLease,
        on_commit: Callable[[float], None] | None = None,
    ) -> None:
        """Nothing is committed unless `keep_committing` runs. `on_commit` gets each one's time."""
        self._lease = lease
        self._on_commit = on_commit
        self._database = database
        self._outages: tuple[type[BaseException], ...] = (DatabaseUnavailable, *database.faults)
        self._keyring = keyring
        self._committer = committer_for(database)
        self._soon: dict[Journal, None] = {}
        self._now: dict[Journal, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._wake: asyncio.Future[None] | None = None
        self._began: float | None = None
        self._ended = 0.0

    @property
    def worker(self) -> str:
        """The lease that new journals are written under."""
        return self._lease.worker

    @property
    def stalled_for(self) -> float:
        """How many seconds the commit under way has taken so far, retries included."""
        return 0 if self._began is None else time.monotonic() - self._began

    @property
    def is_stalled(self) -> bool:
        """New work would only queue behind the commit under way."""
        return self.stalled_for > _STALLED_SECONDS

    def commit_soon(self, journal: Journal) -> None:
        self._soon[journal] = None
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._hurry_all)

    def commit_now(self, journal: Journal) -> None:
        self._now[journal] = None
        if self._wake is not None and not self._wake.done():
            self._wake.set_result(None)

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        with anyio.move_on_after(TIMEOUT_SECONDS, shield=True):
            await self._committer.close()

    def _hurry_all(self) -> None:
        self._timer = None
        for journal in self._soon:
            self.commit_now(journal)

    async def keep_committing(self) -> None:
        while True:
            if not self._now:
                self._wake = asyncio.get_running_loop().create_future()
                await self._wake
            await self._gather()
            await self._commit_due()

    async def _commit_due(self) -> None:
        batch = self._take()
        if not batch:
            return
        self._began = time.monotonic()
        try:
            await self._commit(self.worker, batch)
        except Exception:
            logger.exception("commit failed")
            for journal in batch:
                journal.lose(JournalLost("The response could not be logged."))
        seconds = self.stalled_for
        self._began = None
        self._ended = time.monotonic()
        if self._on_commit:
            self._on_commit(seconds)

    async def _gather(self) -> None:
        """On a busy server, give the other responses a moment to join this commit."""
        if (
            self._soon.keys() <= self._now.keys()
            or time.monotonic() - self._ended > _GATHER_SECONDS
        ):
            return
        await anyio.sleep(_GATHER_SECONDS)

    def _take(self) -> dict[Journal, Entry]:
        batch: dict[Journal, Entry] = {}
        due = self._now
        self._now = {}
        size = 0
        for journal in due:
            if size > _MAX_COMMIT_BYTES:
                self._now[journal] = None
                continue
            self._soon.pop(journal, None)
            if journal.lost or not journal.behind:
                continue
            if journal.seq == 0:
                journal.worker = self.worker
            if journal.worker != self.worker:
                journal.lose(JournalLost(TAKEN_OVER))
                continue
            try:
                entry = batch[journal] = journal.cut(self._keyring)
            except Exception as error:
                logger.error("cannot encode", response=journal.state.id, kind=type(error).__name__)
                journal.lose(JournalLost("The response holds a value that cannot be logged."))
                continue
            size += len(entry.row.content or b"")
        return batch

    async def _commit(self, worker: str, batch: dict[Journal, Entry]) -> None:
        """Send the same rows until the database has answered for each."""
        failures = 0
        while batch:
            try:
                written = await self._committer.commit(worker, list(batch.values()))
                for journal in [journal for journal in batch if journal.state.id in written]:
                    journal.settle(batch.pop(journal))
                for journal in list(batch):
                    await self._explain(journal, batch[journal])
                    del batch[journal]
            except Unwritable as error:
                if len(batch) == 1:
                    why = f"The database refused the response's events ({error})."
                    return next(iter(batch)).lose(JournalLost(why))
                for journal, entry in batch.items():
                    await self._commit(worker, {journal: entry})
                return
            except self._outages as error:
                if failures == 1:  # a single failure is only a stale connection
                    logger.warning("database unavailable, retrying", reason=type(error).__name__)
                await anyio.sleep(_RETRY_SECONDS if failures else 0)
                failures += 1

    async def _explain(self, journal: Journal, entry: Entry) -> None:
        """Find out why a row did not go in."""
        if journal.lost:
            return
        row = entry.row
        found = await self._database.run(_HASH_AT, {"log_id": row.log_id, "seq": row.seq})
        if found and found[0].hash == row.hash:
            return journal.settle(entry)  # it did, earlier, and the reply was lost
        holders = await self._database.run(HOLDER, {"key": entry.claim}) if entry.claim else ()
        if not found and holders and holders[0].response_id != row.log_id:
            return journal.settle_claim(holders[0].response_id)
        await self._lease.renew()
        if found or holders:
            return journal.lose(JournalLost(TAKEN_OVER))
        # Its claim was released meanwhile, or we were fenced. Then `_take` lets only a response
        # of which nothing is logged go on, under the new lease.
        self.commit_now(journal)
