"""Files, whole and as they were sent or made."""

from __future__ import annotations

import mimetypes
from collections.abc import AsyncGenerator, Collection

from msgspec import Struct, structs
from sqlalchemy import ColumnElement, select
from sqlalchemy.ext.asyncio import AsyncConnection

from orchestrator import clock
from orchestrator.core.access import Caller
from orchestrator.core.problems import Problem, not_found
from orchestrator.files.allowance import Allowance
from orchestrator.files.rows import (
    FilePaging,
    in_transaction,
    owner_named,
    page_of,
    seen_by,
    storable,
)
from orchestrator.files.wakeup import Wakeup
from orchestrator.log.database import TIMEOUT_SECONDS, Database, sending_seconds
from orchestrator.log.file_tables import file_parts, files
from orchestrator.memory.budget import reserve
from orchestrator.settings import Settings

PART_BYTES = 1024 * 1024
VARIABLES = "code_variables"  # the purpose of a sandbox's saved state, which no caller sees
_LONGEST_NAME = 1024
_UNKNOWN_TYPE = "application/octet-stream"


class StoredFile(Struct, frozen=True):
    id: str
    tenant: str
    owner: str | None
    filename: str
    media_type: str
    purpose: str
    size: int
    created_at: int
    expires_at: int | None
    response_id: str | None


def is_unexpired() -> ColumnElement[bool]:
    return files.c.expires_at.is_(None) | (files.c.expires_at > clock.now())


def files_of(caller: Caller) -> ColumnElement[bool]:
    return seen_by(files, caller) & is_unexpired() & (files.c.purpose != VARIABLES)


class Uploads:
    def __init__(self, database: Database, settings: Settings, wakeup: Wakeup) -> None:
        self._database = database
        self._settings = settings
        self._wakeup = wakeup
        self.allowance = Allowance(database, settings.max_file_bytes_per_tenant)

    async def save(
        self,
        caller: Caller,
        filename: str,
        data: bytes,
        *,
        purpose: str = "user_data",
        media_type: str | None = None,
        seconds: int | None = None,
        response_id: str | None = None,
    ) -> StoredFile:
        """It expires after `seconds`, and is erased with the response that made it."""
        limit = self._settings.max_body_bytes
        if len(data) > limit:
            why = f"The file is over max_body_bytes ({limit})."
            raise Problem(why, status=413, code="request_too_large", param="file")
        if not 0 < len(filename) <= _LONGEST_NAME or "\0" in filename:
            why = f"A file needs a name of at most {_LONGEST_NAME} characters, with no NUL."
            raise Problem(why, param="file")
        given = media_type or _UNKNOWN_TYPE
        if given == _UNKNOWN_TYPE or not (given.isascii() and given.isprintable()):
            given = mimetypes.guess_type(filename)[0] or _UNKNOWN_TYPE
        now = clock.now()
        file = StoredFile(
            id=clock.new_id("file", now).replace("_", "-"),  # some clients look for "file-"
            tenant=caller.tenant,
            owner=caller.user,
            filename=filename,
            media_type=given[:_LONGEST_NAME],
            purpose=purpose,
            size=len(data),
            created_at=now,
            expires_at=now + seconds * 1000 if seconds else None,
            response_id=response_id,
        )

        async def write(connection: AsyncConnection) -> None:
            await self.allowance.take(connection, caller.tenant, len(data))
            await connection.execute(files.insert(), structs.asdict(file))
            for position, start in enumerate(range(0, len(data), PART_BYTES)):
                part = data[start : start + PART_BYTES]
                row = {"file_id": file.id, "position": position, "data": part}
                await connection.execute(file_parts.insert(), row)

        await in_transaction(self._database, write, len(data))
        if seconds:
            self._wakeup.set()
        return file

    async def get(self, file_id: str, caller: Caller, param: str | None = None) -> StoredFile:
        return (await self.get_all([file_id], caller, param))[file_id]

    async def get_all(
        self, file_ids: Collection[str], caller: Caller, param: str | None = None
    ) -> dict[str, StoredFile]:
        found = await self.find_all(file_ids, caller)
        for file_id in file_ids:
            if file_id not in found:
                raise not_found("file", file_id[:100], param)
        return found

    async def find_all(self, file_ids: Collection[str], caller: Caller) -> dict[str, StoredFile]:
        named = self._database.among(files.c.id, map(storable, file_ids))
        rows = await self._database.run(select(files).where(named, files_of(caller)))
        return {row.id: StoredFile(*row) for row in rows}

    async def page(
        self,
        caller: Caller,
        page: FilePaging,
        *,
        purpose: str | None,
        user: str | None,
        ids: Collection[str],
    ) -> tuple[list[StoredFile], bool]:
        query = select(files).where(files_of(caller))
        if purpose:
            query = query.where(files.c.purpose == storable(purpose))
        if user:
            query = query.where(files.c.owner == owner_named(user))
        if ids:
            query = query.where(self._database.among(files.c.id, map(storable, ids)))
        rows, has_more = await page_of(self._database, query, files.c.id, page)
        return [StoredFile(*row) for row in rows], has_more

    async def read(self, file: StoredFile) -> bytes:
        """The bytes count against the current share of memory."""
        reserve(2 * file.size)
        return b"".join([part async for part in self.parts(file)])

    async def parts(self, file: StoredFile) -> AsyncGenerator[bytes]:
        query = select(file_parts.c.data).where(file_parts.c.file_id == file.id)
        seconds = TIMEOUT_SECONDS + sending_seconds(PART_BYTES)
        for position in range(-(-file.size // PART_BYTES)):
            part = query.where(file_parts.c.position == position)
            found = await self._database.run(part, seconds=seconds)
            if not found:  # it has just been deleted
                raise not_found("file", file.id)
            yield found[0].data
