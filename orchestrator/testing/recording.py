"""Running an agent against a recorded session: the recorded model, with today's tools."""

from __future__ import annotations

import json
import os
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from msgspec import to_builtins

from orchestrator.core.ids import is_log_id
from orchestrator.core.items import McpApprovalResponse, Reasoning
from orchestrator.core.problems import Problem
from orchestrator.core.state import Generation, State
from orchestrator.sdk.result import Call, Output, Result
from orchestrator.settings import EngineSettings
from orchestrator.testing.engine import ScriptedEngine

if TYPE_CHECKING:
    from orchestrator.sdk.agent import Agent


class Diverged(AssertionError):
    """The agent did not do what the recording holds."""


def scripted(agent: Agent[Output], engine: ScriptedEngine, database: str) -> Agent[Output]:
    """A copy of an agent that calls `engine` and logs to `database`, whatever its config says.

    Its tools stay as they are, sub-agents included.
    """
    # In raw mode a generation may take several requests, and so several scripted replies.
    calling = dict(EngineSettings(engine=[engine.url], mode="chat"))
    settings = agent.settings.model_copy(update=calling | {"models": {}, "database": database})
    return agent.replace(config=settings, model=None, database=None, **dict.fromkeys(calling))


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
    states = await _states(session, database or agent.settings.database)
    result: Result[Output] | None = None
    with ScriptedEngine() as engine, TemporaryDirectory() as folder:
        double = scripted(agent, engine, f"sqlite:///{folder}/log.db").replace(approve=None)
        async with double:
            for state in states:
                engine.reset()
                for generation in state.generations:
                    _queue(engine, state, generation)
                result = await _respond(double, state, result)
                _compare(Result([state], str), result, compare_outputs)
    assert result is not None  # a session has a response
    return result


async def _states(session: str | os.PathLike[str], database: str | None) -> list[State]:
    # Imported here, as a test that only scripts an engine needs no database code.
    from orchestrator.audit.inspect.replay import replay_state
    from orchestrator.audit.verify.bundle import Bundle
    from orchestrator.log.store import open_reader

    if isinstance(session, str) and is_log_id(session):
        async with open_reader(database) as reader:
            lineage = await reader.lineage(session) or [session]
            states = [await replay_state(reader, key) for key in lineage]
    else:
        bundle = Bundle(Path(session))
        lineage = await bundle.lineage(bundle.session)
        if bundle.faults or not lineage:
            raise Problem(f"{session} is not a session from `orchestrator export`, or is damaged.")
        states = [await replay_state(bundle, key) for key in lineage]
    for state in states:
        if state.stop or state.takeovers or not state.ended:
            raise Problem(f"{state.id} was stopped from outside, which cannot be rehearsed.")
    return states


def _queue(engine: ScriptedEngine, state: State, generation: Generation) -> None:
    """Respelt from what the parser made of it, so the recorded model's format does not matter."""
    if generation.failure and not generation.wrote:
        engine.fails(503 if generation.failure.transient else 400)
        return
    following = state.generations[generation.number : generation.number + 1]
    items = state.output[generation.first_item : following[0].first_item if following else None]
    reasoning = "".join(item.text for item in items if isinstance(item, Reasoning))
    chunks = [f"<think>{reasoning}</think>" if reasoning else "", "".join(generation.answer)]
    for call in generation.calls:
        name, arguments = json.dumps(call.content.name), call.content.arguments
        rest = f"{arguments}}}\n</tool_call>" if call.complete else "{"
        chunks.append(f'<tool_call>\n{{"name": {name}, "arguments": {rest}')
    finish = generation.finish if generation.finish in ("stop", "length") else "error"
    engine.says([chunk for chunk in chunks if chunk], finish)


async def _respond(
    agent: Agent[Output], state: State, before: Result[Output] | None
) -> Result[Output]:
    """Send the recorded input. Its approvals are matched to today's by their order."""
    today = iter(before.approvals if before else ())
    answers = [item for item in state.request.input if isinstance(item, McpApprovalResponse)]
    renamed = {
        key: call.id
        for key, call in zip(sorted(a.approval_request_id for a in answers), today, strict=False)
    }
    items: list[dict[str, Any]] = to_builtins(state.request.input)
    for item in items:
        if key := item.get("approval_request_id"):
            item["approval_request_id"] = renamed.get(key, key)
    return await agent.run(items, session=before.id if before else None)


def _compare(recorded: Result[Any], result: Result[Any], outputs: bool) -> None:
    def told(call: Call | None) -> str:
        if call is None:
            return "no call"
        said = f": {call.error or call.output!r}" if outputs and (call.error or call.output) else ""
        return f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)}) {call.status}{said}"

    def ending(each: Result[Any]) -> str:
        return f"{each.status}, ended by {each.ended_by}, {'an' if each.ok else 'no'} answer"

    pairs = zip_longest(recorded.calls + recorded.approvals, result.calls + result.approvals)
    steps = [(told(then), told(now), now and now.error) for then, now in pairs]
    for then, now, why in [*steps, (ending(recorded), ending(result), result.error)]:
        if then != now:
            because = f"\n  because:  {why}" if why and why not in now else ""
            raise Diverged(
                f"{recorded.id} differs.\n  recorded: {then}\n  now:      {now}{because}"
            )
