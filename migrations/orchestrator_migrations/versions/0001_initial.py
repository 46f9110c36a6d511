"""The initial schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

# An event's type is its first field. `->>` would fail on a NUL in any other.
POSTGRES_EVENTS = """
CREATE VIEW events AS
SELECT r.log_id, r.seq + e.n - 1 AS seq, split_part(CAST(e.facts AS text), '"', 4) AS type,
    e.facts, e.content
FROM log_rows r, ROWS FROM (
    json_array_elements(convert_from(r.facts, 'UTF8')::json),
    json_array_elements(convert_from(r.content, 'UTF8')::json)
) WITH ORDINALITY AS e (facts, content, n)
"""
SQLITE_EVENTS = """
CREATE VIEW events AS
SELECT r.log_id, r.seq + e.key AS seq, json_extract(e.value, '$.type') AS type, e.value AS facts,
    json_extract(CAST(r.content AS TEXT), '$[' || e.key || ']') AS content
FROM log_rows r, json_each(CAST(r.facts AS TEXT)) e
"""


def upgrade() -> None:
    op.create_table(
        "log_rows",
        sa.Column("log_id", Id, primary_key=True),
        sa.Column("seq", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("facts", sa.LargeBinary, nullable=False),
        sa.Column("content", sa.LargeBinary),
        sa.Column("salt", sa.LargeBinary),
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sa.Column("hash", sa.LargeBinary, nullable=False),
        sa.Column("seal", sa.LargeBinary),
    )
    op.create_table(
        "responses",
        sa.Column("id", Id, primary_key=True),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("model", Id, nullable=False),
        sa.Column("api", sa.Text, nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("parent", Id),
        sa.Column("root", Id, nullable=False),
        sa.Column("background", sa.Boolean, nullable=False),
        sa.Column("visible", sa.Boolean, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("ended_by", sa.Text),
        sa.Column("ended_at", sa.BigInteger),
        sa.Column("input_tokens", sa.BigInteger, nullable=False),
        sa.Column("output_tokens", sa.BigInteger, nullable=False),
        sa.Column("erased_at", sa.BigInteger),
        sa.Column("worker", Id),
        sa.Column("cancel_requested", sa.Boolean),
        sa.Column("credentials", sa.LargeBinary),
    )
    op.create_index("responses_by_tenant", "responses", ["tenant", "id"])
    op.create_index("responses_by_model", "responses", ["model", "id"])
    for name, columns, where in [
        ("responses_not_completed", "status id", sa.text("status <> 'completed'")),
        ("responses_running", "worker", sa.text("worker IS NOT NULL")),
        ("responses_erased", "erased_at", sa.text("erased_at IS NOT NULL")),
        ("responses_erased_by_root", "root", sa.text("erased_at IS NOT NULL")),
    ]:
        op.create_index(
            name, "responses", columns.split(), postgresql_where=where, sqlite_where=where
        )
    later = sa.text("root <> id")
    op.create_index(
        "responses_by_root", "responses", ["root", "id"], postgresql_where=later, sqlite_where=later
    )
    op.create_table(
        "tags",
        sa.Column("tag", Id, primary_key=True),
        sa.Column("response_id", Id, primary_key=True),
    )
    op.create_table(
        "claims",
        sa.Column("key", Id, primary_key=True),
        sa.Column("response_id", Id, nullable=False),
    )
    op.create_table(
        "leases",
        sa.Column("worker", Id, primary_key=True),
        sa.Column("expires_at", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "templates",
        sa.Column("hash", Id, primary_key=True),
        sa.Column("source", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "secrets",
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("id", Id, nullable=False),
    )
    op.create_table(
        "api_keys",
        sa.Column("id", Id, primary_key=True),
        sa.Column("hash", sa.LargeBinary, nullable=False, unique=True),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("auditor", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("revoked_at", sa.BigInteger),
    )
    if op.get_bind().dialect.name == "postgresql":
        # Compress a large row where it stands; move it out of line only if it fits no page.
        op.execute("ALTER TABLE log_rows ALTER content SET STORAGE MAIN")
        op.execute("ALTER TABLE log_rows ALTER facts SET STORAGE MAIN")
        op.execute(POSTGRES_EVENTS)
    else:
        op.execute(SQLITE_EVENTS)
