"""The rows of a list of sessions."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from msgspec import Struct
from sqlalchemy import ColumnElement, case, func, select

from orchestrator.audit.damage import DAMAGE
from orchestrator.audit.inspect.matches import Match
from orchestrator.audit.inspect.selection import IS_FORK, Tag, has_tag, in_sessions, visible_to
from orchestrator.core.access import Caller
from orchestrator.core.elicitation import elicitation_in
from orchestrator.core.events import Requested
from orchestrator.core.ids import is_question
from orchestrator.core.passages import headline
from orchestrator.core.resending import is_output
from orchestrator.log.reader import Reader
from orchestrator.log.rows import Row, first_event
from orchestrator.log.schema import SESSION, responses, tags
from orchestrator.log.waiting import AWAITS_APPROVAL
from orchestrator.memory.budget import briefly

_PREVIEW_CHARACTERS = 160
_PREVIEW_ROW_BYTES = 256 * 1024  # a list must not cost as much as the largest requests in it
_PREVIEWS_AT_ONCE = 100
_row = responses.c


class SessionTotals(Struct, frozen=True):
    title: str  # what the user wrote first
    responses: int
    started_at: int
    last_at: int
    last: str
    status: str  # of the last response
    input_tokens: int
    output_tokens: int
    failed: bool  # each of these is true if it is of any response
    refused: bool
    unknown: bool
    awaiting: bool


class Listed(Struct, frozen=True):
    """A response. In a list by session, the newest of its session that matches."""

    id: str
    tenant: str
    model: str
    api: str
    created_at: int  # Unix milliseconds
    ended_at: int | None
    parent: str | None
    root: str  # the same for all the responses of a session
    status: str
    ended_by: str | None
    input_tokens: int
    output_tokens: int
    visible: bool
    erased_at: int | None
    refused: bool
    unknown: bool
    preview: str  # of the approval that it answers, or its last user message
    user: str | None
    key: str | None
    agent: str | None
    called_by: str | None
    awaiting: bool
    match: Match | None
    session: SessionTotals | None


_FLAGS = {
    "refused": has_tag(Tag(tags, "refused")),
    "unknown": has_tag(Tag(tags, "unknown")),
    "awaiting": (_row.ended_by == "approval") & AWAITS_APPROVAL,
}
_RENAMED = {"root": SESSION, "user": _row.user_id, "key": _row.key_id}
_COLUMNS = [
    *(_row[name] for name in Listed.__struct_fields__ if name in _row and name not in _RENAMED),
    *(column.label(name) for name, column in _RENAMED.items()),
]


def _as_number(condition: ColumnElement[bool]) -> ColumnElement[int]:
    return case((condition, 1), else_=0)


async def rows_of(
    reader: Reader, caller: Caller | None, found: Mapping[str, Match | None], *, totals: bool
) -> list[Listed]:
    if not found:
        return []
    database = reader.database
    flags = [_as_number(condition).label(name) for name, condition in _FLAGS.items()]
    query = select(*_COLUMNS, *flags).where(database.among(_row.id, found), *visible_to(caller))
    rows = await database.run_planned(query.order_by(_row.id.desc()))
    sums = await _sums(reader, caller, {row.root for row in rows}) if totals else {}
    texts = await _texts(reader, {*found, *(each.first for each in sums.values())})
    titles = {root: texts.get(each.first, ("", ""))[0] for root, each in sums.items()}
    untitled = [each for root, each in sums.items() if not titles[root] and each.responses > 1]
    titles |= await _second_titles(reader, caller, untitled)
    listed = []
    for row in rows:
        fields: dict[str, Any] = row._asdict() | {name: bool(getattr(row, name)) for name in _FLAGS}
        summed = sums.get(row.root)
        session = summed and _totals(summed, titles[row.root])
        preview = texts.get(row.id, ("", ""))[1]
        listed.append(Listed(**fields, preview=preview, match=found[row.id], session=session))
    return listed


async def _sums(reader: Reader, caller: Caller | None, roots: Collection[str]) -> dict[str, Any]:
    flags = {"failed": _row.status == "failed", **_FLAGS}
    summed = (
        select(
            SESSION.label("root"),
            func.count().label("responses"),
            func.min(_row.id).label("first"),
            func.max(_row.id).label("last"),
            func.min(_row.created_at).label("started_at"),
            func.max(_row.created_at).label("last_at"),
            func.sum(_row.input_tokens).label("input_tokens"),
            func.sum(_row.output_tokens).label("output_tokens"),
            *(func.max(_as_number(condition)).label(name) for name, condition in flags.items()),
        )
        .where(in_sessions(reader.database, roots), *visible_to(caller))
        .where(_row.called_by.is_(None) | ~IS_FORK | (_row.id == SESSION))  # a fork is no turn
        .group_by(SESSION)
        .subquery()
    )
    last = responses.alias()
    status = select(last.c.status).where(last.c.id == summed.c.last).scalar_subquery()
    found = await reader.database.run_planned(select(summed, status.label("status")))
    return {row.root: row for row in found}


async def _second_titles(
    reader: Reader, caller: Caller | None, sums: Collection[Any]
) -> dict[str, str]:
    """A session may begin with a request that only warms the cache, as Codex's do."""
    if not sums:
        return {}
    database = reader.database
    later = ~database.among(_row.id, [each.first for each in sums])
    query = select(SESSION, func.min(_row.id)).where(later, *visible_to(caller)).group_by(SESSION)
    query = query.where(in_sessions(database, [each.root for each in sums]))
    seconds = {key: root for root, key in await database.run_planned(query)}
    return {seconds[key]: first for key, (first, _) in (await _texts(reader, seconds)).items()}


def _totals(row: Any, title: str) -> SessionTotals:
    return SessionTotals(
        title,
        row.responses,
        row.started_at,
        row.last_at,
        row.last,
        row.status,
        int(row.input_tokens),
        int(row.output_tokens),
        failed=bool(row.failed),
        refused=bool(row.refused),
        unknown=bool(row.unknown),
        awaiting=bool(row.awaiting),
    )


async def _texts(reader: Reader, response_ids: Collection[str]) -> dict[str, tuple[str, str]]:
    """For each, what the user wrote first and last."""
    wanted = list(response_ids)
    texts = {}
    for start in range(0, len(wanted), _PREVIEWS_AT_ONCE):
        some = wanted[start : start + _PREVIEWS_AT_ONCE]
        with briefly():
            for row in await reader.first_rows(some, _PREVIEW_ROW_BYTES):
                texts[row.log_id] = _first_and_last(row)
    return texts


def _first_and_last(row: Row) -> tuple[str, str]:
    try:
        requested = first_event(row)
    except DAMAGE:
        return "", ""  # a damaged row is for `verify` to report, and must not hide the others
    if not isinstance(requested, Requested):
        return "", ""
    items = requested.content.request.input
    last = headline(items)
    for answer in requested.content.approvals[-1:]:
        last = f"{'Approve' if answer.approved else 'Deny'} {answer.tool} {answer.arguments}"
        question = elicitation_in(answer.tool, answer.arguments)
        if question and is_question(answer.request_id):
            last = f"{'Answer' if answer.approved else 'Decline'}: {question.message}"
    replied = next((index for index, item in enumerate(items) if is_output(item)), None)
    first = headline(items[:replied]) or last
    return first[:_PREVIEW_CHARACTERS], last[:_PREVIEW_CHARACTERS]
