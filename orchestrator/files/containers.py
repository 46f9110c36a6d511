"""Containers: the files of the code interpreter, and the snapshots of its stored responses.

A container names files of the one store. Those that were uploaded into it or written by its code
are its own, and go with it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from msgspec import Struct, structs
from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from orchestrator import clock
from orchestrator.core.access import Caller
from orchestrator.core.problems import not_found
from orchestrator.files.rows import FilePaging, in_transaction, page_of, seen_by, storable
from orchestrator.files.uploads import VARIABLES, StoredFile, Uploads, is_unexpired
from orchestrator.files.wakeup import Wakeup
from orchestrator.log.container_tables import code_snapshots, container_files, containers
from orchestrator.log.database import Database
from orchestrator.log.file_tables import drop_variables, files

MOST_FILES = 1000  # that one sandbox is given
_KEPT_VARIABLES = 8  # of so many of a container's latest responses
_MINUTE = 60_000


class Container(Struct, frozen=True):
    id: str
    tenant: str
    owner: str | None
    name: str | None  # None if a response made it
    memory_limit: str | None
    created_at: int
    idle_minutes: int
    expires_at: int
    life: int = 0

    @property
    def last_active_at(self) -> int:
        return self.expires_at - self.idle_minutes * _MINUTE


class ContainerFile(Struct, frozen=True):
    path: str  # within the sandbox's folder
    source: Literal["user", "assistant"]
    is_own: bool
    file: StoredFile


class Snapshot(Struct, frozen=True):
    """What a call left behind."""

    call: str  # the digits of its item's id
    tenant: str
    user: str | None
    container_id: str
    files: tuple[str, ...] = ()
    given: tuple[str, ...] = ()  # every file that it has had, so that a deleted one stays away
    variables_id: str | None = None


def new_container(
    container_id: str,
    caller: Caller,
    idle_minutes: int,
    name: str | None = None,
    memory_limit: str | None = None,
) -> Container:
    now = clock.now()
    expires_at = now + idle_minutes * _MINUTE
    return Container(
        container_id, caller.tenant, caller.user, name, memory_limit, now, idle_minutes, expires_at
    )


def path_for(file: StoredFile) -> str:
    """Its name may be any text."""
    name = re.split(r"[/\\]", file.filename)[-1]
    is_usable = name.strip(".") and name.isprintable() and len(name.encode()) <= 200
    return name if is_usable else file.id


def as_inputs(given: Sequence[StoredFile]) -> list[ContainerFile]:
    """Of two with one name, the later has its id in front."""
    by_path: dict[str, ContainerFile] = {}
    for file in given:
        path = path_for(file)
        path = f"{file.id}-{path}" if path in by_path else path
        by_path[path] = ContainerFile(path, "user", False, file)
    return list(by_path.values())


class Containers:
    def __init__(self, database: Database, uploads: Uploads, wakeup: Wakeup) -> None:
        self._wakeup = wakeup
        self.uploads = uploads
        self._database = database

    async def create(self, container: Container) -> None:
        adding = self._database.insert(containers).on_conflict_do_nothing()
        await self._database.run(adding.values(structs.asdict(container)))
        self._wakeup.set()  # for its expiry

    async def find(self, container_id: str, caller: Caller) -> Container | None:
        named = containers.c.id == storable(container_id)
        rows = await self._database.run(select(containers).where(named, _containers_of(caller)))
        return Container(*rows[0]) if rows else None

    async def get(self, container_id: str, caller: Caller, param: str | None = None) -> Container:
        container = await self.find(container_id, caller)
        if container is None:
            raise not_found("container", container_id[:100], param)
        return container

    async def page(
        self, caller: Caller, page: FilePaging, name: str | None
    ) -> tuple[list[Container], bool]:
        query = select(containers).where(_containers_of(caller))
        if name is not None:
            query = query.where(containers.c.name == storable(name))
        rows, has_more = await page_of(self._database, query, containers.c.id, page)
        return [Container(*row) for row in rows], has_more

    async def touch(self, container: Container, idle_minutes: int) -> Container | None:
        """Put off its expiry. None if it has been deleted."""
        expires_at = clock.now() + idle_minutes * _MINUTE
        touching = update(containers).where(containers.c.id == container.id)
        touching = touching.values(idle_minutes=idle_minutes, expires_at=expires_at)

        async def write(connection: AsyncConnection) -> Container | None:
            row = (await connection.execute(touching.returning(*containers.c))).first()
            return Container(*row) if row else None

        return await in_transaction(self._database, write)

    async def add(self, container_id: str, added: Sequence[ContainerFile]) -> None:
        rows = [
            {
                "container_id": container_id,
                "file_id": each.file.id,
                "path": each.path,
                "source": each.source,
                "is_own": each.is_own,
            }
            for each in added
        ]
        if rows:
            adding = self._database.insert(container_files).on_conflict_do_nothing()
            await in_transaction(self._database, lambda opened: opened.execute(adding, rows))

    async def files(
        self, container_id: str, page: FilePaging, ids: Collection[str] | None = None
    ) -> tuple[list[ContainerFile], bool]:
        """Whoever may use a container may read its files."""
        listed = container_files.c
        query = select(listed.path, listed.source, listed.is_own, files)
        query = query.join_from(container_files, files, files.c.id == listed.file_id)
        query = query.where(listed.container_id == container_id, is_unexpired())
        if ids is not None:
            query = query.where(self._database.among(listed.file_id, map(storable, ids)))
        rows, has_more = await page_of(self._database, query, listed.file_id, page)
        found = [ContainerFile(row[0], row[1], row[2], StoredFile(*row[3:])) for row in rows]
        return found, has_more

    async def take_out(self, container_id: str, file_id: str) -> None:
        listed = container_files.c
        which = (listed.container_id == container_id) & (listed.file_id == file_id)
        await self._database.run(delete(container_files).where(which))

    async def snapshots(self, calls: Collection[str]) -> Mapping[str, Snapshot]:
        named = self._database.among(code_snapshots.c.response_id, {_maker(c) for c in calls})
        rows = await self._database.run(select(code_snapshots).where(named))
        return {
            row.call: Snapshot(
                row.call,
                row.tenant,
                row.user_id,
                row.container_id,
                tuple(row.files.split()),
                tuple(row.given.split()),
                row.variables_id,
            )
            for row in rows
        }

    async def variables(self, snapshot: Snapshot) -> StoredFile | None:
        named = (files.c.id == snapshot.variables_id) & (files.c.purpose == VARIABLES)
        rows = await self._database.run(select(files).where(named))
        return StoredFile(*rows[0]) if rows else None

    async def keep(self, snapshot: Snapshot, life: int) -> None:
        """In place of its response's earlier one. After an erasure, its variables are removed."""
        stored = code_snapshots.c
        response_id = _maker(snapshot.call)
        row = {
            "response_id": response_id,
            "call": snapshot.call,
            "tenant": snapshot.tenant,
            "user_id": snapshot.user,
            "container_id": snapshot.container_id,
            "files": " ".join(snapshot.files),
            "given": " ".join(snapshot.given),
            "variables_id": snapshot.variables_id,
        }

        async def write(connection: AsyncConnection) -> None:
            living = select(containers.c.life).where(containers.c.id == snapshot.container_id)
            life_now = await connection.scalar(living.with_for_update())
            siblings = stored.container_id == snapshot.container_id
            full = select(stored.response_id).where(siblings, stored.variables_id.is_not(None))
            full = full.where(stored.response_id != response_id)
            old = full.order_by(stored.response_id.desc()).offset(_KEPT_VARIABLES - 1)
            replaced = [response_id, *await connection.scalars(old)]
            await drop_variables(connection, self._database.among(stored.response_id, replaced))
            own = stored.response_id == response_id
            await connection.execute(delete(code_snapshots).where(own))
            await connection.execute(code_snapshots.insert(), row)
            if life_now != life:
                await drop_variables(connection, own)

        await in_transaction(self._database, write)


def _maker(call: str) -> str:
    return f"resp_{call[:32]}"


def _containers_of(caller: Caller) -> ColumnElement[bool]:
    return seen_by(containers, caller) & (containers.c.expires_at > clock.now())
