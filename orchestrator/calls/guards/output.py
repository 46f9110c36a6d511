"""Keeping a generation's output out of the log until its guards have decided.

`take` stands between the generation and the journal. With an answer guard it holds everything. With
call guards alone, text and reasoning go on at once, and it holds the calls and the engine's raw
chunks, which spell them out. `decide` asks the guards, and `release` then appends the decisions,
the output and the gate's verdict in one go, so that they are in one commit.

If nothing was removed, the log gets what it would have got without guards. Otherwise it gets only
what is left, with no raw chunks, and the generation is marked as `redacted`. What no guard has seen
is removed too: the arguments of a call that the gate did not pass, and the text of a generation
that was stopped.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import partial

from msgspec.structs import replace

from orchestrator import clock
from orchestrator.calls.guards.chain import Checked, Guards, Subject, can_review, denied
from orchestrator.calls.guards.moved_citations import moved
from orchestrator.concurrency.threads import in_thread
from orchestrator.concurrency.waiting import together
from orchestrator.core import events as ev
from orchestrator.core import gate, ids
from orchestrator.core.citations import cited_runs
from orchestrator.core.display import call_item_id
from orchestrator.core.state import State
from orchestrator.core.toolbox import Choice, Toolbox
from orchestrator.safety.schemas import violation, without_stalling

Pieces = list[tuple[ev.Channel, str]]
_Written = ev.DeltasReceived | ev.GenerationContinued
_LET_THROUGH = ("dispatch", "ask", "hand_back")


class HeldOutput:
    def __init__(
        self,
        guards: Guards,
        state: State,
        toolbox: Toolbox,
        choice: Choice,
        append: Callable[[ev.Event], None],
    ) -> None:
        self._guards = guards
        self._state = state
        self._toolbox = toolbox
        self._choice = choice
        self._append = append
        self._guards_text = "answer" in guards.stages
        self._guards_calls = "call" in guards.stages
        self._hides_unseen = guards.removes_arguments
        # Logprobs come with the text, and may spell out a call.
        self._holds_text = self._guards_text or (
            self._hides_unseen and state.request.wants_logprobs
        )
        self._held: list[_Written | ev.SourcesCited] = []
        self._calls: list[ev.CallParsed] = []
        self._finished: ev.GenerationFinished | None = None
        self._decided = False
        self._decisions: list[ev.Guarded] = []
        self._left: list[ev.Event] | None = None  # the text and reasoning, if a guard changed them
        self._denial: ev.Guarded | None = None  # of the answer
        self._verdict: ev.BatchJudged | None = None
        self._calls_changed = False

    def take(self, event: ev.Event) -> None:
        may_remove = self._guards_text or self._hides_unseen
        if may_remove and isinstance(event, ev.DeltasReceived | ev.GenerationContinued):
            self._take_written(event)
        elif isinstance(event, ev.SourcesCited) and self._holds_text:
            self._held.append(event)
        elif isinstance(event, ev.CallParsed):
            self._calls.append(event)
        elif isinstance(event, ev.GenerationFinished):
            self._finished = event
        else:
            self._append(event)

    def _take_written(self, event: _Written) -> None:
        if isinstance(event, ev.GenerationContinued):  # no guard is shown what was discarded
            event = replace(event, content=replace(event.content, discarded=""))
        if self._holds_text:
            return self._held.append(event)
        pieces = ev.pieces_of(event)
        if pieces and event.content.pieces is None and not self._held:
            return self._append(event)
        if pieces:
            self._append(_text_alone(pieces))
        self._held.append(replace(event, content=replace(event.content, pieces=[])))

    async def decide(self) -> None:
        """It may be interrupted."""
        if self._finished is None or self._finished.finish == "cancelled":
            return
        if self._guards_text:
            await self._decide_on_text()
        if self._calls and self._guards_calls and not self._denial:
            await self._decide_on_calls()
        self._decided = True

    async def _decide_on_text(self) -> None:
        slot = ids.slot(len(self._state.generations), 0)
        pieces = self._pieces()
        written = "".join(text for channel, text in pieces if channel == "text")
        answer = Checked(written)
        thought = Checked("".join(text for channel, text in pieces if channel == "reasoning"))
        summarising = self._state.generations[-1].started.summarising
        is_final = not (self._calls or summarising)
        if answer.text.strip():
            can_ask = can_review(self._state.requested) or not is_final
            answer = await self._guards.check("answer", slot, answer.text, can_ask=can_ask)
        if answer.asks and not is_final:
            answer.text = ""  # only an answer is worth a pause
        withheld = answer.removes or answer.asks
        # Otherwise the reasoning goes too: it has most likely drafted what was removed.
        if thought.text.strip() and not withheld:
            thought = await self._guards.check("reasoning", slot, thought.text, can_ask=False)
        self._decisions += answer.events + thought.events
        # A session can go on without its summary, and would else fail at every later turn.
        if not self._state.generations[-1].is_automatic_summary:
            self._denial = answer.denial
        if withheld or thought.removes:
            self._left = []
            if not (withheld or thought.denial) and thought.text:
                self._left.append(_text_alone([("reasoning", thought.text)]))
            if not answer.denial and answer.text:
                self._left += await self._with_citations(written, answer.text)

    async def _with_citations(self, written: str, left: str) -> list[ev.Event]:
        cited = (event for event in self._held if isinstance(event, ev.SourcesCited))
        citations = [citation for event in cited for citation in event.content.citations]
        if citations:
            citations = await in_thread(moved, citations, written, left)
        events: list[ev.Event] = []
        for text, at_its_end in cited_runs(left, citations):
            events.append(_text_alone([("text", text)]))
            if at_its_end:
                events.append(ev.SourcesCited(content=ev.CitedSpans(at_its_end)))
        return events

    async def _decide_on_calls(self) -> None:
        """The gate comes first, so that guards see valid arguments, and again after a change."""
        verdict = await self._judge(self._calls)
        positions = [n for n, ruling in enumerate(verdict.rulings) if ruling.action in _LET_THROUGH]
        answers = await together(partial(self._check_call, verdict, n) for n in positions)
        checks = dict(zip(positions, answers, strict=True))
        calls = self._calls.copy()
        for position, checked in checks.items():
            self._decisions += checked.events
            if checked.removes and not checked.denial:
                calls[position] = _with_arguments(calls[position], checked.text)
        if calls != self._calls:
            verdict = await self._judge(calls)
        rulings = verdict.rulings.copy()
        ruled = verdict.content.calls.copy()
        for position, call in enumerate(calls):
            check = checks.get(position)
            denial = check.denial if check else None
            if self._hides_unseen and (check is None or denial):
                calls[position] = _without_arguments(call)
                ruled[position] = replace(
                    ruled[position], arguments=ruled[position].arguments and "{}"
                )
            if verdict.verdict != "passed":
                continue
            if denial:
                tool = self._toolbox.called(call.content.name)
                why = f"Not run. {denied(denial, 'this call')}"
                rulings[position], ruled[position] = gate.rejected(tool, call.content.name, why)
            elif check and check.asks and rulings[position].action in _LET_THROUGH:
                rulings[position] = replace(rulings[position], action="ask")
            elif check is None and rulings[position].action in _LET_THROUGH:
                # The second gate had room for it, since a changed call no longer fits its schema.
                tool = self._toolbox.called(call.content.name)
                why = "Not run. Make the call again."
                rulings[position], ruled[position] = gate.rejected(tool, call.content.name, why)
        self._calls_changed = calls != self._calls
        self._calls = calls
        self._verdict = replace(
            verdict, rulings=rulings, content=replace(verdict.content, calls=ruled)
        )

    async def _judge(self, calls: list[ev.CallParsed]) -> ev.BatchJudged:
        """What the gate would say if these calls were in the log."""
        state = copy(self._state)
        generation = replace(state.generations[-1], calls=calls, finished=self._finished)
        state.generations = [*state.generations[:-1], generation]
        check = partial(violation, quoting=not self._hides_unseen)  # no guard has seen that value
        return await without_stalling(
            partial(gate.judge, state, self._toolbox, self._choice, check)
        )

    async def _check_call(self, verdict: ev.BatchJudged, position: int) -> Checked:
        state = self._state
        ruling = verdict.rulings[position]
        call = verdict.content.calls[position]
        slot = ids.slot(len(state.generations), position)
        ours = ruling.action != "hand_back"
        call_id = ids.item_id("call", state.id, slot)
        if ours:
            call_id = call_item_id(state, ruling.server, slot)
        arguments = gate.as_input(call.arguments) if ruling.kind == "custom" else call.arguments
        return await self._guards.check_call(
            slot,
            Subject(call_id, ruling.server, call.name),
            arguments,
            can_ask=state.requested.rules.can_ask if ours else can_review(state.requested),
        )

    def release(self) -> None:
        """Close the generation, whether or not the guards got to decide."""
        finished = self._finished
        if finished is None:
            return
        if not self._decided:
            if finished.finish != "error":
                finished = replace(finished, finish="cancelled")
            self._left = [] if self._guards_text else None
        if self._verdict is None and self._calls and self._hides_unseen:
            self._calls = list(map(_without_arguments, self._calls))
            self._calls_changed = True
        # The chunks of a generation that broke off may end with the start of a call.
        broke_off = finished.finish != "stop" and bool(self._held)
        redacted = (
            self._left is not None or self._calls_changed or (broke_off and self._hides_unseen)
        )
        if redacted:
            content = replace(finished.content, extras=None)
            finished = replace(finished, redacted=True, content=content)
        for event in (
            *self._decisions,
            *(self._remains() if redacted else self._held),
            *self._calls,
        ):
            self._append(event)
        self._append(finished)
        if self._state.stop or self._state.generations[-1].finish != "stop":
            return  # the gate refuses such a batch whatever its calls are
        if self._denial:
            failure = ev.Failure(ev.GUARD_DENIED, 400)
            note = ev.Note(denied(self._denial, "the answer"))
            self._append(
                ev.StopRequested(at=clock.now(), cause="error", failure=failure, content=note)
            )
        elif self._verdict and not self._state.generations[-1].started.summarising:
            self._append(self._verdict)

    def _pieces(self) -> Pieces:
        written = (event for event in self._held if not isinstance(event, ev.SourcesCited))
        return [piece for event in written for piece in ev.pieces_of(event)]

    def _remains(self) -> list[ev.Event]:
        events: list[ev.Event] = [
            replace(event, content=ev.Continuation())
            for event in self._held
            if isinstance(event, ev.GenerationContinued)
        ]
        if self._left is not None:
            return events + self._left
        pieces: Pieces = []
        for event in self._held:
            if not isinstance(event, ev.SourcesCited):
                pieces += ev.pieces_of(event)
                continue
            events += [_text_alone(pieces), event] if pieces else [event]
            pieces = []
        return [*events, _text_alone(pieces)] if pieces else events


def _text_alone(pieces: Pieces) -> ev.DeltasReceived:
    return ev.DeltasReceived(content=ev.Deltas([], pieces))


def _with_arguments(call: ev.CallParsed, arguments: str) -> ev.CallParsed:
    return replace(call, content=ev.CallText(call.content.name, arguments))


def _without_arguments(call: ev.CallParsed) -> ev.CallParsed:
    """Whether they were JSON still shows, since the gate's verdict follows from that."""
    is_json = gate.decoded(call.content.arguments) is not gate.NOT_JSON
    return _with_arguments(call, "{}" if is_json else "")
