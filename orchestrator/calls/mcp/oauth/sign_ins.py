"""Getting a user's tokens, listing them and revoking them.

A sign-in must end for the person who began it, or a link that is passed on would hand over the
account of whoever follows it. How depends on where the browser comes back to:

    redirect_uri   to the caller's application, which finishes it as the user whom it has there
    public_url     to us. The link leads to our page, which says who is to get access, and a cookie
                   holds the rest to the browser that agreed
    neither        to a port on loopback, which only this machine reaches

All that is under way is in the database, so any replica can take the next step.
"""

from __future__ import annotations

from collections.abc import Callable
from secrets import token_urlsafe
from typing import Any, Literal

import anyio
import httpx2
from mcp.client.oauth import (
    AuthorizationRequiredError,
    Challenge,
    OAuthApp,
    StoredTokens,
    UserAuth,
)
from msgspec import Struct, json
from yarl import URL

from orchestrator import clock
from orchestrator.calls.mcp.oauth import loopback
from orchestrator.calls.mcp.oauth.apps import DatabaseStore, app_for, as_problems, value_id
from orchestrator.calls.mcp.oauth.holders import TokenHolder
from orchestrator.calls.provider import Rejection
from orchestrator.concurrency.tasks import Tasks
from orchestrator.core.problems import Problem
from orchestrator.diagnostics import get_logger
from orchestrator.log.oauth_values import OAuthValues, ValueKey
from orchestrator.settings import OAuthSettings, Settings

logger = get_logger(__name__)

LINK_SECONDS = 1800
_RECENT_SECONDS = 60
_CALLBACK = "/mcp/callback/{issuer_hash}"
_APPLICATION = "application"  # in place of a browser's id, where no cookie of ours is involved
_THIS_MACHINE = "loopback"


class Account(Struct, frozen=True):
    """One holder's place at one server."""

    holder: TokenHolder
    label: str
    url: str

    @property
    def name(self) -> str:
        """A served agent's own server has a tab in its label, after the agent's name."""
        return self.label.replace("\t", "/")


class Invitation(Struct, frozen=True):
    """It has its server's settings: a sub-agent's are unknown to whoever serves the page."""

    account: Account
    rejection: Rejection | None
    oauth: dict[str, Any]
    allowed: list[str]
    follows: str | None  # the account's last sign-in. Another one ends the invitation


class SignIn(Struct, frozen=True):
    id: str
    account: Account
    status: Literal["active", "expired"]
    scopes: tuple[str, ...]
    issuer: str
    refreshed_at: int


