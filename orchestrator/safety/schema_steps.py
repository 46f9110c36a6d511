"""The budget of one schema check.

Work is counted in steps, each about a microsecond on an ordinary machine. So the same schema and
value get the same verdict on any machine, under any load.

Matching a pattern is the one thing that cannot be counted: the regex engine can only be stopped by
its CPU clock. A match first gets the short time that its steps pay for, and then longer tries.
When those run out, we time a fixed match to learn how slow the machine is now, stretch every
limit by that much, and start again. A refusal therefore means that the match needs far more work
than the fixed one, and not that the machine is slow.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import regex

MAX_STEPS = 2_000_000  # to prepare a schema, and again to check a value

_STEP_SECONDS = 1e-6
_MATCH_STEPS = 20
_CHARACTERS_PER_STEP = 20
_LONGEST_TRY_SECONDS = 0.05
_RETRY_SECONDS = 0.5  # for all of a check's longer tries together
_FIXED_PATTERN = "^(a|aa)+$"
_FIXED_TEXT = "a" * 20 + "!"
_FIXED_SECONDS = 0.002  # what that match takes on an ordinary machine


class Uncheckable(Exception):
    """Not a ValidationError, which `not` or `anyOf` could turn into a pass."""


class NeedsThread(Exception):
    """The check is too much for the event loop. This is no verdict: it runs again in a thread."""


class StepBudget:
    """`leave_loop_at` is a monotonic time, or None if the check may take its time."""

    def __init__(self, leave_loop_at: float | None, steps: int | None = None) -> None:
        self._steps = MAX_STEPS if steps is None else min(steps, MAX_STEPS)
        self._leave_loop_at = leave_loop_at
        self._retry_seconds = _RETRY_SECONDS
        self._slowness: float | None = None

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise Uncheckable("checking it takes too much work")
        if self._leave_loop_at is not None and time.monotonic() > self._leave_loop_at:
            raise NeedsThread

    def matches(self, pattern: regex.Pattern[str], text: str) -> bool:
        steps = _MATCH_STEPS + len(text) // _CHARACTERS_PER_STEP
        self.spend(steps)
        found = self._try_for_longer_and_longer(pattern, text, steps * _STEP_SECONDS)
        if found is None and self._slowness is None:
            self._slowness = _measure_slowness()
            self._retry_seconds = _RETRY_SECONDS
            found = self._try_for_longer_and_longer(pattern, text, steps * _STEP_SECONDS)
        if found is None:
            raise Uncheckable("a pattern takes too long to match")
        return found

    def _try_for_longer_and_longer(
        self, pattern: regex.Pattern[str], text: str, seconds: float
    ) -> bool | None:
        longest = _LONGEST_TRY_SECONDS + 4 * seconds
        while True:
            timeout = seconds * (self._slowness or 1)
            if self._leave_loop_at is not None and time.monotonic() + timeout > self._leave_loop_at:
                raise NeedsThread
            try:
                # With the GIL held, since the engine's clock counts every thread's CPU.
                return pattern.search(text, timeout=timeout, concurrent=False) is not None
            except (TimeoutError, MemoryError):
                if seconds >= longest:
                    return None
            seconds = min(4 * seconds, longest)
            self._retry_seconds -= seconds
            if self._retry_seconds < 0:
                return None


def _measure_slowness() -> float:
    import regex  # the schema's own patterns have loaded it

    pattern = regex.compile(_FIXED_PATTERN)
    began = time.process_time()
    pattern.search(_FIXED_TEXT, concurrent=False)
    return max((time.process_time() - began) / _FIXED_SECONDS, 1)
