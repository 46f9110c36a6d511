"""`reasoning.effort` and `reasoning.context` as each template's own thinking switches."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple, get_args

from orchestrator.core.request import Effort

# What a template calls each of: none, minimal, low, medium, high, xhigh, max.
_LEVELS = {
    "harmony": "low low low medium high high high",
    "mistral": "none high high high high high high",
    "deepseek_v4": "low low low medium high max max",
    "hy_v4": "no_think low low high high high high",
    "inkling": "none minimal low medium high max max",
    "kimi_k3": "low low low high high max max",
}
_USUAL_LEVELS = "low low low medium high high high"
_USUAL_SWITCHES = ("enable_thinking", "thinking")
GRADED = ("reasoning_effort", "thinking_effort", "reasoning_strength")
THINKING_VARIABLES = (*_USUAL_SWITCHES, *GRADED, "reasoning", "thinking_mode", "thinking_budget")
ON = {"enable_thinking": True, "thinking": True}
LADDER = ("no_think", *get_args(Effort))
_OFF = ("no_think", "none")
# With these, a template that has the choice shows the reasoning of earlier turns too.
_KEEPING = {
    "clear_thinking": False,
    "drop_thinking": False,
    "truncate_history_thinking": False,
    "keep_past_thinking": True,
    "preserve_thinking": True,
    "preserved_thinking": True,
}
SWITCHES = frozenset((*THINKING_VARIABLES, *_KEEPING))


class Levels(NamedTuple):
    """What a template was found to do with each name of a level."""

    taken: tuple[str, ...] = LADDER  # it does not refuse these
    known: tuple[str, ...] = ()  # and tells these from a word that it has never heard of

    def nearest(self, wanted: str) -> str:
        """Of two that are as near, the higher. Some thinking is never rounded down to none."""

        def distance(name: str) -> tuple[bool, int, int]:
            step = LADDER.index(name) - LADDER.index(wanted)
            return name in _OFF and wanted not in _OFF, abs(step), -step

        return min(self.taken, key=distance, default=wanted)


UNTRIED = Levels()


def level(effort: Effort, format_name: str | None, levels: Levels = UNTRIED) -> str:
    if effort in levels.known:
        return effort
    if levels.taken != LADDER:
        return levels.nearest(effort)
    return _LEVELS.get(format_name or "", _USUAL_LEVELS).split()[get_args(Effort).index(effort)]


def switches(
    effort: Effort, format_name: str | None, read: Container[str] | None, levels: Levels = UNTRIED
) -> dict[str, Any]:
    """The template variables for an effort. `read` is those that the template reads, if known."""
    on = effort != "none"
    variables: dict[str, Any] = {
        "enable_thinking": on,
        "thinking": on,
        "reasoning": on,
        "thinking_mode": "enabled" if on else "disabled",
        **dict.fromkeys(GRADED, level(effort, format_name, levels)),
    }
    if read is None:
        graded = "thinking_effort" if format_name == "kimi_k3" else "reasoning_effort"
        has_levels = format_name in _LEVELS or levels != UNTRIED
        read = (*_USUAL_SWITCHES, graded) if has_levels else _USUAL_SWITCHES
    return {name: value for name, value in variables.items() if name in read}


def keeping_reasoning(read: Container[str] | None) -> dict[str, Any]:
    """The template variables for the context `all_turns`. `read` is as for `switches`."""
    return {name: value for name, value in _KEEPING.items() if read is None or name in read}
