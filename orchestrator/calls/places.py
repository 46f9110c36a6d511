"""A bound on things that outlast a call, such as connections and processes."""

from __future__ import annotations

import asyncio
from collections import Counter
from typing import Generic, Protocol, TypeVar

import anyio

from orchestrator.core.problems import Problem


class Occupant(Protocol):
    @property
    def tenant(self) -> str | None: ...

    @property
    def awaited_until(self) -> float:
        """Until then, other idle ones make room before it does."""


T = TypeVar("T", bound=Occupant)


class Places(Generic[T]):
    def __init__(self, what: str, setting: str, most: int, most_per_tenant: int) -> None:
        self.taken: set[T] = set()
        self.idle: dict[T, asyncio.TimerHandle] = {}  # the longest idle comes first
        self._per_tenant: Counter[str | None] = Counter()
        self._what = what
        self._setting = setting
        self._most = most
        self._most_per_tenant = most_per_tenant

    def is_full(self, tenant: str | None) -> bool:
        return len(self.taken) >= self._most or self._has_its_share(tenant)

    def take(self, occupant: T) -> None:
        self.taken.add(occupant)
        self._per_tenant[occupant.tenant] += 1

    def free(self, occupant: T) -> bool:
        """False if it had no place."""
        if occupant in self.idle:
            self.idle.pop(occupant).cancel()
        if occupant not in self.taken:
            return False
        self.taken.remove(occupant)
        self._per_tenant[occupant.tenant] -= 1
        return True

    def next_to_go(self, tenant: str | None) -> T | None:
        own_only = self._has_its_share(tenant)
        now = anyio.current_time()
        awaited = None
        for occupant in self.idle:
            if own_only and occupant.tenant != tenant:
                continue
            if occupant.awaited_until <= now:
                return occupant
            awaited = awaited or occupant
        return awaited

    def refusal(self, tenant: str | None) -> Problem:
        limit = self._most
        setting = self._setting
        if self._has_its_share(tenant):
            limit = self._most_per_tenant
            setting += "_per_tenant"
        reason = f"all {limit} {self._what} are in use ({setting}); try again shortly"
        return Problem(reason, status=429, code="rate_limit_exceeded", retry_after=1)

    def _has_its_share(self, tenant: str | None) -> bool:
        return self._per_tenant[tenant] >= self._most_per_tenant
