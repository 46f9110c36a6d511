"""Reading a log that may have been damaged or edited, to inspect it or to verify it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Column, ColumnElement, LargeBinary, cast

from orchestrator.core.problems import Problem
from orchestrator.log.schema import log_rows

# What decoding and folding raise on bytes or events that no writer of ours produced.
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


@contextmanager
def undamaged(log_id: str) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        why = f"The log of {log_id} cannot be read. `orchestrator verify` says where it is damaged."
        raise Problem(why, status=409, code="log_damaged") from error


def as_bytes(column: Column[Any]) -> ColumnElement[Any]:
    """SQLite lets an edit leave text or a number in any column."""
    return cast(column, LargeBinary) if isinstance(column.type, LargeBinary) else column


ROW_COLUMNS = [as_bytes(column) for column in log_rows.c]
