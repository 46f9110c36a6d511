"""Erasing logs, and dropping from memory what any process has erased, and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from orchestrator.concurrency.beat import next_beat
from orchestrator.core.access import Caller
from orchestrator.history.cache import HistoryCache
from orchestrator.log.database import DatabaseUnavailable
from orchestrator.log.purging import Horizon, read_horizon
from orchestrator.log.reader import Reader
from orchestrator.log.store import Store
from orchestrator.safety.schemas import forget_schemas

_POLL_SECONDS = 1


class Eraser:
    def __init__(
        self,
        store: Store,
        reader: Reader,
        cache: HistoryCache,
        on_erased: Callable[[Collection[str]], None],
        *,
        only_hide: bool,
    ) -> None:
        self._store = store
        self._reader = reader
        self._cache = cache
        self._on_erased = on_erased
        self._only_hide = only_hide
        self._seen: int | None = None  # the stamp of the last erasure that `watch` has acted on
        self._horizon: Horizon | None = None

    async def erase(self, log_ids: Sequence[str], caller: Caller) -> None:
        roots = await self._reader.roots(log_ids)
        try:
            await self._store.erase(log_ids, "request", caller.key_id, keep_content=self._only_hide)
        finally:  # some may be erased even if it fails
            self._forget(roots)
        await self._store.scrubber.scrub()

    async def watch(self) -> None:
        while True:
            with suppress(DatabaseUnavailable):
                await self._catch_up()
            await self._store.scrubber.catch_up()
            await next_beat(_POLL_SECONDS)

    async def _catch_up(self) -> None:
        if self._seen is None:
            self._seen = await self._reader.last_erasure()
            self._store.scrubber.owe()  # whoever erased last may have ended before it could
        while True:
            stamp, roots = await self._reader.erased_after(self._seen)
            if not roots:
                return await self._forget_purged()
            self._forget(roots)
            self._store.scrubber.owe()
            self._seen = stamp

    async def _forget_purged(self) -> None:
        """A session may be erased and purged between two looks, and then leaves no stamp."""
        horizon = None if self._cache.is_empty else await read_horizon(self._reader.database)
        if horizon and horizon != self._horizon:
            self._horizon = horizon
            self._forget({root: root for root in self._cache.roots() if horizon.covers(root)})

    def _forget(self, roots: Mapping[str, str]) -> None:
        """`roots` has each erased log's id, and the id of its session or conversation."""
        self._cache.forget(set(roots.values()))
        self._store.known_texts.clear()
        forget_schemas(roots.keys())
        self._on_erased(roots.keys())
