"""The tables of the code interpreter, which `files/containers.py` works on."""

from __future__ import annotations

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, Table, Text

from orchestrator.log.schema import Id, metadata

containers = Table(
    "containers",
    metadata,
    Column("id", Id, primary_key=True),
    Column("tenant", Id, nullable=False),
    Column("owner", Id),
    Column("name", Text),
    Column("memory_limit", Text),
    Column("created_at", BigInteger, nullable=False),
    Column("idle_minutes", Integer, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
    Column("life", Integer, nullable=False),  # grows when an erasure voids its variables
    Index("containers_by_tenant", "tenant", "id"),
    Index("containers_by_expiry", "expires_at"),
)

container_files = Table(
    "container_files",
    metadata,
    Column("container_id", Id, primary_key=True),
    Column("file_id", Id, primary_key=True),
    Column("path", Text, nullable=False),
    Column("source", Text, nullable=False),
    Column("is_own", Boolean, nullable=False),
    Index("container_files_by_file", "file_id"),
)

code_snapshots = Table(  # what the last call of a response left. It holds only ids
    "code_snapshots",
    metadata,
    Column("response_id", Id, primary_key=True),
    Column("call", Id, nullable=False),
    Column("tenant", Id, nullable=False),
    Column("user_id", Id),
    Column("container_id", Id, nullable=False),
    Column("files", Text, nullable=False),
    Column("given", Text, nullable=False),
    Column("variables_id", Id),  # a file
    Index("code_snapshots_by_container", "container_id"),
)
