"""Sign-ins to MCP servers: /v1/mcp/sign_ins for programs, and /mcp/... for a user's browser."""

from __future__ import annotations

import re
from hashlib import sha256
from html import escape
from secrets import token_urlsafe
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict

from msgspec import Meta, Struct
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp

from orchestrator.api.endpoint import Endpoint, Exchange, json_reply
from orchestrator.calls.mcp.oauth.holders import TokenHolder
from orchestrator.core.problems import Problem, not_found
from orchestrator.intake.conversion import convert

if TYPE_CHECKING:
    from orchestrator.calls.mcp.oauth.sign_ins import Account, SignIn

_COOKIE = "orchestrator_browser"
_BROWSER = re.compile(r"[\w-]{32}", re.ASCII)
_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}
_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Sign in</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<body style="font: 1.1rem/1.5 system-ui; max-width: 34rem; margin: 4rem auto; padding: 1rem">
{}</body></html>"""
_Printable = Annotated[str, Meta(pattern=r"^[^\x00-\x1f]*$")]


class SignInQuery(Struct, forbid_unknown_fields=True):
    user: _Printable | None = None
    after: _Printable = ""
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class Callback(Struct, forbid_unknown_fields=True):
    """`user` is whoever is signed in to your application in that browser."""

    callback_url: Annotated[str, Meta(max_length=16_384)]
    user: str | None = None


class SignInObject(TypedDict):
    id: str
    object: Literal["mcp_sign_in"]
    tenant: str
    user: str | None
    user_is_proven: bool
    server_label: str
    issuer: str
    scopes: tuple[str, ...]
    status: Literal["active", "expired"]
    refreshed_at: int


class SignInPage(TypedDict):
    object: Literal["list"]
    data: list[SignInObject]
    last_id: str | None
    has_more: bool


class SignedIn(TypedDict):
    server_label: str


class SignedOut(TypedDict):
    id: str
    deleted: bool
    revoked_by_issuer: bool


def sign_in_object(sign_in: SignIn) -> SignInObject:
    holder = sign_in.account.holder
    return {
        "id": sign_in.id,
        "object": "mcp_sign_in",
        "tenant": holder.tenant,
        "user": holder.user,
        "user_is_proven": holder.proven,
        "server_label": sign_in.account.name,
        "issuer": sign_in.issuer,
        "scopes": sign_in.scopes,
        "status": sign_in.status,
        "refreshed_at": sign_in.refreshed_at,
    }


async def list_sign_ins(exchange: Exchange) -> ASGIApp:
    """List who is signed in to which MCP server. No token is shown."""
    query = exchange.query(SignInQuery)
    caller = exchange.caller
    user = caller.confined_to or query.user
    sign_ins = await exchange.services.oauth.open()
    found = await sign_ins.page(caller.tenant, user, query.after, query.limit + 1)
    found = found if query.user in (None, user) else []
    data = list(map(sign_in_object, found[: query.limit]))
    last = data[-1]["id"] if data else None
    return json_reply(
        SignInPage(object="list", data=data, last_id=last, has_more=len(found) > len(data))
    )


async def finish_sign_in(exchange: Exchange) -> ASGIApp:
    """Finish a sign-in that came back to your application's `redirect_uri`."""
    callback = convert(await exchange.body(), Callback)
    holder = TokenHolder.of(exchange.caller.claiming(callback.user))
    sign_ins = await exchange.services.oauth.open()
    account = await sign_ins.finish_for(callback.callback_url, holder)
    return json_reply(SignedIn(server_label=account.name))


async def sign_out(exchange: Exchange) -> ASGIApp:
    """Delete a sign-in's tokens, and ask their issuer to revoke them."""
    sign_ins = await exchange.services.oauth.open()
    found = await sign_ins.find(exchange.path("id"))
    if found is None or not found.account.holder.is_managed_by(exchange.caller):
        raise not_found("sign-in", exchange.path("id"))
    revoked = await sign_ins.revoke(found.account)
    return json_reply(SignedOut(id=found.id, deleted=True, revoked_by_issuer=revoked))


