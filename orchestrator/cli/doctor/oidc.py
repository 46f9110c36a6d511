"""What `doctor` says of the OIDC issuer."""

from __future__ import annotations

from typing import Literal

from orchestrator.core.access import DEFAULT_TENANT
from orchestrator.core.problems import Problem
from orchestrator.intake.oidc.issuer import Issuer, IssuerFault
from orchestrator.safety.addresses import is_on_loopback
from orchestrator.settings import OidcSettings


async def issuer_facts(oidc: OidcSettings) -> tuple[Literal["ok", "warning", "fault"], list[str]]:
    issuer = Issuer(oidc)
    try:
        await issuer.open()
        keys = (await issuer.published()).keys.values()
    except (IssuerFault, Problem) as fault:
        return "fault", [str(fault), "oidc.issuer is the `iss` of the tokens that it issues."]
    named = (f"{key.id or 'unnamed'} ({next(iter(key.by_algorithm))})" for key in keys)
    tenant = f"the claim {oidc.tenant_claim}" if oidc.tenant_claim else DEFAULT_TENANT
    facts = [
        f"keys: {', '.join(named)}",
        f"audience: {', '.join(oidc.audience)}",
        f"user: the claim {oidc.user_claim}",
        f"tenant: {tenant}",
    ]
    if oidc.issuer.startswith("http:") and not is_on_loopback(oidc.issuer):
        return "warning", [
            *facts,
            "Use https: whoever can alter this traffic can sign in as anyone.",
        ]
    return "ok", facts
