"""The Alembic history of the log's schema."""

# Oldest first. Listed here so that start-up can check a database without importing Alembic.
REVISIONS = ("0001", "0002")
# By revision, the indexes that Postgres builds before it, without keeping writers out.
BUILT_FIRST = {
    "0002": {
        "responses_visible": "responses (tenant, id) WHERE visible AND erased_at IS NULL",
        "conversations_unerased": (
            "log_rows (log_id) WHERE seq = 0 AND salt IS NOT NULL AND log_id < 'd'"
        ),
    },
}
# Not Alembic's default, which an application sharing the database may be using.
VERSION_TABLE = "orchestrator_version"
