"""The tables of files and vector stores, which `orchestrator/files` works on.

They are no part of the log: what a model was shown of a file is logged with its response.
"""

from __future__ import annotations

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    delete,
    select,
    update,
)
from sqlalchemy.ext.asyncio import AsyncConnection

from orchestrator.log.container_tables import code_snapshots, container_files, containers
from orchestrator.log.schema import Id, partial_index
from orchestrator.log.schema import metadata as metadata

Number = BigInteger().with_variant(Integer, "sqlite")  # as SQLite's own id of a row

files = Table(
    "files",
    metadata,
    Column("id", Id, primary_key=True),  # sorts by time
    Column("tenant", Id, nullable=False),
    Column("owner", Id),
    Column("filename", Text, nullable=False),
    Column("media_type", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
    Column("response_id", Id),  # that made it. It is erased with that
    Index("files_by_tenant", "tenant", "id", "size"),
    partial_index("files_by_owner", "tenant owner id", "owner IS NOT NULL"),
    partial_index("files_by_expiry", "expires_at", "expires_at IS NOT NULL"),
    partial_index("files_by_response", "response_id", "response_id IS NOT NULL"),
)

file_parts = Table(
    "file_parts",
    metadata,
    Column("file_id", Id, primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("data", LargeBinary, nullable=False),
)

file_tallies = Table(  # see `files/allowance.py`
    "file_tallies",
    metadata,
    Column("tenant", Id, primary_key=True),
    Column("size", BigInteger, nullable=False),  # no less than what its files take
)

vector_stores = Table(
    "vector_stores",
    metadata,
    Column("id", Id, primary_key=True),
    Column("tenant", Id, nullable=False),
    Column("owner", Id),
    Column("name", Text, nullable=False),
    Column("description", Text),
    Column("metadata", Text, nullable=False),  # JSON
    Column("salt", LargeBinary, nullable=False),  # of its terms; see `files/terms.py`
    Column("created_at", BigInteger, nullable=False),
    Column("last_active_at", BigInteger, nullable=False),
    Column("idle_days", Integer),
    Column("expires_at", BigInteger),
    Column("expired", Boolean, nullable=False),  # and its files have been taken out
    Index("vector_stores_by_tenant", "tenant", "id"),
    partial_index(
        "vector_stores_by_expiry", "expires_at", "expires_at IS NOT NULL AND NOT expired"
    ),
)

file_batches = Table(
    "file_batches",
    metadata,
    Column("id", Id, primary_key=True),
    Column("store_id", Id, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("cancelled", Boolean, nullable=False),
    Index("file_batches_by_store", "store_id"),
)

store_files = Table(  # a file in a store, and the work that is still to be done on it
    "store_files",
    metadata,
    Column("number", Number, primary_key=True),
    Column("store_id", Id),  # none once it is taken out, until its chunks have been deleted
    Column("file_id", Id, nullable=False),
    Column("batch_id", Id),
    Column("tenant", Id, nullable=False),
    Column("size", BigInteger, nullable=False),  # the file's
    Column("created_at", BigInteger, nullable=False),
    Column("attributes", Text, nullable=False),  # JSON
    Column("chunk_tokens", Integer, nullable=False),
    Column("overlap_tokens", Integer, nullable=False),
    Column("status", Text, nullable=False),
    Column("error_code", Text),
    Column("error", Text),
    Column("progress", Integer, nullable=False, server_default="0"),  # percent
    Column("chunks", Integer, nullable=False, server_default="0"),
    Column("text_bytes", BigInteger, nullable=False, server_default="0"),  # of its chunks
    Column("embedded_by", Text),
    Column("pending", Boolean, nullable=False),
    Column("worker", Id),
    Column("attempts", Integer, nullable=False, server_default="0"),
    Index("store_files_by_store", "store_id", "number"),
    Index("store_files_summed", "store_id", "status", "embedded_by", "chunks", "text_bytes"),
    Index("store_files_listed", "store_id", "file_id"),
    Index("store_files_by_file", "file_id", "store_id", unique=True),
    Index("store_files_by_tenant", "tenant", "size"),
    partial_index("store_files_pending", "tenant store_id number", "pending"),
    partial_index("store_files_by_batch", "store_id batch_id status", "batch_id IS NOT NULL"),
    partial_index("store_files_removed", "tenant store_id", "store_id IS NULL"),
    sqlite_autoincrement=True,  # a number is never used twice
)

file_chunks = Table(  # Postgres has the index `file_chunks_by_terms`; see `files/keywords.py`
    "file_chunks",
    metadata,
    Column("number", Number, primary_key=True, autoincrement=False),  # see `files/chunks.py`
    Column("overlap", Integer, nullable=False),  # characters that the one before has too
    Column("size", Integer, nullable=False),
    Column("terms", Text, nullable=False),
    Column("text", Text, nullable=False),
)

file_vectors = Table(  # of some chunks in a row, a byte for each dimension
    "file_vectors",
    metadata,
    Column("number", Number, primary_key=True, autoincrement=False),  # of the first
    Column("dimensions", Integer, nullable=False),
    Column("data", LargeBinary, nullable=False),
)


async def take_out(connection: AsyncConnection, which: ColumnElement[bool]) -> None:
    """Take files out of their stores. No search finds their chunks, which are deleted later."""
    gone = {"store_id": None, "batch_id": None, "attributes": "{}", "size": 0, "pending": False}
    await connection.execute(update(store_files).where(which).values(gone))


async def remove_files(connection: AsyncConnection, which: ColumnElement[bool]) -> int:
    # The lock waits for whoever is adding one of them to a store.
    found = await connection.scalars(select(files.c.id).where(which).with_for_update())
    count = len(found.all())
    if count:
        named = select(files.c.id).where(which)
        await take_out(connection, store_files.c.file_id.in_(named))
        listed = container_files.c.file_id.in_(named)
        await connection.execute(delete(container_files).where(listed))
        await connection.execute(delete(file_parts).where(file_parts.c.file_id.in_(named)))
        await connection.execute(delete(files).where(which))
    return count


async def drop_variables(connection: AsyncConnection, snapshots: ColumnElement[bool]) -> None:
    saved = select(code_snapshots.c.variables_id).where(snapshots)
    if await remove_files(connection, files.c.id.in_(saved)):
        await connection.execute(update(code_snapshots).where(snapshots).values(variables_id=None))


async def void_variables(connection: AsyncConnection, erased: ColumnElement[bool]) -> None:
    """Every later snapshot in a container may hold what an erased response's code computed."""
    touched = set(await connection.scalars(select(code_snapshots.c.container_id).where(erased)))
    if touched:
        theirs = update(containers).where(containers.c.id.in_(touched))
        await connection.execute(theirs.values(life=containers.c.life + 1))
        await drop_variables(connection, code_snapshots.c.container_id.in_(touched))
        await connection.execute(delete(code_snapshots).where(erased))


async def remove_containers(connection: AsyncConnection, which: ColumnElement[bool]) -> None:
    gone = set(await connection.scalars(delete(containers).where(which).returning(containers.c.id)))
    theirs = container_files.c.container_id.in_(gone)
    own = select(container_files.c.file_id).where(theirs, container_files.c.is_own)
    await remove_files(connection, files.c.id.in_(set(await connection.scalars(own))))
    await connection.execute(delete(container_files).where(theirs))
    await drop_variables(connection, code_snapshots.c.container_id.in_(gone))
    await connection.execute(delete(code_snapshots).where(code_snapshots.c.container_id.in_(gone)))
