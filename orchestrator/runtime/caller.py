"""Who is asking, and what of the log they may see."""

from __future__ import annotations

from msgspec import Struct

from orchestrator.core.state import State

DEFAULT_TENANT = "default"


class Caller(Struct, frozen=True):
    tenant: str = DEFAULT_TENANT
    key_id: str | None = None  # None where there are no API keys
    auditor: bool = False
    traceparent: str | None = None

    def owns(self, state: State) -> bool:
        return state.requested.tenant == self.tenant

    def sees(self, state: State) -> bool:
        """Auditors read other tenants through the audit routes, never through this."""
        return self.owns(state) and state.requested.visible and not state.erased
