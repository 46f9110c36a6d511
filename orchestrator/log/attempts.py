"""Finding the earlier attempts at a request, for when its caller retries.

A response that must not run twice is marked in `claims` by its first commit, under a key that
begins with its request's digest. The mark is removed once its reply is known to have arrived.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import delete, select

from orchestrator.core.events import Requested
from orchestrator.log.database import Database
from orchestrator.log.schema import claims, responses

_MOST_ATTEMPTS = 16


class Marked(NamedTuple):
    id: str
    completed: bool


def marks_of(requested: Requested) -> list[str]:
    return [_mark(requested.retry_digest, requested.id)] if requested.retry_digest else []


async def earlier_attempts(
    database: Database, digest: str, begun_since: int, ended_since: int
) -> list[Marked]:
    """The newest attempts, and the newest of those that have not completed."""
    key = claims.c.key
    completed = responses.c.status == "completed"
    marked = (
        select(claims.c.response_id, completed)
        .join(responses, responses.c.id == claims.c.response_id)
        .where(key > _mark(digest, f"resp_{begun_since:012x}"), key < _mark(digest, "resp~"))
        .where(responses.c.ended_at.is_(None) | (responses.c.ended_at >= ended_since))
        .order_by(key.desc())
        .limit(_MOST_ATTEMPTS)
    )
    found = [*await database.run(marked)]
    if len(found) == _MOST_ATTEMPTS:
        found += await database.run(marked.where(~completed))
    return list({row[0]: Marked(*row) for row in found}.values())


async def remove_marks(database: Database, marks: Sequence[str]) -> None:
    await database.run(delete(claims).where(database.among(claims.c.key, marks)))


def _mark(digest: str, response_id: str) -> str:
    return f"attempt:{digest}:{response_id}"
