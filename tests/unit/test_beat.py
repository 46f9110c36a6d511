"""Chores of different periods wake at the same moments."""

from types import SimpleNamespace

import pytest

from orchestrator.concurrency import beat


@pytest.fixture
def wakes_at(monkeypatch):
    def wakes_at(now, period):
        loop = SimpleNamespace(time=lambda: now)
        monkeypatch.setattr(beat, "asyncio", SimpleNamespace(get_running_loop=lambda: loop))
        return now + beat.until_beat(period)

    return wakes_at


def test_chores_that_began_at_different_times_wake_together(wakes_at):
    times = [wakes_at(100.3, 2), wakes_at(101.01, 1), wakes_at(101.8, 0.25)]
    assert times == pytest.approx([102] * 3)


@pytest.mark.parametrize("now", [101.999, 102, 102.001])
def test_a_chore_runs_once_on_a_beat_however_its_timer_rounds(wakes_at, now):
    assert wakes_at(now, 0.25) == pytest.approx(102.25)
