"""Telling a secret that an operator chose from one that anybody could guess."""

from __future__ import annotations

import re

_LEAST_CHARACTERS = 16
_LEAST_DIFFERENT = 5
# A variable that nothing filled in, as a shell, Kubernetes, Windows or a template spells it.
_PLACEHOLDER = re.compile(r"\$\{[^{}]+\}|\$\(\w+\)|\{\{.+\}\}|\A\$[A-Z_][A-Z0-9_]*\Z|\A%\w+%\Z")


def is_placeholder(text: str) -> bool:
    return _PLACEHOLDER.search(text[:512]) is not None


def weakness(secret: str) -> str | None:
    if is_placeholder(secret):
        return "is the name of a variable, and not its value"
    if len(secret) < _LEAST_CHARACTERS or len(set(secret)) < _LEAST_DIFFERENT:
        return f"is easy to guess: it needs {_LEAST_CHARACTERS} or more varied characters"
    return None
