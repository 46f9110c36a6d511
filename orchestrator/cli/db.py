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
