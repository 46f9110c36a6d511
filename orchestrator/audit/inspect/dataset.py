"""Sessions as examples for fine-tuning: the messages and tools that the model was shown.

How this works. A generation is worth learning if it passed the gate in a response that completed.
An example ends at such a generation, and holds all that came before. So only the last one of each
*stretch* is written. A stretch ends with its branch, and wherever the next prompt no longer begins
as the last one did: at a handoff, at a summary, or where tools are taken away. A reply that an
earlier example of the session has taught is there again only as context, with `weight: 0`.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from functools import partial
from hashlib import sha256
from itertools import pairwise, takewhile
from typing import Any, Literal, NamedTuple

from msgspec import Struct, json
from sqlalchemy import select

from orchestrator.audit.damage import undamaged
from orchestrator.audit.inspect.comparison import has_passed
from orchestrator.audit.inspect.family import Family, family_of
from orchestrator.audit.inspect.filters import Filters, Name
from orchestrator.audit.inspect.generations import Recorded
from orchestrator.audit.inspect.search import Finder
from orchestrator.audit.inspect.selection import sees_all
from orchestrator.audit.read_ahead import ReadAhead
from orchestrator.calls.call import Call
from orchestrator.core import ids
from orchestrator.core import items as it
from orchestrator.core.access import Caller
from orchestrator.core.conversation import edits_by_response
from orchestrator.core.events import HANDOFF
from orchestrator.core.problems import Problem, not_found
from orchestrator.core.request import Request
from orchestrator.core.state import Generation, State
from orchestrator.core.toolbox import Toolbox
from orchestrator.core.tools import label_of
from orchestrator.log.reader import Reader
from orchestrator.log.schema import SESSION, responses
from orchestrator.memory.budget import briefly
from orchestrator.memory.large_work import aside_if_large
from orchestrator.prompting.dialect import Dialect, fit_roles
from orchestrator.prompting.entries import generation_of
from orchestrator.prompting.history import Transcript
from orchestrator.prompting.prompt import definitions

Example = dict[str, list[dict[str, Any]]]

_RELEASED = 0  # in place of a generation: an earlier answer, which somebody has approved


class DatasetQuery(Filters, frozen=True):
    """Filters or an id, and how the examples are written."""

    id: Name | None = None  # only this response and the turns before it
    arguments: Literal["object", "text"] = "object"  # chat templates take one, OpenAI the other
    reasoning: bool = False
    images: bool = False  # without them, an example ends before its first image or clip
    unstored: bool = False  # also what `keep_unstored` has kept, for those who may read it


class _Turn(NamedTuple):
    """What is kept of a response while its session is read."""

    ends: list[int]  # the generations at which its stretches end
    first_agent: str | None
    last_agent: str | None
    first_tools: frozenset[str]
    last_tools: frozenset[str]
    begins_anew: bool  # with a summary
    has_summary: bool
    ran_calls: bool
    made_calls: bool  # it or a turn before it, for a server or its client
    lacks_server_calls: bool  # its client has resent a history without them


class _Session(Struct):
    takes_unstored: bool
    turns: dict[str, _Turn] = {}  # only those whose content may be used
    unwanted: set[str | None] = set()  # the ids of items
    asides: list[it.Message] = []
    taught: set[bytes] = set()  # digests of replies


class Dataset:
    def __init__(self, reader: Reader, finder: Finder, caller: Caller | None = None) -> None:
        self._reader = reader
        self._finder = finder
        self._caller = caller

    async def lines(self, query: DatasetQuery) -> AsyncGenerator[bytes]:
        async for example in self.examples(query):
            yield json.encode(example) + b"\n"

    async def examples(self, query: DatasetQuery) -> AsyncGenerator[Example]:
        """The newest session first. Only one is in memory at a time."""
        unstored = query.unstored and sees_all(self._caller)
        async for root, last in self._chosen(query):
            session, family = await self._session(root, last, unstored)
            for key, generation in _ends(session, family):
                with briefly():
                    example = await self._example(key, generation, session, query)
                if example:
                    yield example

    async def _chosen(self, query: DatasetQuery) -> AsyncIterator[tuple[str, str | None]]:
        """The root of each session, and the response at which to stop, if any."""
        filters = Filters(**{name: getattr(query, name) for name in Filters.__struct_fields__})
        if query.id is None:
            async for row in self._finder.all(filters, "response" if query.forks else "session"):
                yield row.root, row.id if query.forks else None
            return
        if filters != Filters():
            raise Problem("Give an id or filters, not both.", param="id")
        yield await self._root_of(query.id), query.id

    async def _root_of(self, key: str) -> str:
        found = await self._reader.database.run(select(SESSION).where(responses.c.id == key))
        if not found:
            raise not_found("response", key)
        return str(found[0][0])

    async def _session(
        self, root: str, last: str | None, unstored: bool
    ) -> tuple[_Session, Family]:
        with undamaged(root):
            edits = edits_by_response(await self._reader.events(root) if root < "resp" else [])
        members = [key for key in edits if key]
        family = await family_of(self._reader, root, self._caller, members)
        session = _Session(unstored)
        await self._read(family.up_to(last) if last else family.members, family, session)
        session.unwanted |= {e.removed for some in edits.values() for e in some if e.removed}
        return session, family

    async def _may_use_copy(self, original: str, session: _Session) -> bool:
        """A fork may have a copy of its original's history. What that must not show is noted."""
        if not await self._reader.has(original):
            return False
        root = await self._root_of(original)
        theirs, _ = await self._session(root, original, session.takes_unstored)
        session.unwanted |= theirs.unwanted
        session.asides += theirs.asides
        return original in theirs.turns

    async def _read(self, keys: Sequence[str], family: Family, session: _Session) -> None:
        logs = ReadAhead(self._reader, keys)
        for key in keys:
            with briefly(), undamaged(key):
                stored = await logs.load(key)
            if stored is None or stored.state.erased or not stored.state.requested.stored:
                continue
            state = stored.state
            if not (state.requested.visible or session.takes_unstored):
                continue
            original = state.requested.called_by if state.requested.is_fork else None
            if original and not await self._may_use_copy(original, session):
                continue
            # What comes after an erased turn may quote it, and a resent history does.
            before = family.before(key) or state.requested.parent or state.requested.follows
            if before is None or before in session.turns:
                session.turns[key] = _turn_of(state, session.turns.get(before or ""))
                session.unwanted.update(_refused_items(state))
                session.asides += state.asides.values()

    async def _example(
        self, key: str, generation: int, session: _Session, query: DatasetQuery
    ) -> Example | None:
        try:
            recorded = await Recorded.read(self._reader, key)
        except Problem as problem:
            if problem.code not in ("content_not_kept", "not_found"):  # it was erased meanwhile
                raise
            return None
        return await aside_if_large(partial(_write, recorded, generation, session, query))


