"""What one engine has been found to refuse for one model.

Nothing tells us that an engine has been upgraded, so each finding is forgotten after a while.
Finding it again costs one refused request.
"""

from __future__ import annotations

import time
from collections.abc import Set
from typing import Any

from orchestrator.diagnostics import get_logger

REMEMBERED_SECONDS = 900.0
EVERYONE = ""  # in place of a tenant
_NOTHING: frozenset[str] = frozenset()

log = get_logger(__name__)


class KnownRefusals:
    def __init__(self, engine: str, model: str) -> None:
        self._engine = engine
        self._model = model
        self._until: dict[str, dict[str, float]] = {}  # for each tenant, by the monotonic clock
        self._facts: dict[str, tuple[int, float]] = {}  # each with the time until which it holds
        self._told: set[str] = set()

    def current(self, tenant: str = EVERYONE) -> Set[str]:
        if not self._until:
            return _NOTHING
        now = time.monotonic()
        learnt = (self._until.get(whose, {}) for whose in {EVERYONE, tenant})
        return {name for each in learnt for name, until in each.items() if until > now}

    def learn(self, name: str, tenant: str = EVERYONE) -> None:
        self._until.setdefault(tenant, {})[name] = time.monotonic() + REMEMBERED_SECONDS
        self.tell_once("engine refuses something, and is asked without it", without=name)

    def remember(self, fact: str, number: int = 1) -> None:
        self._facts[fact] = number, time.monotonic() + REMEMBERED_SECONDS

    def recall(self, fact: str) -> int:
        """0 if it is not known."""
        number, until = self._facts.get(fact, (0, 0.0))
        return number if number and until > time.monotonic() else 0

    def tell_once(self, event: str, **fields: Any) -> None:
        line = f"{event} {fields}"
        if line not in self._told:
            self._told.add(line)
            log.warning(event, engine=self._engine, model=self._model, **fields)
