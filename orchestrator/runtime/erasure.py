"""Erasing logs, and letting go of what any process has erased."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.reader import Reader
from orchestrator.log.store import Store
from orchestrator.runtime.caller import Caller

_POLL_SECONDS = 1


class Eraser:
    def __init__(
        self, store: Store, reader: Reader, caches: Sequence[Callable[[], None]], *, only_hide: bool
    ) -> None:
        """Each of `caches` empties something that may hold content."""
        self.erasures = 0  # grows when anything is erased: who holds content should let go of it
        self._store = store
        self._reader = reader
        self._caches = caches
        self._only_hide = only_hide

    async def erase(self, log_ids: Sequence[str], caller: Caller) -> None:
        await self._store.erase(log_ids, "request", caller.key_id, keep_content=self._only_hide)
        self._forget()
        await self._store.scrub()

    async def watch(self) -> None:
        seen = None
        while True:
            with suppress(DatabaseUnavailable):
                if (latest := await self._reader.last_erasure()) != seen:
                    seen = latest
                    self._forget()
            await asyncio.sleep(_POLL_SECONDS)

    def _forget(self) -> None:
        self.erasures += 1
        for empty in self._caches:
            empty()