class SignIns:
    def __init__(self, settings: Callable[[], Settings], values: OAuthValues, tasks: Tasks) -> None:
        self._settings = settings
        self._values = values
        self._store = DatabaseStore(values)
        self._tasks = tasks
        self._apps: dict[tuple[str, str], tuple[Settings, OAuthApp]] = {}
        self._ports: dict[int, int] = {}  # of loopback listeners, by the one that was asked for
        self._opening = anyio.Lock()

    async def token(
        self, account: Account, rejected: str | None = None, rejection: Rejection | None = None
    ) -> str | None:
        """Refreshed if need be. None if the user has to sign in."""
        auth = self._auth(account)
        challenge = _challenge(account, rejection)
        with as_problems():
            if challenge and challenge.insufficient_scope:
                await _check_worth_asking(auth, challenge)
            try:
                return await auth.get_access_token(rejected_token=rejected, challenge=challenge)
            except AuthorizationRequiredError:
                if self._oauth(account).grant == "client_credentials":
                    raise
                return None

    async def has_lapsed(self, account: Account) -> bool:
        with as_problems():
            return (await self._auth(account).status()).state == "expired"

    async def invite(self, account: Account, rejection: Rejection | None, *, local: bool) -> str:
        """The URL at which the user signs in. With `local`, they may be at this machine."""
        oauth = self._oauth(account)
        secret = oauth.client_secret and oauth.client_secret.get_secret_value()
        invitation = Invitation(
            account,
            rejection,
            oauth.model_dump(mode="json", exclude_defaults=True) | {"client_secret": secret},
            self._settings().allow_mcp,
            await self._values.get(_last_sign_in(account).id),
        )
        public_url = self._settings().public_url
        if oauth.redirect_uri:
            return await self._start(invitation, _APPLICATION, oauth.redirect_uri)
        if public_url:
            link = token_urlsafe(24)
            await self._keep("link", link, invitation)
            return f"{public_url}/mcp/sign-in/{link}"
        if not local:
            why = "it needs a sign-in, for which the operator has to set public_url"
            raise Problem(why, status=424, code="mcp_oauth_failed")
        port = await self._port(oauth.callback_port)
        return await self._start(invitation, _THIS_MACHINE, f"http://127.0.0.1:{port}{_CALLBACK}")

    async def invitation(self, link: str) -> Invitation:
        return await self._kept("link", link)

    async def accept(self, invitation: Invitation, browser: str) -> str:
        """The issuer's URL, for the browser in which our page was agreed to."""
        back = f"{self._settings().public_url}{_CALLBACK}"
        return await self._start(invitation, f"browser {browser}", back)

    async def finish_in_browser(self, url: str, browser: str) -> Account:
        return await self._finish(url, f"browser {browser}")

    async def finish_for(self, url: str, holder: TokenHolder) -> Account:
        return await self._finish(url, _APPLICATION, holder)

    async def page(
        self, tenant: str | None, user: str | None, after: str, limit: int
    ) -> list[SignIn]:
        found: list[SignIn] = []
        while len(found) < limit:
            rows = await self._values.page("tokens", tenant, user, after, limit)
            found += filter(None, (_sign_in(*row) for row in rows))
            if len(rows) < limit:
                break
            after = rows[-1][0]
        return found[:limit]

    async def find(self, sign_in_id: str) -> SignIn | None:
        is_ours = sign_in_id.isascii() and sign_in_id.isprintable()
        return _sign_in(sign_in_id, await self._values.get(sign_in_id)) if is_ours else None

    async def revoke(self, account: Account) -> bool:
        """Delete its tokens. True if their issuer has revoked them too."""
        used = _invitation_used(account).id
        kept = None if self._configured(account) else await self._values.get(used)
        app = self._app_of(json.decode(kept, type=Invitation)) if kept else self._app(account)
        with as_problems():
            revoked = await _auth_in(app, account).delete_tokens()
        await self._values.remove(used)
        _log("signed out", account)
        return revoked

    async def _start(self, invitation: Invitation, session: str, redirect_uri: str) -> str:
        account = invitation.account
        with as_problems():
            request = await _auth_in(self._app_of(invitation), account).start_authorization(
                _challenge(account, invitation.rejection),
                session_id=session,
                redirect_uri=redirect_uri,
            )
        await self._keep("flow", request.state, invitation)
        return request.url

    async def _finish(self, url: str, session: str, holder: TokenHolder | None = None) -> Account:
        try:
            state = URL(url).query.get("state", "")
        except ValueError:
            state = ""
        invitation = await self._kept("flow", state)
        account = invitation.account
        user_id = (holder or account.holder).id
        app = self._app_of(invitation)
        with as_problems():
            await app.finish_authorization(url, user_id=user_id, session_id=session)
        await self._overwrite(_last_sign_in(account), value_id("flow", state), LINK_SECONDS)
        await self._overwrite(_invitation_used(account), json.encode(invitation).decode(), None)
        _log("signed in", account)
        return account

    async def _overwrite(self, key: ValueKey, value: str, seconds: int | None) -> None:
        await self._values.replace(key, await self._values.get(key.id), value, seconds)

    async def _finish_here(self, url: str) -> str:
        return done(await self._finish(url, _THIS_MACHINE))

    async def _port(self, wanted: int) -> int:
        async with self._opening:
            if wanted not in self._ports:
                try:
                    port = await loopback.listen(wanted, self._finish_here, self._tasks)
                except OSError:
                    why = f"its callback_port, {wanted}, is in use"
                    raise Problem(why, status=424, code="mcp_oauth_failed") from None
                self._ports[wanted] = port
        return self._ports[wanted]

    async def _keep(self, kind: str, secret: str, invitation: Invitation) -> None:
        key = ValueKey(value_id(kind, secret), kind)
        await self._values.replace(key, None, json.encode(invitation).decode(), LINK_SECONDS)

    async def _kept(self, kind: str, secret: str) -> Invitation:
        """Not after a sign-in, or whoever finds an old link could swap in their own account."""
        own_id = value_id(kind, secret)
        value = await self._values.get(own_id)
        if value is not None:
            invitation = json.decode(value, type=Invitation)
            last = await self._values.get(_last_sign_in(invitation.account).id)
            if last in (None, invitation.follows, own_id):  # a callback may be repeated
                return invitation
        why = "This link has expired, or its sign-in is done. Go back to carry on."
        raise Problem(why, status=404, code="not_found")

    def _oauth(self, account: Account) -> OAuthSettings:
        """A server that has left the config still has tokens to revoke."""
        return self._configured(account) or OAuthSettings()

    def _configured(self, account: Account) -> OAuthSettings | None:
        config = self._settings().mcp_servers.get(account.label)
        return config.oauth if config and config.url == account.url else None

    def _app(self, account: Account) -> OAuthApp:
        settings = self._settings()
        key = (account.label, account.url)
        if key not in self._apps or self._apps[key][0] is not settings:
            app = app_for(account.url, self._oauth(account), settings.allow_mcp, self._store)
            self._apps[key] = (settings, app)
        return self._apps[key][1]

    def _app_of(self, invitation: Invitation) -> OAuthApp:
        oauth = OAuthSettings(**invitation.oauth)
        return app_for(invitation.account.url, oauth, invitation.allowed, self._store)

    def _auth(self, account: Account) -> UserAuth:
        return _auth_in(self._app(account), account)


