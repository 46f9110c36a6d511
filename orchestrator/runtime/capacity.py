"""What a process has taken on, overall and for each tenant. Past a limit it answers 429."""

from __future__ import annotations

from collections import defaultdict

from orchestrator.core.problems import Problem
from orchestrator.settings import Settings


class Allowance:
    """One limit. A tenant gets the same part of it as it does of `max_responses`."""

    def __init__(self, settings: Settings, setting: str) -> None:
        self.used = 0
        self._setting = setting
        self._limit: int = getattr(settings, setting)
        part = self._limit * settings.max_responses_per_tenant // settings.max_responses
        self._tenant_limit = max(part, 1)
        self._by_tenant: defaultdict[str, int] = defaultdict(int)

    def check(self, tenant: str, more: int, own: int = 0) -> None:
        """A request that is alone always fits, or trying again could never help."""
        held = self._by_tenant[tenant]
        if self.used + more > self._limit and self.used > own:
            limit = f"{self._setting} ({self._limit})"
        elif held + more > self._tenant_limit and held > own:
            limit = f"your part of {self._setting} ({self._tenant_limit})"
        else:
            return
        why = f"The server is at {limit}. Try again shortly."
        raise Problem(why, status=429, code="rate_limit_exceeded", retry_after=1)

    def add(self, tenant: str, amount: int) -> None:
        self.used += amount
        self._by_tenant[tenant] += amount


class Share:
    """The bytes that one request, socket or response keeps in memory."""

    __slots__ = ("_allowance", "_tenant", "size")

    def __init__(self, allowance: Allowance, tenant: str) -> None:
        self._allowance = allowance
        self._tenant = tenant
        self.size = 0

    def expect(self, more: int) -> None:
        self._allowance.check(self._tenant, more, self.size)

    def grow(self, more: int) -> None:
        self._allowance.check(self._tenant, more, self.size)
        self.resize(self.size + more)

    def resize(self, size: int) -> None:
        """With no check: for letting go, and for what can no longer be refused."""
        self._allowance.add(self._tenant, size - self.size)
        self.size = size


class Capacity:
    def __init__(self, settings: Settings) -> None:
        self.requests = Allowance(settings, "max_open_requests")
        self.bytes = Allowance(settings, "max_held_bytes")

    def enter(self, tenant: str) -> Share:
        """Count a request or a socket, until `leave`."""
        self.requests.check(tenant, 1)
        self.requests.add(tenant, 1)
        return Share(self.bytes, tenant)

    def leave(self, tenant: str, share: Share) -> None:
        self.requests.add(tenant, -1)
        share.resize(0)
