"""Running an agent against a recorded session: the recorded model, with today's tools."""

from __future__ import annotations

import json
import os
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from msgspec import to_builtins

from orchestrator.core.citations import with_markers
from orchestrator.core.events import CallResult, CallReturned, ResultReceived
from orchestrator.core.ids import is_log_id
from orchestrator.core.items import McpApprovalResponse, Reasoning
from orchestrator.core.problems import Problem
from orchestrator.core.state import Generation, State
from orchestrator.sdk.result import Call, Output, Result, ToolQuestion
from orchestrator.settings import EngineSettings, Settings
from orchestrator.testing.engine.server import ScriptedEngine

if TYPE_CHECKING:
    from orchestrator.log.reader import Logs
    from orchestrator.sdk.agent import Agent

Wholes = dict[str, CallResult]  # results by their call's slot, before any was cut to fit


class Diverged(AssertionError):
    """The agent did not do what the recording holds."""


def scripted(agent: Agent[Output], engine: ScriptedEngine, database: str) -> Agent[Output]:
    """A copy of an agent that calls `engine` and logs to `database`, whatever its config says.

    So do the agents that it hands off to. Its tools stay as they are, sub-agents included.
    """
    # In raw mode a generation may take several requests, and so several scripted replies.
    calling = dict(EngineSettings(engine=[engine.url], mode="chat"))
    own = {name: getattr(agent.settings, name) for name in Settings.model_fields}  # less a server
    changed = calling | {"models": {}, "database": database}
    settings = Settings.model_construct(agent.settings.model_fields_set - {"server"}, **own)
    settings = settings.model_copy(update=changed)
    handoffs = [
        each if isinstance(each, str) else scripted(each, engine, database)
        for each in agent.handoffs
    ]
    unset = dict.fromkeys([*calling, "model", "database", "server"])
    return agent.replace(config=settings, handoffs=handoffs, **unset)


async def rehearse(
    agent: Agent[Output],
    session: str | os.PathLike[str],
    *,
    database: str | None = None,
    compare_outputs: bool = True,
) -> Result[Output]:
    """Put a session's questions to the agent again, with the model saying what it said then.

    `session` is an id in the agent's log or in `database`, or a file from `orchestrator export`.
    The agent's tools really run, and approvals are answered as they were. Nothing is added to its
    log. Raises Diverged where a call or an ending differs, and otherwise returns the last result.
    """
    recorded = await _recorded(session, database or agent.settings.database)
    result: Result[Output] | None = None
    with ScriptedEngine() as engine, TemporaryDirectory() as folder:
        scratch = f"sqlite:///{folder}/log.db"
        double = scripted(agent, engine, scratch).replace(approve=None)
        async with double:
            for state, wholes in recorded:
                engine.reset()
                for generation in state.generations:
                    _queue(engine, state, generation)
                result = await _respond(double, state, result)
                alike = await _same_before_the_cut(wholes, scratch, result.id)
                try:
                    _compare(Result([state], str), result, compare_outputs, alike)
                except Diverged as diverged:
                    if not _lacks_what_was_denied(state):
                        raise
                    why = "what a guard denied is not in the log"
                    raise Problem(f"{state.id} cannot be rehearsed: {why}.") from diverged
    assert result is not None  # a session has a response
    return result


def _lacks_what_was_denied(state: State) -> bool:
    """A denied result is no loss, since its tool runs again."""
    decisions = (event for events in state.guarded.values() for event in events)
    return any(e.decision == "deny" and e.stage in ("input", "call", "answer") for e in decisions)


async def _recorded(
    session: str | os.PathLike[str], database: str | None
) -> list[tuple[State, Wholes]]:
    # Imported here, as a test that only scripts an engine needs no database code.
    from orchestrator.audit.verify.bundle import Bundle
    from orchestrator.log.store import open_reader

    if isinstance(session, str) and is_log_id(session):
        async with open_reader(database) as reader:
            lineage = await reader.lineage(session) or [session]
            recorded = [await _read(reader, key) for key in lineage]
    else:
        bundle = Bundle(Path(session))
        lineage = await bundle.lineage(bundle.session)
        if bundle.faults or not lineage:
            raise Problem(f"{session} is not a session from `orchestrator export`, or is damaged.")
        recorded = [await _read(bundle, key) for key in lineage]
    for state, _ in recorded:
        if state.stop or state.takeovers or not state.ended:
            raise Problem(f"{state.id} was stopped from outside, which cannot be rehearsed.")
    return recorded