async def sign_in_page(exchange: Exchange) -> ASGIApp:
    """Say who is to get access, and then lead the browser to the issuer."""
    cookie = exchange.http.cookies.get(_cookie_name(exchange), "")
    browser = cookie if _BROWSER.fullmatch(cookie) else token_urlsafe(24)
    link = exchange.path("link")
    # Only a browser that was shown the page knows this, so no other link can lead past it.
    proof = sha256(f"{browser} {link}".encode(errors="replace")).hexdigest()
    sign_ins = await exchange.services.oauth.open()
    try:
        invitation = await sign_ins.invitation(link)
        if exchange.http.query_params.get("agreed") == proof:
            return RedirectResponse(await sign_ins.accept(invitation, browser), 303, _HEADERS)
    except Problem as problem:
        return _page(escape(problem.message), problem.status)
    page = _page(_question(invitation.account, proof))
    page.set_cookie(_cookie_name(exchange), browser, httponly=True, secure=_is_https(exchange))
    return page


async def sign_in_callback(exchange: Exchange) -> ASGIApp:
    """Where the issuer sends the browser back to."""
    sign_ins = await exchange.services.oauth.open()
    from orchestrator.calls.mcp.oauth.sign_ins import done

    # As the browser asked for it, whatever a proxy has made of its path.
    start = f"{exchange.services.settings.public_url}/mcp/callback/{exchange.path('issuer')}"
    url = f"{start}?{exchange.http.scope['query_string'].decode('latin-1')}"
    browser = exchange.http.cookies.get(_cookie_name(exchange), "")
    try:
        account = await sign_ins.finish_in_browser(url, browser)
    except Problem as problem:
        return _page(escape(problem.message), problem.status)
    return _page(
        f"<p>{escape(done(account))}</p><p>Access went to:</p>{_recipient(account.holder)}"
    )


def _question(account: Account, proof: str) -> str:
    label = escape(account.name)
    return (
        f"<h1>Sign in to {label}</h1>"
        "<p><b>If somebody sent you this link, close the page: they would get your account.</b></p>"
        f"<p>Your account at {label} is about to be given to:</p>{_recipient(account.holder)}"
        f'<p><a href="?agreed={proof}">I asked for this myself, just now. Sign in</a></p>'
    )


def _recipient(holder: TokenHolder) -> str:
    """A sender may choose the name, even the reader's own. So it is never part of a sentence."""
    rows = f"<dt>Tenant<dd>{_name(holder.tenant)}"
    if holder.user:
        rows += f"<dt>User<dd>{_name(holder.user)}"
    if holder.proven:
        reach = "That user's own key or token asked for it."
    elif holder.user:
        reach = (
            "<b>That name is not verified.</b> Whoever asked could have given any name, even "
            "yours. Anyone with a service key of this tenant will be able to use your account."
        )
    else:
        reach = "<b>Anyone who uses this server will be able to use your account.</b>"
    return f"<dl>{rows}</dl><p>{reach}</p>"


def _name(text: str) -> str:
    return f'<code style="overflow-wrap: anywhere">{escape(text)}</code>'


def _page(markup: str, status: int = 200) -> Response:
    return HTMLResponse(_PAGE.format(markup), status, _HEADERS)


def _is_https(exchange: Exchange) -> bool:
    return (exchange.services.settings.public_url or "").startswith("https:")


def _cookie_name(exchange: Exchange) -> str:
    """With the prefix, no neighbouring host can plant one."""
    return f"__Host-{_COOKIE}" if _is_https(exchange) else _COOKIE


_ALL = "/v1/mcp/sign_ins"
ENDPOINTS = [
    Endpoint("GET", _ALL, list_sign_ins, query=SignInQuery, reply=SignInPage),
    Endpoint("POST", _ALL, finish_sign_in, body=Callback, reply=SignedIn),
    Endpoint("DELETE", _ALL + "/{id}", sign_out, reply=SignedOut),
    Endpoint("GET", "/mcp/sign-in/{link}", sign_in_page, access="public"),
    Endpoint("GET", "/mcp/callback/{issuer}", sign_in_callback, access="public"),
]
