"""Indexes for lists and for pruning, and a record of how far pruning has come."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

UNERASED = "seq = 0 AND salt IS NOT NULL AND log_id < 'd'"


def upgrade() -> None:
    op.create_table(
        "pruning",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("done_before", sa.BigInteger, nullable=False),
    )
    # On a Postgres that is in use they exist by now: see BUILT_FIRST.
    op.create_index(
        "responses_visible",
        "responses",
        ["tenant", "id"],
        postgresql_where=sa.text("visible AND erased_at IS NULL"),
        sqlite_where=sa.text("visible = 1 AND erased_at IS NULL"),
        if_not_exists=True,
    )
    op.create_index(
        "conversations_unerased",
        "log_rows",
        ["log_id"],
        postgresql_where=sa.text(UNERASED),
        sqlite_where=sa.text(UNERASED),
        if_not_exists=True,
    )
