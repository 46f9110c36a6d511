"""The settings of quotas, and of signing in."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import (
    Field,
    PositiveInt,
    field_validator,
)

from orchestrator.settings.section import Name, Section

_Quota = PositiveInt | Literal["unlimited"] | None


class QuotaLimits(Section):
    rpm: _Quota = Field(default=None, description="Requests in any minute.")
    tpm: _Quota = Field(default=None, description="Input and output tokens in any minute.")
    tokens_per_day: _Quota = Field(default=None, description="The same, from midnight UTC.")

    @field_validator("rpm", "tpm", "tokens_per_day", mode="wrap")
    @classmethod
    def _number_or_unlimited(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        with suppress(ValueError):
            if not isinstance(value, bool):
                return validate(value)
        raise ValueError('it must be a whole number above 0, or "unlimited"')


class TenantQuotas(QuotaLimits):
    key: QuotaLimits | None = Field(default=None, description="For each of this tenant's keys.")
    user: QuotaLimits | None = Field(default=None, description="For each of its users.")
    users: dict[str, QuotaLimits] = Field(default={}, description="For its users, by name.")


class QuotaSettings(Section):
    tenant: QuotaLimits | None = Field(default=None, description="For each tenant.")
    key: QuotaLimits | None = Field(default=None, description="For each key.")
    user: QuotaLimits | None = Field(default=None, description="For each user.")
    tenants: dict[str, TenantQuotas] = Field(default={}, description="For tenants, by name.")


class OidcSettings(Section):
    issuer: str = Field(description="The issuer's URL, as in its tokens' `iss`.")
    audience: list[Name] = Field(min_length=1, description="What a token's `aud` must name.")
    tenant_claim: Name | None = Field(
        default=None, description="The claim that names the tenant. Else it is `default`."
    )
    user_claim: Name = Field(default="sub", description="The claim that names the user.")
    ca_file: Path | None = Field(
        default=None, description="A PEM file of authorities to trust, besides the system's."
    )

    @field_validator("issuer")
    @classmethod
    def _is_an_issuers_url(cls, url: str) -> str:
        if not re.fullmatch(r"https?://[^/\s@?#]+[^\s?#]*", url):
            raise ValueError("it should be a URL such as https://login.example")
        return url.removesuffix("/.well-known/openid-configuration")

    @field_validator("audience", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value
