"""Keeping our lease, and taking over the responses of workers that have lost theirs.

Each process is a worker with a lease, which it renews four times a period. Every commit checks
that the lease still exists. In each round of `watch`, a worker

1. stops those of its responses that another process has marked as cancelled;
2. deletes the leases that have expired. This is the fence: their workers can commit no more;
3. adopts some running responses whose worker has no lease, and hands each to `Takeover`.

A worker that finds itself fenced lets go of its responses, and goes on under a new lease. All times
are the database's, so that workers' own clocks need not agree.
"""

from __future__ import annotations

import time
from functools import partial

import anyio

from orchestrator.concurrency.beat import next_beat
from orchestrator.concurrency.waiting import together
from orchestrator.core.problems import Problem
from orchestrator.diagnostics import get_logger
from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.leases import Leases, Orphan, OwnLease
from orchestrator.runtime.launcher import Takeover
from orchestrator.runtime.worker import Worker

logger = get_logger(__name__)

_ROUND_SECONDS = 1  # so that a cancel or an expired lease is acted on within two
_TAKEOVERS_PER_ROUND = 32  # few, so that the survivors share a dead worker's responses
_LEAVE_ALONE_SECONDS = 60


class Recovery:
    def __init__(
        self,
        leases: Leases,
        lease: OwnLease,
        worker: Worker,
        takeover: Takeover,
        *,
        lease_seconds: float,
        serves: bool,
    ) -> None:
        self._answered = True  # when the database was last asked
        self._renewed = True  # which a read-only database answers, and does not allow
        self._leases = leases
        self._lease = lease
        self._worker = worker
        self._takeover = takeover
        self._lease_seconds = lease_seconds
        self._serves = serves  # an SDK or CLI process lacks what others' background work needs
        self._period = min(_ROUND_SECONDS, lease_seconds / 4)
        self._heard_at: int | None = None  # both by the database's clock
        self._back_since = 0
        self._strays: set[str] = set()  # listed as ours in the last round, and not running here
        self._unreadable: dict[str, float] = {}  # left to other workers, until that time

    @property
    def reachable(self) -> bool:
        return self._answered and self._renewed

    async def keep_lease(self) -> None:
        """Apart from `watch`, so that a long takeover cannot cost us the lease."""
        pause = self._lease_seconds / 4
        while True:
            await anyio.sleep(pause)
            try:
                await self._lease.renew()
                self._renewed = True
                pause = self._lease_seconds / 4
            except DatabaseUnavailable as problem:
                if self._renewed:
                    logger.warning("cannot renew the lease", reason=problem.message)
                self._renewed = False
                pause = self._period
            self._worker.let_go_of_fenced()

    async def watch(self) -> None:
        while True:
            adopted = 0
            try:
                await self._check_our_own()
                self._answered = True
                if not self._worker.draining:
                    await self._fence_expired()
                    adopted = await self._adopt_orphans()
            except DatabaseUnavailable:
                self._answered = False
            if adopted < _TAKEOVERS_PER_ROUND:
                await next_beat(self._period)

    async def _check_our_own(self) -> None:
        self._worker.let_go_of_fenced()
        ours = self._lease.worker
        strays = set()
        for response_id, cancel in await self._leases.held_by(ours):
            if response_id in self._worker.running:
                if cancel:
                    self._worker.running[response_id].stop("cancel")
            elif response_id in self._worker.starting:
                continue
            elif response_id in self._strays:
                await self._leases.give_up(response_id, ours)
            else:
                strays.add(response_id)  # it has just ended, unless it is here next time
        self._strays = strays

    async def _fence_expired(self) -> None:
        ours = self._lease.worker
        lease = self._lease_seconds * 1000
        times = await self._leases.read(ours)
        self._lease.has_peers = times.first_expiry is not None
        # After an outage, wait one lease before taking over, so that live workers can renew theirs.
        if self._heard_at is not None and times.now - self._heard_at > lease * 0.7:
            self._back_since = times.now
        self._heard_at = times.now
        settled = times.now - max(self._back_since, times.up_since) > lease
        if settled and times.first_expiry is not None and times.first_expiry < times.now:
            await self._leases.fence(times.now, sparing=ours)

    async def _adopt_orphans(self) -> int:
        now = time.monotonic()
        self._unreadable = {key: until for key, until in self._unreadable.items() if until > now}
        orphans = await self._leases.adopt(
            self._lease.worker,
            _TAKEOVERS_PER_ROUND,
            background=self._serves,
            but=list(self._unreadable),
        )
        await together(partial(self._take_over, orphan) for orphan in orphans)
        return len(orphans)

    async def _take_over(self, orphan: Orphan) -> None:
        """What does not start here is found as a stray, and given up again."""
        if orphan.id in self._worker.running or self._worker.draining:
            return
        try:
            await self._takeover.take_over(orphan)
        except DatabaseUnavailable as problem:
            logger.warning("cannot take over yet", response=orphan.id, reason=problem.code)
        except Exception as error:
            if isinstance(error, Problem) and error.status == 429:  # others may have the memory
                self._unreadable[orphan.id] = time.monotonic() + self._lease_seconds / 2
                return
            # The kind only: a decoder's message may quote content.
            logger.error("cannot take over", response=orphan.id, kind=type(error).__name__)
            self._unreadable[orphan.id] = time.monotonic() + _LEAVE_ALONE_SECONDS
