"""A server's files and vector stores, as an agent's own files use them."""

from __future__ import annotations

from msgspec import Struct

from orchestrator.core.problems import Problem
from orchestrator.files.own_files import KEPT_DAYS, KEPT_SECONDS, FailedFile, Standing
from orchestrator.sdk.remote.http import Http


class _Store(Struct):
    id: str
    file_counts: dict[str, int]


class _File(Struct):
    id: str
    filename: str = ""
    last_error: dict[str, str] = {}


class _Files(Struct):
    data: list[_File]


class ServerShelf:
    def __init__(self, http: Http) -> None:
        self._http = http

    async def standing(self, name: str) -> Standing | None:
        try:
            store = await self._http.get(f"/v1/vector_stores/{name}", _Store)
        except Problem as problem:
            if problem.code != "not_found":
                raise
            return None
        counts = store.file_counts
        failure = None
        if counts["failed"]:
            path = f"/v1/vector_stores/{store.id}/files?filter=failed&limit=1"
            for failed in (await self._http.get(path, _Files)).data:
                file = await self._http.get(f"/v1/files/{failed.id}", _File)
                failure = FailedFile(file.filename, **failed.last_error)
        return Standing(counts["total"], counts["in_progress"], failure)

    async def upload(self, filename: str, data: bytes) -> str:
        fields = {"purpose": "assistants", "expires_after[seconds]": str(KEPT_SECONDS)}
        return (await self._http.upload("/v1/files", _File, fields, (filename, data))).id

    async def create(self, name: str, file_ids: list[str]) -> None:
        body = {"name": name, "file_ids": file_ids, "expires_after": {"days": KEPT_DAYS}}
        await self._http.post_once("/v1/vector_stores", _Store, body)
