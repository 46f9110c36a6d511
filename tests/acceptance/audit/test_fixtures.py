"""What earlier releases stored. If one of these fails, mend the code: never record it again."""

import asyncio
import gzip
import json
from base64 import b64decode
from pathlib import Path

import pytest
from alembic import command as alembic
from alembic.config import Config
from sqlalchemy import MetaData

from orchestrator.log.database import Database
from tests.support.auditing import TABLES, command, fill

FOLDER = Path(__file__).parents[2] / "fixtures"


async def restore(url, fixture):
    """At the revision that wrote it, so that each later migration has to carry it forward."""
    database, schema = Database(url), MetaData()

    def create(connection):
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "orchestrator_migrations:.")
        alembic.upgrade(config, fixture["revision"])
        schema.reflect(connection, only=TABLES)

    def decoded(table, row):
        binary = {c.name for c in schema.tables[table].c if c.type.python_type is bytes}
        return {k: b64decode(v) if k in binary and v is not None else v for k, v in row.items()}

    async with database.transaction() as connection:
        await connection.run_sync(create)
    tables = {
        name: [decoded(name, row) for row in rows] for name, rows in fixture["tables"].items()
    }
    await fill(database, tables, schema)
    await database.close()


def test_there_are_fixtures_from_both_databases():
    assert {"0001-postgres.json.gz", "0001-sqlite.json.gz"} <= {f.name for f in FOLDER.iterdir()}


@pytest.mark.parametrize("file", sorted(FOLDER.glob("*.json.gz")), ids=lambda file: file.name)
def test_stored_sessions_still_open_verify_and_replay(file, request, tmp_path):
    fixture = json.loads(gzip.decompress(file.read_bytes()))
    url = request.getfixturevalue(f"{file.name.split('.')[0].partition('-')[2]}_database")
    asyncio.run(restore(url, fixture))
    for name in ("checkpoint", "bundle"):
        (tmp_path / name).write_text(fixture[name], encoding="utf-8")

    def run(*arguments):
        ran = command(*arguments, database=url, secret=None)
        assert ran.code == 0, arguments
        return ran.text

    run("db", "upgrade")
    key = f"--public-key={fixture['public_key']}"
    report = run("verify", key, "--checkpoint", tmp_path / "checkpoint")
    assert f"Intact: {len(fixture['ids'])} logs" in report
    for name, stream in fixture["streams"].items():
        assert run("replay", fixture["ids"][name], "--sse") == stream
    for name in ("child", "second turn", "approved", "hostile"):
        run("prompt", fixture["ids"][name])
    assert "Content erased" in run("show", fixture["ids"]["orphan"])
    run("verify", tmp_path / "bundle", key)
    assert run("replay", tmp_path / "bundle", "--sse") == fixture["streams"]["approved"]
