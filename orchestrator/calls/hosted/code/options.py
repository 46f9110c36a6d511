"""The function that the model sees, and the options of a container that are obeyed or refused."""

from __future__ import annotations

from typing import Any, Final

from orchestrator.core.problems import Problem
from orchestrator.settings import CodeSettings

NAME: Final = "code_interpreter"
SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string"}},
    "required": ["code"],
    "additionalProperties": False,
}


def memory_for(limit: str | None, settings: CodeSettings, param: str) -> int:
    """In MB."""
    asked = int(limit.removesuffix("g")) * 1024 if limit else settings.memory_mb
    if asked > settings.memory_mb:
        why = f"memory_limit is over code_interpreter.memory_mb ({settings.memory_mb})"
        raise Problem(f"{why}. Ask for less, or leave it out.", code="invalid_value", param=param)
    return asked


def check_network(policy: dict[str, Any] | None, param: str) -> None:
    if policy is not None and policy != {"type": "disabled"}:
        why = 'Code has no network here, so network_policy can only be {"type": "disabled"}.'
        raise Problem(why, code="unsupported_parameter", param=param)
