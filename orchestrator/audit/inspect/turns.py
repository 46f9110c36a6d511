"""A session as a conversation: nothing is repeated, and each turn says what came of it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from sqlalchemy import select

from orchestrator.audit.damage import DAMAGE, undamaged
from orchestrator.audit.inspect import steps as st
from orchestrator.audit.inspect.comparison import compare, forked_at
from orchestrator.audit.inspect.family import LINK_COLUMNS, Family, family_of, link_to
from orchestrator.audit.inspect.selection import visible_to
from orchestrator.audit.inspect.timeline import Read, leave_out_resent, read_response, said_in_edits
from orchestrator.audit.read_ahead import ReadAhead
from orchestrator.core.access import Caller
from orchestrator.core.description import describe
from orchestrator.core.events import ApprovalAnswered, Requested
from orchestrator.core.problems import not_found
from orchestrator.core.request import Request
from orchestrator.core.resending import leading_instructions
from orchestrator.log.purging import APPROVAL_CLAIM
from orchestrator.log.reader import Logs, Reader
from orchestrator.log.rows import events_in
from orchestrator.log.schema import SESSION, claims, responses
from orchestrator.log.waiting import unanswered

Direction = Literal["around", "earlier", "later"]

_row = responses.c


class TurnReader:
    def __init__(self, reader: Reader, logs: Logs, caller: Caller | None) -> None:
        """`logs` is what the caller may see of `reader`."""
        self._reader = reader
        self._database = reader.database
        self._logs = logs
        self._caller = caller

    async def turns(self, response_id: str, limit: int, direction: Direction) -> st.Turns:
        found = await self._database.run(select(SESSION).where(_row.id == response_id))
        if not found:
            raise not_found("response", response_id)
        root = found[0][0]
        with undamaged(root):
            edits = said_in_edits(await self._logs.events(root) if root < "resp" else [])
        family = await family_of(self._reader, root, self._caller, [key for key in edits if key])
        line = family.line_through(response_id)
        places = _window(line.index(response_id), len(line), limit, direction)
        turns = await self._read(line, places)
        on_line = set(line)
        for turn in turns:
            turn.added = edits.get(turn.id, [])
            turn.branches = [link for link in family.after(turn.id) if link.id not in on_line]
        await self._link_called(turns)
        await self._link_answers(turns, family)
        last = edits[None] if places.stop == len(line) else []
        return st.Turns(response_id, root, line, turns, last)

    async def link(self, timeline: st.Timeline) -> None:
        """Add to a timeline what came of its responses."""
        turns = timeline.responses
        family = await family_of(self._reader, turns[-1].root, self._caller)
        shown = {turn.id for turn in turns}
        for turn in turns:
            turn.branches = [link for link in family.after(turn.id) if link.id not in shown]
        await self._link_called(turns)
        await self._link_answers(turns, family)

    async def _read(self, line: Sequence[str], places: range) -> list[st.ResponseTimeline]:
        turns = []
        earlier = None
        first = max(places.start - 1, 0)
        logs = ReadAhead(self._logs, line[first : places.stop])
        for place in range(first, places.stop) if places else ():
            read = await read_response(logs, line[place])
            if read and place in places:
                _tidy(read, earlier)
                read.shown.compared = await self._compared(read)
                turns.append(read.shown)
            earlier = read
        return turns

    async def _compared(self, fork: Read) -> st.Compared | None:
        state = fork.state
        if not (state.requested.is_fork and state.ended and fork.shown.content == "kept"):
            return None
        original = await read_response(self._logs, state.requested.called_by or "")
        if original is None or original.shown.content != "kept":
            return None
        return st.Compared(*compare(original.state, forked_at(original.state, state), state))

    async def _link_called(self, turns: Sequence[st.ResponseTimeline]) -> None:
        """Forks name a response, and sub-agents a call. Each leads to its first response."""
        links = {turn.id: turn.forks for turn in turns}
        for turn in turns:
            links |= {s.id: s.sub_agents for s in turn.steps if type(s) is st.CallStep and s.id}
        query = select(*LINK_COLUMNS, _row.called_by, _row.root).order_by(_row.id)
        # A remote client says which call it works for, and could name another tenant's.
        query = query.where(_row.tenant.in_({turn.tenant for turn in turns}))
        query = query.where(self._database.among(_row.called_by, links), *visible_to(self._caller))
        seen = set()
        for row in await self._database.run_planned(query):
            if (row.called_by, row.root) not in seen:
                seen.add((row.called_by, row.root))
                links[row.called_by].append(link_to(row))

    async def _link_answers(self, turns: Sequence[st.ResponseTimeline], family: Family) -> None:
        asked = {
            step.id: (turn.id, step)
            for turn in turns
            for step in turn.steps
            if type(step) is st.ApprovalStep and step.standing == "asked"
        }
        if not asked:
            return
        askers = {key for key, _ in asked.values()}
        waiting = await unanswered(self._database, askers)
        spent = self._database.among(claims.c.key, [APPROVAL_CLAIM + key for key in asked])
        holders = select(claims.c.response_id).join(responses, _row.id == claims.c.response_id)
        ran = await self._database.run(holders.where(spent, *visible_to(self._caller)))
        later = [link.id for key in askers for link in family.after(key)]
        # Of several answers, the one that counts is the one that ran the call.
        answers = await self._answers_in(sorted(later))
        answers |= await self._answers_in([key for (key,) in ran])
        for key, (_, step) in asked.items():
            step.answer = answers.get(key)
            step.awaiting = key in waiting and step.answer is None

    async def _answers_in(self, response_ids: Sequence[str]) -> dict[str, st.ApprovalAnswer]:
        answers: dict[str, st.ApprovalAnswer] = {}
        async for rows in self._reader.facts(response_ids):
            with suppress(*DAMAGE):
                first, *events = (event for row in rows for event in events_in(row))
                for event in events:
                    if type(event) is ApprovalAnswered and type(first) is Requested:
                        answer = st.ApprovalAnswer(
                            event.approved, first.at, first.actor, first.user, first.id
                        )
                        answers.setdefault(event.request_id, answer)
        return answers


def _window(place: int, length: int, limit: int, direction: Direction) -> range:
    if direction == "earlier":
        return range(max(place - limit, 0), place)
    if direction == "later":
        return range(place + 1, min(place + 1 + limit, length))
    start = max(min(place - limit // 2, length - limit), 0)
    return range(start, min(start + limit, length))


def _tidy(read: Read, earlier: Read | None) -> None:
    """Leave out what the turn before has shown, and what is read only on demand."""
    shown = read.shown
    if earlier:
        leave_out_resent(read, earlier)
    items = read.state.request.input
    leading = [describe(item).text for item in items[: leading_instructions(items)]]
    if [said.text for said in shown.input[: len(leading)]] == leading:
        del shown.input[: len(leading)]
    # A turn that was handed off ends under other instructions than it began with.
    instructions = _instructions(read.state.requested.content.request)
    is_same = earlier is not None and instructions == _instructions(earlier.state.request)
    shown.instructions = None if is_same else instructions or None
    for step in shown.steps:
        if type(step) is st.GenerationStep:
            step.raw = []


def _instructions(request: Request) -> str:
    leading = request.input[: leading_instructions(request.input)]
    return "\n\n".join(filter(None, [request.instructions, *(describe(i).text for i in leading)]))
