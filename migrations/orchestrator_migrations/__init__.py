"""The Alembic history of the log's schema."""

# Oldest first. Listed here so that start-up can check a database without importing Alembic.
REVISIONS = ("0001",)
# Not Alembic's default, which an application sharing the database may be using.
VERSION_TABLE = "orchestrator_version"