def _turn_of(state: State, before: _Turn | None) -> _Turn:
    good = [each for each in state.generations if has_passed(each)]
    if state.status != "completed":
        good = []
    summaries = [each.number for each in state.generations if each.started.summarising]
    ends = [
        one
        for one, later in pairwise(good)
        if _hands_off(state, one) or any(one.number < n < later.number for n in summaries)
    ]
    numbers = [state.generations.index(each) + 1 for each in ends + good[-1:]]
    items = state.request.input
    return _Turn(
        [_RELEASED] if state.released is not None else numbers,
        state.requested.agent,
        state.agent,
        _declared(state.requested.content.request),
        _declared(state.request),
        begins_anew=it.has_any(items, it.Compaction)
        or bool(good and summaries and summaries[0] < good[0].number)
        or state.requested.handoff_due is not None,
        has_summary=bool(summaries),
        made_calls=bool(before and before.made_calls) or any(each.calls for each in good),
        ran_calls=it.has_any(state.output, it.McpCall),
        lacks_server_calls=bool(state.requested.follows) and not it.has_any(items, it.McpCall),
    )


def _declared(request: Request) -> frozenset[str]:
    """The names of its tools, and the labels of its servers."""
    names = (getattr(tool, "name", "") for tool in request.tools)
    return frozenset([*names, *map(label_of, request.server_tools)])


def _hands_off(state: State, generation: Generation) -> bool:
    places = _items_of(state, generation)
    return any(c.ruling.server == HANDOFF and c.index in places for c in state.calls.values())


def _ends(session: _Session, family: Family) -> Iterator[tuple[str, int]]:
    """The response and the generation at which each stretch ends."""
    turns = session.turns
    carried_on = set()
    for key, turn in turns.items():
        if not turn.ends or turn.begins_anew:
            continue
        before = family.before(key)
        while before:
            earlier = turns[before]
            if earlier.ends:
                is_lost = earlier.ran_calls and turn.lacks_server_calls
                # Its calls would be taught in an example that does not offer their tools.
                is_lost |= earlier.made_calls and not earlier.last_tools <= turn.first_tools
                if earlier.last_agent == turn.first_agent and not is_lost:
                    carried_on.add(before)
            if earlier.ends or earlier.has_summary:
                break
            before = family.before(before)
    for key, turn in turns.items():
        for generation in turn.ends[:-1] if key in carried_on else turn.ends:
            yield key, generation


