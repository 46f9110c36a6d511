"""Runs on the connection that the log passes in, or on `alembic -x url=sqlite:///FILE`."""

from alembic import context
from sqlalchemy import create_engine

from orchestrator.log.file_tables import metadata  # with the tables of both modules
from orchestrator_migrations import VERSION_TABLE

connection = context.config.attributes.get("connection")
if connection is None:
    connection = create_engine(context.get_x_argument(as_dictionary=True)["url"]).connect()
context.configure(connection=connection, target_metadata=metadata, version_table=VERSION_TABLE)
with context.begin_transaction():
    context.run_migrations()
