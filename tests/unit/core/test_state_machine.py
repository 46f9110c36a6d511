"""The core keeps its guarantees, however a session's responses are stopped, handed over or crashed.

`scenarios` makes up requests and replies, `simulation` runs them, and `guarantees` judges. The
audit's rules are checked at every event. To see which states the runs reach, pass
`-n0 --hypothesis-show-statistics`.
"""

import sys
from random import Random

from hypothesis import HealthCheck, Phase, event, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from msgspec.structs import replace

from orchestrator.core import events as ev
from orchestrator.core.items import McpApprovalRequest
from tests.unit.core import guarantees, scenarios
from tests.unit.core.simulation import Session, Simulation

# How many of its waits the worker passes first, and whether those count from its next sending of
# calls. Calls are out for a small part of the time, and that is when most can go wrong.
MOMENTS = st.tuples(st.integers(0, 40), st.just(False)) | st.tuples(
    st.integers(0, 3), st.just(True)
)


class Responses(RuleBasedStateMachine):
    """One session. As soon as a response has ended and been judged, the next one begins."""

    run = None

    @initialize(seed=st.integers(0, 2**32))
    def begin(self, seed):
        self.dice = Random(seed)
        self.session = Session()
        self.responses = 0
        self._next_response()

    @rule(moment=MOMENTS)
    def work(self, moment):
        self._wait_for(*moment)

    @rule()
    def finish_undisturbed(self):
        for _ in range(3):
            self._finish()
            self._next_response()

    @rule(moment=MOMENTS, cause=st.sampled_from(["cancel", "caller_left", "error"]))
    def stop(self, moment, cause):
        self._wait_for(*moment)
        if cause != "caller_left" or not self.run.requested.background:
            self.run.stop(cause)

    @rule(moment=MOMENTS)
    def hand_over(self, moment):
        self._wait_for(*moment)
        if self.run.requested.background:
            self.run.hand_over()

    @rule(moment=MOMENTS, gaps=st.lists(st.integers(0, 6), max_size=2), cancelled=st.booleans())
    def crash(self, moment, gaps, cancelled):
        """Its successors may crash too, while they close what it left open."""
        self._wait_for(*moment)
        self.run.crash()
        for gap in gaps:
            self._advance(gap)
            self.run.crash()
        if cancelled and not gaps:  # while it had no worker
            self.run.stop("cancel")

    @invariant()
    def guarantees_hold_so_far(self):
        run = self.run
        guarantees.only_good_calls_of_sound_batches_leave(run, guarantees.batches_of(run))
        guarantees.a_call_is_sent_at_most_once(run)
        guarantees.every_view_gives_one_answer(run)

    def teardown(self):
        if self.run and not sys.exception():
            self._finish()
        elif self.run:
            note("\n".join(["The last response's log:", *map(repr, self.run.log)]))

    def _wait_for(self, waits, from_sending):
        for _ in range(100 if from_sending else 0):
            if self.run.calling:
                break
            self._advance(1)
        self._advance(waits)

    def _advance(self, waits):
        for _ in range(waits):
            self.run.advance()
            if self.run.over:
                self._finish()
                self._next_response()

    def _finish(self):
        run = self.run
        while not run.over:
            run.advance()
        batches = guarantees.batches_of(run)
        self.guarantees_hold_so_far()
        guarantees.approved_calls_get_an_outcome(run)
        guarantees.known_results_are_kept(run)
        guarantees.facts_alone_fold_and_pass_the_audit(run)
        guarantees.abandoned_text_enters_no_prompt(run, batches)
        guarantees.limits_hold(run, batches)
        guarantees.it_ends_as_the_docs_say(run, batches)
        for reached in _states_reached(run, batches):
            event(reached)

    def _next_response(self):
        """It may answer the latest approval requests, even those that were answered before."""
        dice = self.dice
        known = self.session.approvals
        for item in self.run.state.output if self.run else []:
            if isinstance(item, McpApprovalRequest) and item.name:
                known.append(
                    ev.Approval(item.id, True, item.server_label, item.name, item.arguments)
                )
        answered = [approval for approval in known[-2:] if dice.random() < 0.3]
        answers = [replace(approval, approved=dice.random() < 0.8) for approval in answered]
        self.responses += 1
        requested = scenarios.requested(dice, self.responses, answers)
        self.run = Simulation(requested, self.session, dice)


def _states_reached(run, batches):
    yield f"ended {run.log[-1].status} by {run.log[-1].ended_by}"
    yield from (f"batch: {batch.fate}" for batch in batches)
    if sum(bool(batch.leaving) for batch in batches) >= 3:
        yield "three rounds of calls"
    dispatched = set()
    unfitted = set()
    for logged in run.log:
        match logged:
            case ev.Dispatched():
                if logged.call in dispatched:
                    yield "call dispatched again"
                if logged.tool in scenarios.NEED_APPROVAL:
                    yield "approved call dispatched"
                dispatched.add(logged.call)
            case ev.ResultReceived():
                unfitted.add(logged.call)
            case ev.CallReturned():
                unfitted.discard(logged.call)
                yield "approval repeated" if logged.recorded_in else f"result: {logged.outcome}"
            case ev.BatchJudged(repair=True):
                yield "repair"
            case ev.StopRequested() | ev.TakenOver() | ev.HandedOver():
                yield type(logged).__name__ + (" before a result is fitted" if unfitted else "")


TestResponses = Responses.TestCase
TestResponses.settings = settings(
    derandomize=True,
    deadline=None,
    max_examples=60,
    stateful_step_count=25,
    phases=[Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=[HealthCheck.too_slow],
)
