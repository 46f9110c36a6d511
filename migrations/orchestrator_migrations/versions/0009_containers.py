"""The code interpreter's containers, their files, and its snapshots."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "containers",
        sa.Column("id", Id, primary_key=True),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("owner", Id),
        sa.Column("name", sa.Text),
        sa.Column("memory_limit", sa.Text),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("idle_minutes", sa.Integer, nullable=False),
        sa.Column("expires_at", sa.BigInteger, nullable=False),
        sa.Column("life", sa.Integer, nullable=False),
    )
    op.create_index("containers_by_tenant", "containers", ["tenant", "id"])
    op.create_index("containers_by_expiry", "containers", ["expires_at"])
    op.create_table(
        "container_files",
        sa.Column("container_id", Id, primary_key=True),
        sa.Column("file_id", Id, primary_key=True),
        sa.Column("path", sa.Text, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("is_own", sa.Boolean, nullable=False),
    )
    op.create_index("container_files_by_file", "container_files", ["file_id"])
    op.create_table(
        "code_snapshots",
        sa.Column("response_id", Id, primary_key=True),
        sa.Column("call", Id, nullable=False),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("user_id", Id),
        sa.Column("container_id", Id, nullable=False),
        sa.Column("files", sa.Text, nullable=False),
        sa.Column("given", sa.Text, nullable=False),
        sa.Column("variables_id", Id),
    )
    op.create_index("code_snapshots_by_container", "code_snapshots", ["container_id"])
