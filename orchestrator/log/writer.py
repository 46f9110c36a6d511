"""The one writer of a process. It commits for all its responses together.

A journal with new events is either `soon` or `now`. A timer makes the first kind `now` after a
short while. The writer takes one row from every journal that is `now`, commits them all in one
statement, and tells each journal. Only one commit is under way at a time, so under load the next
one grows by itself.

After a failure the writer sends empty commits until the database takes one, and then the same rows
again. So an outage is waited out, however long. A row that did not go in is then explained: it went
in earlier and the reply was lost, another response holds its claim, or this worker has been fenced.

A large row is *set aside*: it is sent alone, on another connection, while the commits go on. So are
the rows of a commit that fails straight after an empty one went through. If a row keeps failing
like that, the fault is its own. It is refused, and a small row fails its response instead.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import anyio
from sqlalchemy import bindparam, select

from orchestrator.concurrency.waiting import start_in, until_first_ends
from orchestrator.diagnostics import get_logger
from orchestrator.log import database as limits
from orchestrator.log.commit import FAST_PLANS, Committer, Entry, committer_for
from orchestrator.log.database import TIMEOUT_SECONDS, Database, DatabaseUnavailable
from orchestrator.log.failures import (
    SMALL_BYTES,
    WriteRefused,
    is_bad_data,
    is_disk_full,
    is_text_conflict,
    reason_of,
)
from orchestrator.log.hot_table import keep_hot_rows
from orchestrator.log.journal import Journal, JournalLost
from orchestrator.log.keyring import Keyring
from orchestrator.log.leases import OwnLease
from orchestrator.log.schema import all_rows, claims, log_rows
from orchestrator.memory.large_work import aside

logger = get_logger(__name__)

# Events that nobody waits for yet linger this long, so a short response is one row and one commit.
_LINGER_SECONDS = 0.05
_LOOKS = 2  # in that time. Nothing is hurried unless a journal has waited from one to the next
_BUSY_SECONDS = 0.01  # since the last commit. Several short responses can take that long
_PAUSE_SECONDS = 0.001
_MOST_PAUSES = 2
_RETRY_SECONDS = 0.2
_STALLED_SECONDS = 3
_MAX_COMMIT_BYTES = 2 * 1024 * 1024
_LARGE_ROW_BYTES = 256 * 1024
_HUGE_ROW_BYTES = 4 * 1024 * 1024  # these take turns among themselves, and keep no others waiting
_SENT_ASIDE_AT_ONCE = 2  # of huge rows, and of the rest
_STRIKES = 2  # failures of a row alone, each straight after an empty commit went through
_HASH_AT, _PACKED_HASH_AT = (
    select(rows.c.hash).where(rows.c.log_id == bindparam("log_id"), rows.c.seq == bindparam("seq"))
    for rows in (all_rows, log_rows)
)
HOLDER = select(claims.c.response_id).where(claims.c.key == bindparam("key"))
TAKEN_OVER = "This worker lost its lease, and the response has been taken over."


def _end_wait(wait: asyncio.Future[None] | None) -> None:
    if wait is not None and not wait.done():
        wait.set_result(None)


class _SetAside(NamedTuple):
    worker: str
    journal: Journal
    entry: Entry


class Writer:
    def __init__(
        self,
        database: Database,
        keyring: Keyring,
        lease: OwnLease,
        on_commit: Callable[[float], None] | None = None,
    ) -> None:
        """Nothing is committed unless `keep_committing` runs. `on_commit` gets each one's time."""
        self.deflates = not database.file  # SQLite's view of the events could not inflate a row
        self._lease = lease
        self._shared_database = database
        self._on_commit = on_commit
        self._database = database.reserve(FAST_PLANS)
        self._faults: tuple[type[BaseException], ...]
        self._faults = (DatabaseUnavailable, OverflowError, *database.faults)
        self._keyring = keyring
        self._committer = committer_for(self._database)
        # SQLite takes one write at a time, on whatever connection.
        self._side_committer = self._committer if database.file else committer_for(database)
        self._side_turns = anyio.Semaphore(_SENT_ASIDE_AT_ONCE)
        self._huge_turns = anyio.Semaphore(_SENT_ASIDE_AT_ONCE)
        self._newly_aside: asyncio.Queue[_SetAside] = asyncio.Queue()
        self._aside: set[Journal] = set()
        self._held_up: dict[Journal, float] = {}  # those set aside that wait out an outage, since
        self._soon: dict[Journal, None] = {}
        self._lingering: set[Journal] = set()  # those that were `soon` at the last look
        self._now: dict[Journal, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._wake: asyncio.Future[None] | None = None
        self._pause: asyncio.Future[None] | None = None
        self._has_first_output = False  # among those that are `now`
        self._began: float | None = None
        self._ended = 0.0

    @property
    def worker(self) -> str:
        """The lease that new journals are written under."""
        return self._lease.worker

    @property
    def stalled_for(self) -> float:
        """How many seconds the commit under way has taken so far, retries included.

        A row that is set aside counts only while the database takes nothing.
        """
        now = time.monotonic()
        return now - min([self._began or now, *self._held_up.values()])

    @property
    def is_stalled(self) -> bool:
        """New work would only queue behind the commit under way."""
        if self._held_up:
            return self.stalled_for > _STALLED_SECONDS
        return self._began is not None and time.monotonic() - self._began > _STALLED_SECONDS

    def commit_soon(self, journal: Journal) -> None:
        self._soon[journal] = None
        if self._timer is None:
            self._look_later()

    def commit_now(self, journal: Journal) -> None:
        self._now[journal] = None
        _end_wait(self._wake)

    def commit_first_output(self, journal: Journal) -> None:
        """It waits for no other response."""
        self._has_first_output = True
        _end_wait(self._pause)
        self.commit_now(journal)

    async def connect(self) -> None:
        """Before requests can take the last connection that the database allows."""
        if not self._database.file:
            await self._database.run(select(1))

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        with anyio.move_on_after(TIMEOUT_SECONDS, shield=True):
            await self._committer.close()

    def _look(self) -> None:
        self._timer = None
        if self._lingering:
            for journal in self._soon:
                self.commit_now(journal)
            self._lingering.clear()
        elif self._soon:
            self._lingering = set(self._soon)
            self._look_later()

    def _look_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS / _LOOKS, self._look)

    async def keep_committing(self) -> None:
        await until_first_ends(self._keep_committing_together, self._keep_committing_aside)

    async def _keep_committing_aside(self) -> None:
        async with anyio.create_task_group() as group:
            while True:
                set_aside = await self._newly_aside.get()
                start_in(group, "commit aside", partial(self._commit_aside, *set_aside))

    async def _keep_committing_together(self) -> None:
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
        began = self._began = time.monotonic()
        try:
            await self._commit(self.worker, batch)
        except Exception:
            logger.exception("commit failed")
            for journal in batch:
                journal.lose(JournalLost("The response could not be logged."))
        self._began = None
        self._ended = time.monotonic()
        if self._on_commit:
            self._on_commit(self._ended - began)

    async def _gather(self) -> None:
        """On a busy server, give the other responses a moment to join this commit."""
        if time.monotonic() - self._ended > _BUSY_SECONDS:
            return
        loop = asyncio.get_running_loop()
        for _ in range(_MOST_PAUSES):
            if self._has_first_output or self._soon.keys() <= self._now.keys():
                return
            self._pause = loop.create_future()
            loop.call_later(_PAUSE_SECONDS, _end_wait, self._pause)
            await self._pause

    def _take(self) -> dict[Journal, Entry]:
        batch: dict[Journal, Entry] = {}
        due = self._now
        self._now = {}
        self._has_first_output = False
        size = 0
        for journal in due:
            if size > _MAX_COMMIT_BYTES:
                self._now[journal] = None
                continue
            self._soon.pop(journal, None)
            self._lingering.discard(journal)
            if journal.lost or not journal.behind or journal in self._aside:
                continue
            if journal.seq == 0:
                journal.worker = self.worker
            if journal.worker != self.worker:
                journal.lose(JournalLost(TAKEN_OVER))
                continue
            try:
                entry = journal.cut(self._keyring)
            except Exception as error:
                logger.error("cannot encode", response=journal.state.id, kind=type(error).__name__)
                journal.lose(JournalLost("The response holds a value that cannot be logged."))
                continue
            own_size = entry.size
            if own_size > _LARGE_ROW_BYTES:
                self._set_aside(self.worker, journal, entry)
            else:
                batch[journal] = entry
                size += own_size
        return batch

    async def _commit(self, worker: str, batch: dict[Journal, Entry]) -> None:
        """Send the same rows until each is answered for, or set aside."""
        probed = False
        while batch:
            try:
                written = await self._committer.commit(worker, list(batch.values()))
                for journal in [journal for journal in batch if journal.state.id in written]:
                    journal.settle(batch.pop(journal))
                for journal in list(batch):
                    await self._explain(journal, batch[journal])
                    del batch[journal]
            except self._faults as error:
                if probed or is_bad_data(error):
                    for journal, entry in list(batch.items()):
                        if not _is_full_for_all(error, entry):
                            self._set_aside(worker, journal, batch.pop(journal))
                if batch:
                    await anyio.sleep(_RETRY_SECONDS if probed else 0)
                    await self._until_it_takes_commits(self._committer, worker)
                    probed = True

    async def _until_it_takes_commits(self, committer: Committer, worker: str) -> None:
        reported = False
        while True:
            try:
                await committer.commit(worker, [])
                return
            except self._faults as error:
                if not reported:
                    logger.warning("database unavailable, retrying", reason=reason_of(error))
                reported = True
            await anyio.sleep(_RETRY_SECONDS)

    def _set_aside(self, worker: str, journal: Journal, entry: Entry) -> None:
        self._aside.add(journal)
        self._newly_aside.put_nowait(_SetAside(worker, journal, entry))

    async def _commit_aside(self, worker: str, journal: Journal, entry: Entry) -> None:
        try:
            try:
                if await self._send_alone(worker, journal, entry):
                    journal.settle(entry)
                else:
                    await self._explain_patiently(journal, entry)
            except WriteRefused as refusal:
                await self._fail(worker, journal, refusal)
        except Exception:
            logger.exception("commit failed")
            journal.lose(JournalLost("The response could not be logged."))
        finally:
            self._aside.discard(journal)
            self._held_up.pop(journal, None)
        journal.wait_from_now(limits.OUTAGE_SECONDS)
        if journal.behind:
            self.commit_now(journal)

    async def _send_alone(self, worker: str, journal: Journal, entry: Entry) -> bool:
        """Did it go in? Raises `WriteRefused` if it never will."""
        turns = self._huge_turns if entry.size > _HUGE_ROW_BYTES else self._side_turns
        strikes = 0
        probed = False
        while not journal.lost:
            if journal not in self._held_up:
                journal.wait_from_now(math.inf)
            try:
                async with turns:
                    return bool(await self._side_committer.commit(worker, [entry]))
            except self._faults as error:
                if is_text_conflict(error):
                    await aside(journal.share_afresh)
                    return False
                full = _is_full_for_all(error, entry)
                if probed and not full:
                    # To have run out of time twice has taken long enough.
                    strikes += _STRIKES if isinstance(error, TimeoutError) else 1
                if strikes >= _STRIKES or is_bad_data(error):
                    raise WriteRefused(entry.size, error) from None
            self._hold_up(journal)
            await anyio.sleep(_RETRY_SECONDS if probed else 0)
            await self._until_it_takes_commits(self._side_committer, worker)
            probed = True
            if not full:
                del self._held_up[journal]
        return False

    def _hold_up(self, journal: Journal) -> None:
        if journal not in self._held_up:
            self._held_up[journal] = time.monotonic()
            journal.wait_from_now(limits.OUTAGE_SECONDS)

    async def _fail(self, worker: str, journal: Journal, refusal: WriteRefused) -> None:
        """Should the refused row have gone in after all, it holds the place, and this stays out."""
        logger.error("write refused", response=journal.state.id, reason=refusal.message)
        failure = journal.cut_failure(self._keyring, refusal) if journal.seq else None
        try:
            if failure:
                await keep_hot_rows(self._shared_database, journal.state.id, worker)
                await self._send_alone(worker, journal, failure)
        except (WriteRefused, DatabaseUnavailable) as again:
            logger.error("write refused", response=journal.state.id, reason=again.message)
        journal.lose(JournalLost(refusal))

    async def _explain_patiently(self, journal: Journal, entry: Entry) -> None:
        while True:
            try:
                return await self._explain(journal, entry)
            except DatabaseUnavailable:
                self._hold_up(journal)
                await anyio.sleep(_RETRY_SECONDS)

    async def _explain(self, journal: Journal, entry: Entry) -> None:
        """Find out why a row did not go in."""
        if journal.lost:
            return
        row = entry.row
        place = {"log_id": row.log_id, "seq": row.seq}
        found = await self._database.run(_HASH_AT if entry.hot else _PACKED_HASH_AT, place)
        if found and found[0].hash == row.hash:
            return journal.settle(entry)  # it did, earlier, and the reply was lost
        holders = await self._database.run(HOLDER, {"key": entry.claim}) if entry.claim else ()
        if not found and holders and holders[0].response_id != row.log_id:
            return journal.settle_claim(holders[0].response_id)
        await self._lease.renew()
        if found or holders:
            return journal.lose(JournalLost(TAKEN_OVER))
        # Its claim was released or a text erased meanwhile. Or we were fenced, and then `_take`
        # lets only a response of which nothing is logged go on, under the new lease.
        self.commit_now(journal)


def _is_full_for_all(error: BaseException, entry: Entry) -> bool:
    """An outage, though an empty commit goes through."""
    return is_disk_full(error) and entry.size <= SMALL_BYTES