def _auth_in(app: OAuthApp, account: Account) -> UserAuth:
    return app.auth(account.url, user_id=account.holder.id, account=account.label)


def _last_sign_in(account: Account) -> ValueKey:
    return ValueKey(value_id("last", json.encode(account).decode()), "last")


def _invitation_used(account: Account) -> ValueKey:
    """An issuer revokes tokens only for their client, which whoever revokes may not know."""
    return ValueKey(value_id("used", json.encode(account).decode()), "used")


def done(account: Account) -> str:
    return f"You are signed in to {account.name}. Close this page, and go back to carry on."


def _log(what: str, account: Account) -> None:
    logger.info(what, server=account.name, tenant=account.holder.tenant)


def _challenge(account: Account, rejection: Rejection | None) -> Challenge | None:
    if rejection is None:
        return None
    headers = {b"www-authenticate": rejection.challenge.encode(errors="replace")}
    return Challenge.from_response(httpx2.Response(rejection.status, headers=headers), account.url)


async def _check_worth_asking(auth: UserAuth, challenge: Challenge) -> None:
    """Whoever has just been asked for these very scopes would be asked without end."""
    tokens = await auth.get_tokens()
    is_new = tokens and clock.now() / 1000 - tokens.issued_at < _RECENT_SECONDS
    if tokens and is_new and set(challenge.scopes) <= set(tokens.requested_scopes):
        why = "it wants permissions that its issuer was asked for, and did not grant"
        raise Problem(why, status=424, code="mcp_unauthorized")


def _sign_in(row_id: str, value: str | None) -> SignIn | None:
    try:
        stored = StoredTokens.model_validate_json(value or "")
    except ValueError:
        return None
    tokens = stored.tokens
    context = stored.context
    if tokens is None:
        return None
    return SignIn(
        row_id,
        Account(TokenHolder.from_id(context.user_id), context.account or "", context.server_url),
        "active" if stored.status.state == "authorized" else "expired",
        tokens.scopes,
        tokens.authorization_server.issuer,
        int(tokens.issued_at),
    )
