"""When `decide` tries a failed generation again."""

from orchestrator.core import events as ev
from orchestrator.core.decide import Generate, decide
from orchestrator.core.fold import fold
from orchestrator.core.request import Request
from tests.unit.core.scenarios import BUSY, TOO_LONG


def step_after(*tries):
    """Each try is a failure, and how many turns its prompt left out."""
    content = ev.RequestContent(Request(truncation="auto"))
    events = [ev.Requested(version=2, id="resp_1", at=0, tenant="t", model="m", content=content)]
    for failure, dropped in tries:
        events += [
            ev.GenerationStarted(at=0, engine="engine", mode="raw", dropped=dropped),
            ev.GenerationFinished(at=0, finish="error", failure=failure),
            ev.BatchJudged(verdict="failed"),
        ]
    return decide(fold(events), [], 0)


def test_a_prompt_that_cannot_be_cut_further_fails_though_the_engine_was_busy_in_between():
    ended = step_after((TOO_LONG, 2), (BUSY, 2), (TOO_LONG, 2)).event
    assert (ended.status, ended.failure) == ("failed", TOO_LONG)


def test_a_prompt_is_cut_again_while_each_cut_leaves_more_out():
    step = step_after((TOO_LONG, 0), (BUSY, 1), (TOO_LONG, 1))
    assert step == Generate(None, dropped=1, overflowed=True)
