"""API keys. The database holds their hashes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from hashlib import sha256
from secrets import token_hex
from typing import Any

from msgspec import Struct, json
from msgspec.structs import asdict
from sqlalchemy import ColumnElement, Row, func, select, update

from orchestrator import clock
from orchestrator.core.access import (
    EVERY_TENANT,
    LONGEST_USER,
    Caller,
    KeyLimits,
    KeyRole,
    is_user_name,
)
from orchestrator.core.problems import Problem
from orchestrator.log.database import Database
from orchestrator.log.schema import api_keys
from orchestrator.log.weak_secrets import is_placeholder

PREFIX = "orch_"
TENANT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@:-]{0,127}")
TENANT_RULE = (
    "A tenant's name has up to 128 letters, digits and . _ @ : - and starts with a letter or digit."
)
_KEY_ID = re.compile(r"key_[0-9a-f]+")
_LIMITS = KeyLimits.__struct_fields__
_MOST_MODELS = 256
_LARGEST_LIMIT = 10**15
_LATEST_EXPIRY = 253_402_300_799_000  # the end of the year 9999


class KeyTerms(Struct, frozen=True, kw_only=True):
    """All of a key that may be changed. None of it decides whose content the key reads."""

    name: str | None = None
    models: tuple[str, ...] | None = None  # None for all
    rpm: int | None = None
    tpm: int | None = None
    tokens_per_day: int | None = None
    expires_at: int | None = None


class ApiKey(KeyTerms, frozen=True, kw_only=True):
    id: str
    hash: bytes
    tenant: str
    role: KeyRole = "tenant"
    user: str | None = None
    created_at: int
    created_by: str | None = None  # the id of an admin key
    revoked_at: int | None = None

    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= clock.now()

    def caller(self, traceparent: str | None = None) -> Caller:
        limited = self.rpm or self.tpm or self.tokens_per_day
        return Caller(
            self.tenant,
            self.id,
            self.role,
            traceparent,
            self.user,
            confined=self.user is not None,
            models=self.models,
            limits=KeyLimits(self.rpm, self.tpm, self.tokens_per_day) if limited else None,
        )


async def create_key(
    database: Database,
    tenant: str,
    terms: KeyTerms | None = None,
    *,
    role: KeyRole = "tenant",
    user: str | None = None,
    created_by: str | None = None,
) -> str:
    """Return the key, which cannot be read again."""
    secret = PREFIX + token_hex(30)
    key = ApiKey(
        id=id_of(secret),
        hash=sha256(secret.encode()).digest(),
        tenant=tenant,
        role=role,
        user=user,
        created_at=clock.now(),
        created_by=created_by,
        **asdict(terms or KeyTerms()),
    )
    await _add(database, key)
    return secret


def id_of(secret: str) -> str:
    """Of a key that `create_key` made: `key_` and its first 12 digits."""
    return "key_" + secret.removeprefix(PREFIX)[:12]


async def seed_key(database: Database, key: str, tenant: str) -> ApiKey:
    """Add a key that the operator chose, unless it is known. A revoked one stays revoked."""
    if not re.fullmatch(r"[!-~]+", key):
        raise Problem("ORCHESTRATOR_API_KEY must be ASCII with no spaces, to fit in a header.")
    if is_placeholder(key):
        raise Problem("ORCHESTRATOR_API_KEY is the name of a variable, and not its value.")
    digest = sha256(key.encode()).digest()
    seeded = ApiKey(id=f"key_{token_hex(6)}", hash=digest, tenant=tenant, created_at=clock.now())
    await _add(database, seeded)
    return _key_in((await database.run(select(api_keys).where(api_keys.c.hash == digest)))[0])


async def _add(database: Database, key: ApiKey) -> None:
    spans_tenants = key.tenant == EVERY_TENANT and key.role != "tenant"
    if not (spans_tenants or TENANT_NAME.fullmatch(key.tenant)):
        raise Problem(TENANT_RULE, param="tenant")
    values = asdict(key)
    _check(values, key.role)
    values["user_id"] = values.pop("user")
    await database.run(database.insert(api_keys).values(_stored(values)).on_conflict_do_nothing())


def _check(values: Mapping[str, Any], role: KeyRole) -> None:
    given = {name: value for name, value in values.items() if value is not None}
    for name in ("user", "models", *_LIMITS):
        if name in given and role != "tenant":
            raise Problem(f"A key with the role {role} runs nothing, so has no {name}.", param=name)
    for name in ("name", "user"):
        if name in given and not is_user_name(given[name]):
            why = f"A key's {name} has 1 to {LONGEST_USER} printable characters."
            raise Problem(why, param=name)
    for name in _LIMITS:
        if not 1 <= given.get(name, 1) <= _LARGEST_LIMIT:
            raise Problem(f"A key's {name} is from 1 to 10^15. Give none for no limit.", param=name)
    if "models" in given and not (given["models"] and all(map(is_user_name, given["models"]))):
        raise Problem("Name at least one model, or give no list to allow all.", param="models")
    if len(given.get("models", ())) > _MOST_MODELS:
        raise Problem(
            f"A key lists at most {_MOST_MODELS} models. Use `*` in a name.", param="models"
        )
    if "expires_at" in given and not clock.now() < given["expires_at"] <= _LATEST_EXPIRY:
        why = "A key's expiry must be in the future, and before the year 10000."
        raise Problem(why, param="expires_at")


def _stored(values: Mapping[str, Any]) -> dict[str, Any]:
    models = values.get("models")
    return {**values, "models": json.encode(models).decode()} if models else dict(values)


def _key_in(row: Row[Any]) -> ApiKey:
    values = row._asdict()
    del values["changes"]
    values["user"] = values.pop("user_id")
    values["models"] = tuple(json.decode(row.models)) if row.models else None
    return ApiKey(**values)


async def list_keys(database: Database, since: int | None = None) -> list[ApiKey]:
    query = select(api_keys).order_by(api_keys.c.created_at, api_keys.c.id)
    if since is not None:
        query = query.where(api_keys.c.created_at >= since)
    found = await database.run(query)
    return [_key_in(row) for row in found]


async def get_key(database: Database, id_or_key: str) -> ApiKey:
    found = await database.run(select(api_keys).where(_named(id_or_key)))
    if not found:
        why = "There is no such key. `orchestrator keys list` shows their ids."
        raise Problem(why, status=404, code="not_found")
    return _key_in(found[0])


async def change_key(database: Database, id_or_key: str, changes: Mapping[str, Any]) -> ApiKey:
    """`changes` has fields of `KeyTerms`."""
    key = await get_key(database, id_or_key)
    if key.revoked_at is not None:
        raise Problem("This key has been revoked. Make a new one.", status=409, code="conflict")
    _check(changes, key.role)
    return await _update(database, key, _stored(changes))


async def revoke_key(database: Database, id_or_key: str) -> ApiKey:
    at = func.coalesce(api_keys.c.revoked_at, clock.now())
    return await _update(database, await get_key(database, id_or_key), {"revoked_at": at})


async def _update(database: Database, key: ApiKey, values: Mapping[str, Any]) -> ApiKey:
    changing = update(api_keys).where(api_keys.c.id == key.id)
    changing = changing.values(changes=api_keys.c.changes + 1, **values)
    return _key_in((await database.run(changing.returning(*api_keys.c)))[0])


def _named(id_or_key: str) -> ColumnElement[bool]:
    named = api_keys.c.hash == sha256(id_or_key.encode(errors="replace")).digest()
    return named | (api_keys.c.id == id_or_key) if _KEY_ID.fullmatch(id_or_key) else named
