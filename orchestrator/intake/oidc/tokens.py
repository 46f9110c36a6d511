"""From a bearer JWT to a caller. Its signature is checked once, and then it is remembered."""

from __future__ import annotations

from collections import OrderedDict
from hashlib import sha256
from typing import Any

import jwt

from orchestrator import clock
from orchestrator.core.access import (
    DEFAULT_TENANT,
    LONGEST_USER,
    TOKEN_KEY_ID,
    Caller,
    TokenProof,
    is_user_name,
)
from orchestrator.core.problems import Problem
from orchestrator.intake.oidc.issuer import ALGORITHMS
from orchestrator.intake.oidc.key_cache import KeyCache
from orchestrator.log.api_keys import TENANT_NAME, TENANT_RULE
from orchestrator.settings import OidcSettings

_MOST_REMEMBERED = 20_000
_EARLY_SECONDS = 60  # the issuer's clock may be ahead of ours
_MALFORMED = (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError)
_EXPIRED = "it has expired. Sign in again"

Claims = dict[str, Any]


class TokenVerifier:
    def __init__(self, settings: OidcSettings, keys: KeyCache) -> None:
        self._settings = settings
        self._keys = keys
        self._verified: OrderedDict[bytes, Caller] = OrderedDict()

    def holds(self, proof: TokenProof | None) -> bool:
        """Has the token not expired, and does the issuer still publish the key that signed it?"""
        keys = self._keys.published.keys
        return proof is not None and clock.now() < proof.expires_at and proof.signer in keys

    def remembered(self, token: bytes) -> Caller | None:
        caller = self._verified.get(sha256(token).digest())
        return caller if caller and self.holds(caller.token) else None

    async def caller(self, token: bytes) -> Caller:
        caller = self.remembered(token)
        if caller:
            return caller
        caller = await self._verify(token)
        self._verified[sha256(token).digest()] = caller
        if len(self._verified) > _MOST_REMEMBERED:
            self._verified.popitem(last=False)
        return caller

    async def _verify(self, token: bytes) -> Caller:
        header = self._header_of(token)
        await self._keys.first_answer()
        signed = self._signed(token, header)
        if signed is None:  # the issuer may have a new key, even under an old id
            await self._keys.catch_up()
            signed = self._signed(token, header)
        if signed is None:
            self._keys.check_current()
            raise _invalid("it is not signed with one of the issuer's keys")
        claims, signer = signed
        proof = TokenProof(int(claims["exp"]) * 1000, signer)
        if not self.holds(proof):
            raise _invalid(_EXPIRED)
        tenant = self._tenant(claims)
        return Caller(tenant, TOKEN_KEY_ID, user=self._user(claims), confined=True, token=proof)

    def _header_of(self, token: bytes) -> Claims:
        """What is refused here is refused at once, with no question to the issuer."""
        try:
            header = jwt.get_unverified_header(token)
            claims = jwt.decode(token, options={"verify_signature": False, "verify_exp": True})
        except jwt.ExpiredSignatureError:
            raise _invalid(_EXPIRED) from None
        except _MALFORMED:
            raise _invalid("it is not a well-formed JWT") from None
        if header.get("alg") not in ALGORITHMS:
            raise _invalid(f"its algorithm is not one of {', '.join(ALGORITHMS)}")
        if str(claims.get("iss")).rstrip("/") != self._settings.issuer.rstrip("/"):
            raise _invalid(f"its issuer is not {self._settings.issuer}")
        return header

    def _signed(self, token: bytes, header: Claims) -> tuple[Claims, str] | None:
        """Its claims and the fingerprint of its key, or None if no known key has signed it."""
        published = self._keys.published
        for fingerprint, key in published.keys.items():
            is_named = key.id is None or header.get("kid") in (None, key.id)
            public = key.by_algorithm.get(header["alg"])
            if not is_named or public is None:
                continue
            try:
                claims = jwt.decode(
                    token,
                    public,
                    algorithms=[public.algorithm_name],
                    audience=self._settings.audience,
                    issuer=published.issuer,
                    leeway=_EARLY_SECONDS,
                    options={"require": ["exp"]},
                )
            except jwt.InvalidSignatureError:
                continue
            except _MALFORMED as error:
                raise _invalid(self._reason(error)) from None
            return claims, fingerprint
        return None

    def _reason(self, error: Exception) -> str:
        match error:
            case jwt.InvalidAudienceError() | jwt.MissingRequiredClaimError(claim="aud"):
                return f"its audience is not {' or '.join(self._settings.audience)}"
            case jwt.MissingRequiredClaimError():
                return f"it has no claim {error.claim!r}"
            case jwt.ImmatureSignatureError():
                return "its time has not begun. Check the clocks"
            case _:
                return f"a claim is wrong ({error!s:.100})"

    def _user(self, claims: Claims) -> str:
        name = self._settings.user_claim
        user = _text_of(claims, name)
        if not is_user_name(user):
            raise _unusable(name, f"A user's name has 1 to {LONGEST_USER} printable characters.")
        return user

    def _tenant(self, claims: Claims) -> str:
        name = self._settings.tenant_claim
        tenant = _text_of(claims, name) if name else DEFAULT_TENANT
        if name and not TENANT_NAME.fullmatch(tenant):
            raise _unusable(name, TENANT_RULE)
        return tenant


def _text_of(claims: Claims, name: str) -> str:
    """A claim by its whole name, which may be a URL, or else by a path such as `org.team`."""
    value: Any = claims
    for step in [name] if name in claims else name.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if type(value) not in (str, int):
        raise _unusable(name, "It must be there, and hold exactly one name.")
    return str(value)


def _invalid(why: str) -> Problem:
    return Problem(f"The token is not valid: {why}.", status=401, code="invalid_token")


def _unusable(claim: str, rule: str) -> Problem:
    why = f"The token's claim {claim!r} cannot be used. {rule}"
    return Problem(why, status=403, code="permission_denied")
