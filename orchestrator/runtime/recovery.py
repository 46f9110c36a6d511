"""Keeping our lease, and taking over the responses of workers that have lost theirs."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import structlog

from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.journal import JournalLost
from orchestrator.log.leases import NOBODY, Leases
from orchestrator.log.writer import TAKEN_OVER, Writer
from orchestrator.runtime.worker import Worker

logger = structlog.get_logger()

_ROUND_SECONDS = 0.7  # under a second, so that a cancel or an expired lease is acted on within two
_TAKEOVERS_PER_ROUND = 256


class Recovery:
    def __init__(
        self,
        leases: Leases,
        writer: Writer,
        worker: Worker,
        take_over: Callable[[str, bytes | None, bool], Awaitable[None]],
        *,
        lease_seconds: float,
        serves: bool,
    ) -> None:
        self.reachable = True  # did the database answer in the last round?
        self._leases = leases
        self._writer = writer
        self._worker = worker
        self._take_over = take_over
        self._lease_seconds = lease_seconds
        self._serves = serves  # an SDK or CLI process lacks what others' background work needs
        self._period = min(_ROUND_SECONDS, lease_seconds / 4)
        self._fence_from = 0.0
        self._strays: set[str] = set()
        self._rejected = asyncio.Event()
        writer.on_rejection = self._rejected.set

    async def keep_lease(self) -> None:
        """Apart from `watch`, so that a long takeover cannot cost us the lease."""
        while True:
            period = self._lease_seconds / 4 if self.reachable else self._period
            with suppress(TimeoutError):
                async with asyncio.timeout(period):
                    await self._rejected.wait()
            self._rejected.clear()
            try:
                if not await self._leases.renew(self._writer.worker):
                    await self._start_anew()
            except DatabaseUnavailable:
                self._note_outage()

    async def watch(self) -> None:
        while True:
            began = time.monotonic()
            try:
                await self._look_after_our_own()
                if time.monotonic() - began > self._lease_seconds / 2:
                    self._note_outage()  # it hung, as it may have for everyone
                await self._adopt_orphans()
                self.reachable = True
            except DatabaseUnavailable:
                self._note_outage()
            except Exception:
                logger.exception("recovery failed")
            await asyncio.sleep(self._period)

    def _note_outage(self) -> None:
        # Nobody could renew meanwhile, so give the living one lease to do it.
        self.reachable = False
        self._fence_from = time.monotonic() + self._lease_seconds + self._period

    async def _start_anew(self) -> None:
        fenced = self._writer.worker
        logger.warning("lease lost", worker=fenced)
        for run in list(self._worker.runs.values()):
            if run.journal.seq:
                run.journal.lose(JournalLost(TAKEN_OVER))
        self._writer.worker = await self._leases.take()

    async def _look_after_our_own(self) -> None:
        ours, strays = self._writer.worker, set()
        for response_id, cancel in await self._leases.held_by(ours):
            if run := self._worker.runs.get(response_id):
                if cancel:
                    run.stop("cancel")
            elif response_id in self._strays:
                await self._leases.move(response_id, ours, NOBODY)
            else:
                strays.add(response_id)  # it has just begun or ended, unless it is here next time
        self._strays = strays

    async def _adopt_orphans(self) -> None:
        if self._worker.draining:
            return
        if time.monotonic() >= self._fence_from:
            await self._leases.fence_expired()
        for orphan in await self._leases.orphans(_TAKEOVERS_PER_ROUND, background=self._serves):
            if orphan.id in self._worker.runs or self._worker.draining:
                continue
            if await self._leases.move(orphan.id, orphan.worker, self._writer.worker):
                try:
                    await self._take_over(
                        orphan.id, orphan.credentials, bool(orphan.cancel_requested)
                    )
                except DatabaseUnavailable:
                    raise
                except Exception:
                    logger.exception("takeover failed", response=orphan.id)
