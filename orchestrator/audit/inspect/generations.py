"""A stored generation: what it was given, what it wrote, and its prompt written again."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from msgspec import Struct

from orchestrator.audit.damage import undamaged
from orchestrator.audit.inspect.replay import kept_events
from orchestrator.core import events as ev
from orchestrator.core.access import Caller
from orchestrator.core.decide import choose
from orchestrator.core.fold import fold
from orchestrator.core.items import Item
from orchestrator.core.problems import Problem
from orchestrator.core.state import State
from orchestrator.core.toolbox import Toolbox
from orchestrator.core.tools import TOOL_SEARCH
from orchestrator.history.cache import HistoryCache
from orchestrator.history.sessions import Sessions
from orchestrator.log.reader import Logs
from orchestrator.memory.budget import reserve
from orchestrator.memory.large_work import aside_if_large
from orchestrator.memory.weights import prompt_scratch, weigh
from orchestrator.prompting import rebuild_prompt


@dataclass(slots=True)
class Recorded:
    """A response whose content is kept, with the history that it began with."""

    events: list[ev.Event]
    state: State
    past: list[Item]
    starts: list[int]  # the event at which each generation starts

    @classmethod
    async def read(
        cls,
        logs: Logs,
        response_id: str,
        sessions: Sessions | None = None,
        caller: Caller | None = None,
    ) -> Recorded:
        """With a runtime's `sessions` and a `caller`, the history is not read afresh each time."""
        events = await kept_events(logs, response_id)
        with undamaged(response_id):
            state = fold(events)
            try:
                parent = state.requested.parent
                if sessions is None or caller is None or state.ownership.hidden:
                    past = await Sessions(logs, HistoryCache()).before(state.requested, None)
                elif parent:
                    past = (await sessions.continued(parent, caller)).items
                else:
                    past = await sessions.before(state.requested, caller)
            except Problem as problem:
                if problem.param != "previous_response_id":
                    raise
                why = f"The history before {response_id} is erased or missing."
                raise Problem(why, status=410, code="content_not_kept") from problem
        starts = [seq for seq, event in enumerate(events) if type(event) is ev.GenerationStarted]
        return cls(events, state, past, starts)

    def toolbox(self, generation: int) -> Toolbox:
        has_changed = self.state.reassigned or self.state.listings > len(self.state.listed)
        may_differ = has_changed or TOOL_SEARCH in self.state.providers
        return Toolbox.of(self.before(generation) if may_differ else self.state, self.past)

    def before(self, generation: int) -> State:
        """The response as it stood when a generation was about to start. The first is 1."""
        if not 1 <= generation <= len(self.starts):
            why = f"{self.state.id} has {len(self.starts)} generations, numbered from 1."
            why = why if self.starts else f"{self.state.id} did not ask the model."
            raise Problem(why, status=404, code="not_found", param="generation")
        return fold(self.events[: self.starts[generation - 1]])

    def events_of(self, generation: int) -> list[ev.Event]:
        bounds = [*self.starts, len(self.events)]
        return self.events[bounds[generation - 1] : bounds[generation]]


class ShownPrompt(Struct, frozen=True):
    response: str
    generation: int
    rendered: bool  # by us, from a template; otherwise `text` is the JSON that the engine rendered
    text: str
    hash: str  # as logged
    matches: bool


async def prompt_of(logs: Logs, response_id: str, generation: int = 1) -> ShownPrompt:
    recorded = await Recorded.read(logs, response_id)
    state = recorded.before(generation)
    finished = recorded.state.generations[generation - 1].finished
    if finished and finished.recorded_in:  # an earlier attempt wrote the prompt
        return await prompt_of(logs, finished.recorded_in, generation)
    toolbox = recorded.toolbox(generation)
    started = recorded.state.generations[generation - 1].started
    template = await logs.template(started.template) if started.template else None
    if started.template and template is None:
        why = f"The template {started.template} is missing. Run `orchestrator verify`."
        raise Problem(why, status=409, code="log_damaged")
    choice = choose(state, toolbox, summarising=started.summarising)
    history = recorded.past + state.history()
    weight = await aside_if_large(partial(weigh, history, state.request.instructions, state.listed))
    reserve((weight.text + weight.images) * weight.width, prompt_scratch(weight))
    rebuild = partial(rebuild_prompt, started, template, state.request, history, toolbox, choice)
    with undamaged(response_id):
        rebuilt = await aside_if_large(rebuild)
    logged = started.content.prompt_hash
    return ShownPrompt(
        response_id, generation, bool(template), rebuilt.text, logged, rebuilt.matches
    )


def parsed_text(events: Iterable[ev.Event], channel: ev.Channel) -> str:
    """What the parser of the day made of a generation's output."""
    written = (e for e in events if isinstance(e, ev.DeltasReceived | ev.GenerationContinued))
    pieces = (piece for event in written for piece in ev.pieces_of(event))
    return "".join(text for where, text in pieces if where == channel)
