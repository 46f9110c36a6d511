"""Who wrote a message, under any of the names that clients give them."""

from __future__ import annotations

from typing import Any, Literal

from orchestrator.api.parts import read_parts
from orchestrator.core import items as it
from orchestrator.core.problems import Problem
from orchestrator.intake.conversion import missing

Role = Literal["user", "assistant", "system", "developer", "tool"]
_ROLES: dict[str, Role] = {
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "model": "assistant",
    "ai": "assistant",
    "system": "system",
    "developer": "developer",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
}


def role_of(given: Any) -> Role | None:
    return _ROLES.get(given) or _ROLES.get(given.lower()) if type(given) is str else None


def read_message(given_role: Any, content: Any, last_at: str | None, *, alone: bool) -> it.Message:
    """`last_at` is its place, if it ends the request. One that is `alone` is no history."""
    if type(content) is str and given_role == "user":
        return it.user_message(content)
    role = role_of(given_role)
    new = last_at is not None and (alone or role == "user")
    if new and content is None:
        raise missing(f"{last_at}.content")
    if new and not isinstance(content, str | list | dict):
        raise Problem("`content` must be text or a list of parts.", param=f"{last_at}.content")
    if role is None or role == "tool":
        if alone:
            why = "`role` must be user, assistant, system or developer."
            raise Problem(why, param=f"{last_at}.role")
        author = [it.InputText(f"[From {given_role!s:.64}:]")] if given_role else []
        return it.Message(role="user", content=[*author, *read_parts(content)])
    text = it.OutputText if role == "assistant" else it.InputText
    parts = read_parts(content, text, f"{last_at}.content" if new else None)
    return it.Message(role=role, content=parts)
