"""orchestrator db."""

import asyncio
import sys
from typing import Annotated

import typer

from orchestrator.cli.options import with_settings
from orchestrator.core.problems import Problem
from orchestrator.settings import Settings

app = typer.Typer(help="Look after the database.", no_args_is_help=True)


@app.command()
@with_settings("database")
def upgrade(settings: Settings) -> None:
    """Create the schema, or bring it up to date. If it is interrupted, run it again."""
    from orchestrator.log import migrate
    from orchestrator.log.database import Database
    from orchestrator_migrations import REVISIONS

    def report(step: str) -> None:
        print(step, file=sys.stderr, flush=True)

    async def run() -> None:
        database = Database(settings.database)
        try:
            before = await migrate.prepare(database, upgrade=True, progress=report)
        finally:
            await database.close()
        verb = "was already" if before == REVISIONS[-1] else "is now"
        print(f"{database.name} {verb} at revision {REVISIONS[-1]}.")

    try:
        asyncio.run(run())
    except KeyboardInterrupt:
        report("Interrupted. Nothing is lost: run it again before you start a server.")
        raise


@app.command()
@with_settings("database")
def rotate(settings: Settings) -> None:
    """Let ORCHESTRATOR_SECRET write to a log whose earlier secret is lost."""
    from orchestrator.audit.verify.seals import spell
    from orchestrator.cli.audit.source import open_existing
    from orchestrator.log.store import Store, keyring_for

    async def run() -> None:
        async with open_existing(settings) as reader:
            keyring = keyring_for(settings, reader.database)
            await Store(reader.database, keyring).enrol_secret(force=True)
        print(f"{reader.database.name} now accepts the secret whose public key is")
        print(spell(keyring.public_keys[0]))
        print("Sessions from before verify only with their own key: `verify --public-key`.")

    asyncio.run(run())


@app.command()
@with_settings("database")
def reindex(settings: Settings) -> None:
    """Rebuild the lookup tables from the log. Verify first: this also wipes signs of tampering."""
    from orchestrator.audit.verify.reindex import reindex as rebuild
    from orchestrator.audit.verify.tables import Tables
    from orchestrator.cli.audit.proof import progress_bar
    from orchestrator.cli.audit.source import open_existing
    from orchestrator.cli.terminal import inert
    from orchestrator.log.search.index import SearchIndex

    async def run() -> list[str]:
        async with open_existing(settings) as reader:
            with progress_bar("Reindexing", await Tables(reader.database).count()) as advance:
                done = await rebuild(reader.database, advance)
            with progress_bar("Indexing for search", done.responses) as advance:
                await SearchIndex(reader, settings.search_index).rebuild(advance)
        print(f"Reindexed {done.responses:,} responses, and dropped {done.dropped:,} with no log.")
        return done.damaged

    damaged = asyncio.run(run())
    if damaged:
        print(inert(f"Left alone, since `verify` finds them damaged: {', '.join(damaged)}"))
        raise typer.Exit(1)


@app.command()
@with_settings("database", "retention_days", "purge_days")
def prune(
    settings: Settings,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
) -> None:
    """Erase the sessions and conversations that have aged, and purge those that are older still."""
    from orchestrator.cli.audit.source import open_existing
    from orchestrator.files.removal import Removal
    from orchestrator.files.wakeup import Wakeup
    from orchestrator.log.retention import Retention
    from orchestrator.log.store import Store, keyring_for

    async def run(days: float) -> None:
        async with open_existing(settings) as reader:
            store = Store(reader.database, keyring_for(settings, reader.database, create=False))
            await store.enrol_secret()
            pruned = await Retention(store, days, settings.purge_days).prune(dry_run=dry_run)
            files, stores = await Removal(store, Wakeup(), days).prune(dry_run=dry_run)
        counts = f"{pruned.responses:,} responses and {pruned.conversations:,} conversations"
        print(f"{'Would erase' if dry_run else 'Erased'} {counts}.")
        if settings.purge_days:
            print(f"{'Would purge' if dry_run else 'Purged'} {pruned.purged:,} of both.")
        if files or stores:
            verb = "Would erase" if dry_run else "Erased"
            print(f"{verb} {files:,} files and {stores:,} vector stores.")

    if settings.retention_days is None:
        raise Problem("No period is set, so nothing is pruned. Pass --retention-days N.")
    asyncio.run(run(settings.retention_days))
