"""Finding the other choices of a completion from its id, which is that of its first.

Each of the others is marked in `claims` by its first commit, under a key that begins with that id.
"""

from __future__ import annotations

from sqlalchemy import select

from orchestrator.core.events import Requested
from orchestrator.log.database import Database
from orchestrator.log.schema import claims


def choice_marks(requested: Requested) -> list[str]:
    return [_mark(requested.first_choice, requested.id)] if requested.first_choice else []


async def mark_choice(database: Database, first: str, other: str) -> None:
    """For a committed choice that a retry of its request has found."""
    row = database.insert(claims).values(key=_mark(first, other), response_id=other)
    await database.run(row.on_conflict_do_nothing())


async def other_choices(database: Database, first: str) -> list[str]:
    key = claims.c.key
    marked = select(claims.c.response_id).where(key > _mark(first, ""), key < _mark(first, "~"))
    return [row.response_id for row in await database.run(marked)]


def _mark(first: str, other: str) -> str:
    return f"choice:{first}:{other}"
