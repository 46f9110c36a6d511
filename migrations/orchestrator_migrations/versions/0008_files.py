"""Files, vector stores and their chunks."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
Number = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _partial(name: str, table: str, columns: str, where: str) -> None:
    condition = sa.text(where)
    op.create_index(
        name, table, columns.split(), postgresql_where=condition, sqlite_where=condition
    )


def upgrade() -> None:
    op.create_table(
        "files",
        sa.Column("id", Id, primary_key=True),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("owner", Id),
        sa.Column("filename", sa.Text, nullable=False),
        sa.Column("media_type", sa.Text, nullable=False),
        sa.Column("purpose", sa.Text, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.BigInteger),
        sa.Column("response_id", Id),
    )
    op.create_index("files_by_tenant", "files", ["tenant", "id", "size"])
    _partial("files_by_owner", "files", "tenant owner id", "owner IS NOT NULL")
    _partial("files_by_expiry", "files", "expires_at", "expires_at IS NOT NULL")
    _partial("files_by_response", "files", "response_id", "response_id IS NOT NULL")
    op.create_table(
        "file_parts",
        sa.Column("file_id", Id, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "file_tallies",
        sa.Column("tenant", Id, primary_key=True),
        sa.Column("size", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "vector_stores",
        sa.Column("id", Id, primary_key=True),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("owner", Id),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("description", sa.Text),
        sa.Column("metadata", sa.Text, nullable=False),
        sa.Column("salt", sa.LargeBinary, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("last_active_at", sa.BigInteger, nullable=False),
        sa.Column("idle_days", sa.Integer),
        sa.Column("expires_at", sa.BigInteger),
        sa.Column("expired", sa.Boolean, nullable=False),
    )
    op.create_index("vector_stores_by_tenant", "vector_stores", ["tenant", "id"])
    _partial(
        "vector_stores_by_expiry",
        "vector_stores",
        "expires_at",
        "expires_at IS NOT NULL AND NOT expired",
    )
    op.create_table(
        "file_batches",
        sa.Column("id", Id, primary_key=True),
        sa.Column("store_id", Id, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("cancelled", sa.Boolean, nullable=False),
    )
    op.create_index("file_batches_by_store", "file_batches", ["store_id"])
    op.create_table(
        "store_files",
        sa.Column("number", Number, primary_key=True),
        sa.Column("store_id", Id),
        sa.Column("file_id", Id, nullable=False),
        sa.Column("batch_id", Id),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("attributes", sa.Text, nullable=False),
        sa.Column("chunk_tokens", sa.Integer, nullable=False),
        sa.Column("overlap_tokens", sa.Integer, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("error_code", sa.Text),
        sa.Column("error", sa.Text),
        sa.Column("progress", sa.Integer, nullable=False, server_default="0"),
        sa.Column("chunks", sa.Integer, nullable=False, server_default="0"),
        sa.Column("text_bytes", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("embedded_by", sa.Text),
        sa.Column("pending", sa.Boolean, nullable=False),
        sa.Column("worker", Id),
        sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),
        sqlite_autoincrement=True,
    )
    op.create_index("store_files_by_store", "store_files", ["store_id", "number"])
    summed = ["store_id", "status", "embedded_by", "chunks", "text_bytes"]
    op.create_index("store_files_summed", "store_files", summed)
    op.create_index("store_files_listed", "store_files", ["store_id", "file_id"])
    op.create_index("store_files_by_file", "store_files", ["file_id", "store_id"], unique=True)
    op.create_index("store_files_by_tenant", "store_files", ["tenant", "size"])
    _partial("store_files_pending", "store_files", "tenant store_id number", "pending")
    _partial(
        "store_files_by_batch", "store_files", "store_id batch_id status", "batch_id IS NOT NULL"
    )
    _partial("store_files_removed", "store_files", "tenant store_id", "store_id IS NULL")
    op.create_table(
        "file_chunks",
        sa.Column("number", Number, primary_key=True, autoincrement=False),
        sa.Column("overlap", sa.Integer, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("terms", sa.Text, nullable=False),
        sa.Column("text", sa.Text, nullable=False),
    )
    op.create_table(
        "file_vectors",
        sa.Column("number", Number, primary_key=True, autoincrement=False),
        sa.Column("dimensions", sa.Integer, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    if op.get_bind().dialect.name == "postgresql":
        # Narrow rows, so that a search reads few pages to learn which chunks have a term.
        op.execute("ALTER TABLE file_chunks SET (toast_tuple_target = 128)")
        # Each term of a search reads all of the pending list.
        op.execute(
            """CREATE INDEX file_chunks_by_terms ON file_chunks
            USING gin (array_to_tsvector(string_to_array(terms, ' ')))
            WITH (gin_pending_list_limit = 1024)"""
        )
        op.execute("ALTER INDEX file_chunks_by_terms ALTER COLUMN 1 SET STATISTICS 0")
