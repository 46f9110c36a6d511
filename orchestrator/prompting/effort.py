"""`reasoning.effort` as each template's own thinking switch."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, get_args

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


def level(effort: Effort, format_name: str | None) -> str:
    return _LEVELS.get(format_name or "", _USUAL_LEVELS).split()[get_args(Effort).index(effort)]


def switches(
    effort: Effort, format_name: str | None, read: Container[str] | None
) -> dict[str, Any]:
    """The template variables for an effort. `read` is those that the template reads, if known."""
    on = effort != "none"
    variables: dict[str, Any] = {
        "enable_thinking": on,
        "thinking": on,
        "reasoning": on,
        "thinking_mode": "enabled" if on else "disabled",
        "reasoning_effort": level(effort, format_name),
        "thinking_effort": level(effort, format_name),
    }
    if read is None:
        graded = "thinking_effort" if format_name == "kimi_k3" else "reasoning_effort"
        read = (*_USUAL_SWITCHES, graded) if format_name in _LEVELS else _USUAL_SWITCHES
    return {name: value for name, value in variables.items() if name in read}
