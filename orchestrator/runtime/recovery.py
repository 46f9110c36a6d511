"""Keeping our lease, and taking over the responses of workers that have lost theirs."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable

from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.journal import JournalLost
from orchestrator.log.leases import Leases, Orphan
from orchestrator.log.writer import TAKEN_OVER, Writer
from orchestrator.logs import get_logger
from orchestrator.runtime.worker import Worker

logger = get_logger(__name__)

_ROUND_SECONDS = 0.7  # under a second, so that a cancel or an expired lease is acted on within two
_TAKEOVERS_PER_ROUND = 32  # few, so that the survivors share a dead worker's responses
_SHUN_SECONDS = 60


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
        self.reachable = True  # did the database answer when it was last asked?
        self._leases = leases
        self._writer = writer
        self._worker = worker
        self._take_over = take_over
        self._lease_seconds = lease_seconds
        self._serves = serves  # an SDK or CLI process lacks what others' background work needs
        self._period = min(_ROUND_SECONDS, lease_seconds / 4)
        self._heard_at: int | None = None  # both by the database's clock
        self._back_since = 0
        self._strays: set[str] = set()
        self._shunned: dict[str, float] = {}  # what we could not read is left to others, until then
        self._renewing = asyncio.Lock()
        writer.renew_lease = self._renew

    async def keep_lease(self) -> None:
        """Apart from `watch`, so that a long takeover cannot cost us the lease."""
        pause = self._lease_seconds / 4
        while True:
            await asyncio.sleep(pause)
            try:
                await self._renew()
                pause = self._lease_seconds / 4
            except DatabaseUnavailable:
                self.reachable, pause = False, self._period

    async def watch(self) -> None:
        while True:
            adopted = 0
            try:
                await self._look_after_our_own()
                self.reachable = True
                if not self._worker.draining:
                    await self._fence_expired()
                    adopted = await self._adopt_orphans()
            except DatabaseUnavailable:
                self.reachable = False
            except Exception:
                logger.exception("recovery failed")
            if adopted < _TAKEOVERS_PER_ROUND:
                await asyncio.sleep(self._period)

    async def _renew(self) -> None:
        """If we have been fenced, let go of what we held and go on under a new lease."""
        async with self._renewing:
            fenced = self._writer.worker
            if await self._leases.renew(fenced):
                return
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
            elif response_id in self._worker.entering:
                continue
            elif response_id in self._strays:
                await self._leases.give_up(response_id, ours)
            else:
                strays.add(response_id)  # it has just ended, unless it is here next time
        self._strays = strays

    async def _fence_expired(self) -> None:
        ours, lease = self._writer.worker, self._lease_seconds * 1000
        now, up_since, first_expiry = await self._leases.read(ours)
        # After a silence, perhaps nobody could renew. The living get one lease to do it.
        if self._heard_at is not None and now - self._heard_at > lease * 0.7:
            self._back_since = now
        self._heard_at = now
        settled = now - max(self._back_since, up_since) > lease
        if settled and first_expiry is not None and first_expiry < now:
            await self._leases.fence(now, sparing=ours)

    async def _adopt_orphans(self) -> int:
        now = time.monotonic()
        self._shunned = {key: until for key, until in self._shunned.items() if until > now}
        orphans = await self._leases.adopt(
            self._writer.worker, _TAKEOVERS_PER_ROUND, background=self._serves, but=[*self._shunned]
        )
        await asyncio.gather(*map(self._resume, orphans))
        return len(orphans)

    async def _resume(self, orphan: Orphan) -> None:
        """What does not start here is found as a stray, and given up again."""
        if orphan.id in self._worker.runs or self._worker.draining:
            return
        try:
            await self._take_over(orphan.id, orphan.credentials, bool(orphan.cancel_requested))
        except DatabaseUnavailable:
            self.reachable = False
        except Exception as error:
            # The kind only: a decoder's message may quote content.
            logger.error("cannot take over", response=orphan.id, kind=type(error).__name__)
            self._shunned[orphan.id] = time.monotonic() + _SHUN_SECONDS
