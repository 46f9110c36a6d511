"""This process's files and vector stores, as an agent's own files use them."""

from __future__ import annotations

from orchestrator.files.own_files import AUTHOR, KEPT_DAYS, KEPT_SECONDS, FailedFile, Standing
from orchestrator.files.rows import FilePaging
from orchestrator.files.stores import Addition, Stores
from orchestrator.files.uploads import Uploads


class DatabaseShelf:
    def __init__(self, uploads: Uploads, stores: Stores) -> None:
        self._uploads = uploads
        self._stores = stores

    async def standing(self, name: str) -> Standing | None:
        store = await self._stores.find(name, AUTHOR)
        if store is None:
            return None
        [tally] = await self._stores.tallies([store.id])
        failure = None
        if tally.files["failed"]:
            for failed in (await self._stores.files(store, FilePaging(1), "failed"))[0]:
                file = await self._uploads.get(failed.file_id, AUTHOR)
                failure = FailedFile(file.filename, failed.error_code, failed.error)
        return Standing(tally.files.total(), tally.files["in_progress"], failure)

    async def upload(self, filename: str, data: bytes) -> str:
        return (await self._uploads.save(AUTHOR, filename, data, seconds=KEPT_SECONDS)).id

    async def create(self, name: str, file_ids: list[str]) -> None:
        additions = list(map(Addition, file_ids))
        await self._stores.create(AUTHOR, additions, name=name, idle_days=KEPT_DAYS)
