"""The append-only log, on Postgres or SQLite."""
