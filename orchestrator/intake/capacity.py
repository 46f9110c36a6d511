"""What a process has taken on, overall and for each tenant. Past a limit it answers 429."""

from __future__ import annotations

from collections import Counter, defaultdict

from orchestrator.core.problems import Problem
from orchestrator.settings import Settings

_EVERYONE = ""  # no tenant has this name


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


class Place:
    """What one running response counts for."""

    __slots__ = ("_running", "_tenant", "share")

    def __init__(self, running: Counter[str], tenant: str, share: Share) -> None:
        self.share = share
        self._running = running
        self._tenant = tenant
        running[tenant] += 1
        running[_EVERYONE] += 1

    def free(self) -> None:
        self.share.resize(0)
        self._running[self._tenant] -= 1
        self._running[_EVERYONE] -= 1


class Capacity:
    def __init__(self, settings: Settings) -> None:
        self.requests = Allowance(settings, "max_open_requests")
        self.bytes = Allowance(settings, "max_held_bytes")
        self._settings = settings
        self._running: Counter[str] = Counter()

    def check_place(self, tenant: str) -> None:
        """Raise if one more response of the tenant is too many."""
        for setting, whose in (("max_responses", _EVERYONE), ("max_responses_per_tenant", tenant)):
            count = self._running[whose]
            if count >= getattr(self._settings, setting):
                why = f"{count} responses are running, which is {setting}. Try again shortly."
                raise Problem(why, status=429, code="rate_limit_exceeded", retry_after=1)

    def take_place(self, tenant: str) -> Place:
        """With no check: a response that is taken over can no longer be refused."""
        return Place(self._running, tenant, Share(self.bytes, tenant))

    def enter(self, tenant: str) -> Share:
        """Count a request or a socket, until `leave`."""
        self.requests.check(tenant, 1)
        self.requests.add(tenant, 1)
        return Share(self.bytes, tenant)

    def leave(self, tenant: str, share: Share) -> None:
        self.requests.add(tenant, -1)
        share.resize(0)
