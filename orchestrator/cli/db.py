"""orchestrator db."""

import asyncio

import typer

from orchestrator.cli.options import with_settings
from orchestrator.settings import Settings

app = typer.Typer(help="Look after the database.", no_args_is_help=True)


@app.command()
@with_settings("database")
def upgrade(settings: Settings) -> None:
    """Create the schema, or bring it up to date."""
    from orchestrator.log import migrate
    from orchestrator.log.database import Database
    from orchestrator_migrations import REVISIONS

    async def run() -> None:
        database = Database(settings.database)
        try:
            before = await migrate.prepare(database, upgrade=True)
        finally:
            await database.close()
        verb = "was already" if before == REVISIONS[-1] else "is now"
        print(f"{database.name} {verb} at revision {REVISIONS[-1]}.")

    asyncio.run(run())


@app.command()
@with_settings("database")
def rotate(settings: Settings) -> None:
    """Let ORCHESTRATOR_SECRET write to this database, when the old secret is lost."""
    from orchestrator.log.store import Store, keyring_for, open_reader

    async def run() -> None:
        async with open_reader(settings.database) as reader:
            store = Store(reader.database, keyring_for(settings, reader.database))
            await store.enrol_secret(force=True)
        print(f"{reader.database.name} now accepts the secret with id {store.keyring.ids[0]}.")

    asyncio.run(run())