def _items_of(state: State, generation: Generation) -> range:
    later = state.generations[state.generations.index(generation) + 1 :]
    return range(generation.first_item, later[0].first_item if later else len(state.output))


def _refused_items(state: State) -> Iterator[str | None]:
    """The calls that the gate or a guard turned down, and what was written only for those."""
    for generation in state.generations:
        places = _items_of(state, generation)
        calls = [index for index in places if type(state.output[index]) is it.McpCall]
        refused = [index for index in calls if _is_rejected(state, index)]
        is_all = bool(refused) and len(refused) == len(generation.calls)
        if is_all or not (has_passed(generation) or generation.started.summarising):
            refused = list(places)
        yield from filter(None, (state.output[index].id for index in refused))


def _is_rejected(state: State, index: int) -> bool:
    """Only a call that was let through has a state of its own."""
    call = state.calls.get(ids.place_of(state.output[index].id or ""))
    return call is None or call.ruling.action == "reject"


def _without_refused(items: list[it.Item]) -> list[it.Item]:
    """Less the calls that a person turned down, and those that say that they were refused.

    A history that a client brought has no record but its items.
    """
    answers = [item for item in items if type(item) is it.McpApprovalResponse]
    denied = {each.approval_request_id for each in answers if not each.approve}
    denied = {key for key in denied if not ids.is_review(key)}

    def is_refused(item: it.Item) -> bool:
        if denied and (item.id in denied or getattr(item, "approval_request_id", None) in denied):
            return True
        return type(item) is it.McpCall and Call.of(item).status in ("refused", "denied")

    kept = [item for item in items if not is_refused(item)]
    if len(kept) == len(items):
        return kept
    # What a generation wrote goes too, if none of its calls is left.
    in_vain = _calling(items) - _calling(kept)
    return [item for item in kept if generation_of(item.id) not in in_vain]


def _calling(items: list[it.Item]) -> set[object]:
    kinds = (it.McpCall, it.McpApprovalRequest, it.ClientCall)
    return set(filter(None, (generation_of(item.id) for item in items if isinstance(item, kinds))))


def _write(
    recorded: Recorded, generation: int, session: _Session, query: DatasetQuery
) -> Example | None:
    state = recorded.state
    end = len(state.output)
    if generation != _RELEASED:
        end = _items_of(state, state.generations[generation - 1]).stop
        state_then = recorded.before(generation)
    else:
        state_then = state
    history = [
        item
        for item in _without_refused([*recorded.past, *state.input_items(), *state.output[:end]])
        if item.id not in session.unwanted
        and item not in session.asides
        and not (isinstance(item, it.ClientCall) and item.status == "incomplete")
    ]
    request = state_then.request
    toolbox = Toolbox.of(state_then, recorded.past)
    transcript = Transcript(request, history, toolbox, images=True, clips=("audio", "video"))
    messages: list[Any] = fit_roles(transcript.messages(), Dialect())
    if not query.images:
        messages = list(takewhile(lambda each: isinstance(each["content"], str), messages))
    messages = [_fitted(message, query) for message in messages]
    messages = [each for each in messages if each["role"] != "assistant" or _is_reply(each)]
    while messages and not _is_reply(messages[-1]):
        messages.pop()
    if not _weigh(messages, session.taught, has_summary=it.has_any(history, it.Compaction)):
        return None
    return {"messages": messages, "tools": definitions(toolbox.tools)}


def _is_reply(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and bool(message["content"] or "tool_calls" in message)


def _fitted(message: dict[str, Any], query: DatasetQuery) -> dict[str, Any]:
    if not query.reasoning:
        message.pop("reasoning_content", None)
    if query.arguments == "object":
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.decode(call["function"]["arguments"])
    return message


def _weigh(messages: list[dict[str, Any]], taught: set[bytes], *, has_summary: bool) -> bool:
    """Mark the replies that an earlier example has. Is any left?"""
    new = set()
    pairs = pairwise([{"content": ""}, *messages])
    replies = [(before["content"], each) for before, each in pairs if each["role"] == "assistant"]
    for number, (before, reply) in enumerate(replies):
        # A summary keeps the calls with which the last example ended, and not what led to them.
        was_kept = has_summary and number == 0 and _digest(None, reply) in taught
        digest = _digest(before, reply)
        if was_kept or digest in taught:
            reply["weight"] = 0
        else:
            new.add(digest)
    taught |= new
    taught.update(_digest(None, reply) for _, reply in replies[-1:] if "tool_calls" in reply)
    return bool(new)


def _digest(before: object, reply: dict[str, Any]) -> bytes:
    calls = [call["function"] for call in reply.get("tool_calls", ())]
    return sha256(json.encode([before, reply["content"], calls])).digest()