async def _read(logs: Logs, response_id: str) -> tuple[State, Wholes]:
    from orchestrator.audit.inspect.replay import kept_events, replay_state

    state = await replay_state(logs, response_id)
    wholes: Wholes = {}
    for event in await kept_events(logs, response_id):
        if isinstance(event, ResultReceived) and event.files_unread:
            continue
        if isinstance(event, ResultReceived | CallReturned):
            wholes.setdefault(event.call, event.content)  # the first is the one that is not cut
    return state, wholes


async def _same_before_the_cut(then: Wholes, database: str, response_id: str) -> set[str]:
    """The ids of today's calls whose tool returned what it did then.

    Where a long result is cut depends on the model's context, which a script does not share.
    """
    from orchestrator.log.store import open_reader

    async with open_reader(database) as reader:
        state, now = await _read(reader, response_id)
    indexes = [state.calls[slot].index for slot, whole in now.items() if then.get(slot) == whole]
    return {state.output[index].id or "" for index in indexes if index is not None}


def _queue(engine: ScriptedEngine, state: State, generation: Generation) -> None:
    """Respelt from what the parser made of it, so the recorded model's format does not matter."""
    if generation.failure and not generation.wrote:
        engine.fails(503 if generation.failure.transient else 400)
        return
    following = state.generations[generation.number : generation.number + 1]
    items = state.output[generation.first_item : following[0].first_item if following else None]
    reasoning = "".join(item.text for item in items if isinstance(item, Reasoning))
    answer = with_markers("".join(generation.answer), generation.citations)
    chunks = [f"<think>{reasoning}</think>" if reasoning else "", answer]
    for call in generation.calls:
        name = json.dumps(call.content.name)
        arguments = call.content.arguments
        rest = f"{arguments}}}\n</tool_call>" if call.complete else "{"
        chunks.append(f'<tool_call>\n{{"name": {name}, "arguments": {rest}')
    finish = generation.finish if generation.finish in ("stop", "length") else "error"
    engine.says([chunk for chunk in chunks if chunk], finish)


async def _respond(
    agent: Agent[Output], state: State, before: Result[Output] | None
) -> Result[Output]:
    """Send the recorded input. Its approvals are matched to today's by their order."""
    asked: list[Call | ToolQuestion] = [*before.approvals, *before.questions] if before else []
    today = sorted(each.id for each in asked)
    answers = [item for item in state.request.input if isinstance(item, McpApprovalResponse)]
    renamed = dict(zip(sorted(a.approval_request_id for a in answers), today, strict=False))
    items: list[dict[str, Any]] = to_builtins(state.request.input)
    for item in items:
        key = item.get("approval_request_id")
        if key:
            item["approval_request_id"] = renamed.get(key, key)
    return await agent.run(items, session=before.id if before else None)


def _compare(recorded: Result[Any], result: Result[Any], outputs: bool, alike: set[str]) -> None:
    def told(call: Call | None, with_output: bool) -> str:
        if call is None:
            return "no call"
        output = call.error or call.output
        said = f": {output!r}" if with_output and output else ""
        return f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)}) {call.status}{said}"

    def ending(each: Result[Any]) -> str:
        return f"{each.status}, ended by {each.ended_by}, {'an' if each.ok else 'no'} answer"

    pairs = zip_longest(recorded.calls + recorded.approvals, result.calls + result.approvals)
    steps = []
    for old, new in pairs:
        with_output = outputs and not (new and new.id in alike)
        steps.append((told(old, with_output), told(new, with_output), new and new.error))
    for then, now, why in [*steps, (ending(recorded), ending(result), result.error)]:
        if then != now:
            because = f"\n  because:  {why}" if why and why not in now else ""
            raise Diverged(
                f"{recorded.id} differs.\n  recorded: {then}\n  now:      {now}{because}"
            )
