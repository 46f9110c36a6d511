"""The parts that work on files, made together."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import anyio

from orchestrator.concurrency.tasks import Tasks
from orchestrator.concurrency.waiting import Work
from orchestrator.core.problems import Problem
from orchestrator.files.containers import Containers
from orchestrator.files.ingestion import Ingestion
from orchestrator.files.removal import Removal
from orchestrator.files.search import Searcher
from orchestrator.files.shelf import DatabaseShelf
from orchestrator.files.stores import Stores
from orchestrator.files.uploads import Uploads
from orchestrator.files.wakeup import Wakeup
from orchestrator.log.leases import OwnLease
from orchestrator.log.pool import patiently
from orchestrator.log.store import Store
from orchestrator.memory.budget import Share
from orchestrator.settings import FileSearchSettings, Settings

if TYPE_CHECKING:
    from orchestrator.files.embeddings import Embedder


def embedder_for(settings: FileSearchSettings | None) -> Embedder | None:
    if not (settings and settings.embeddings):
        return None
    if not find_spec("numpy"):
        raise Problem(
            '[file_search] embeddings needs `pip install "responses-orchestrator[files]"`.'
        )
    from orchestrator.files.embeddings import Embedder

    return Embedder(settings)


class Library:
    def __init__(self, settings: Settings, store: Store, *, serves: bool) -> None:
        self._serves = serves
        self._database = store.database
        self._embedder = embedder_for(settings.file_search)
        self.wakeup = Wakeup()
        self.uploads = Uploads(self._database, settings, self.wakeup)
        self.containers = Containers(self._database, self.uploads, self.wakeup)
        self.stores = Stores(self._database, self.uploads, self.wakeup)
        self.search = Searcher(self._database, self.stores, self._embedder, self.wakeup)
        self.shelf = DatabaseShelf(self.uploads, self.stores)
        self.shelving = anyio.Lock()
        self.removal = Removal(store, self.wakeup, settings.retention_days if serves else None)

    def start_chores(
        self, tasks: Tasks, lease: OwnLease, share_for: Callable[[str], Share]
    ) -> None:
        """A server looks for unfinished work at once. Any other process, once it uses files."""
        ingestion = Ingestion(
            self._database, self.uploads, self._embedder, lease, self.wakeup, share_for
        )
        remove: Work[None] = partial(patiently, self.removal.keep_removing)
        chores = {"read files": ingestion.keep_working, "remove files": remove}
        for name, chore in chores.items():
            tasks.start_chore(name, partial(self._once_wanted, chore), vital=False)

    async def _once_wanted(self, chore: Work[None]) -> None:
        if not (self._serves or self.wakeup.was_set):
            await self.wakeup.next.wait()
        await chore()

    def after_fence(self) -> None:
        """The process that was fenced may have been reading a file."""
        if self._serves or self.wakeup.was_set:
            self.wakeup.set()

    def after_erasure(self) -> None:
        """A file that was erased with its response may have left chunks in a store."""
        if self.wakeup.was_set:
            self.wakeup.set()

    async def close(self) -> None:
        if self._embedder:
            with anyio.move_on_after(2, shield=True):
                await self._embedder.close()
