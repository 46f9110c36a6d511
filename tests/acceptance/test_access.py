"""Keys, tenants, users, and a server that has no keys."""

import json
import re
import socket
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import httpx2
import pytest
from sqlalchemy import delete, event, select
from starlette.routing import WebSocketRoute
from starlette.testclient import TestClient
from typer.testing import CliRunner
from websockets.exceptions import ConnectionClosed, InvalidStatus

from orchestrator import App
from orchestrator.api.responses.request import read_request
from orchestrator.cli import app as cli
from orchestrator.core.access import Caller
from orchestrator.core.problems import Problem
from orchestrator.intake.order import Order
from orchestrator.log.api_keys import id_of, revoke_key
from orchestrator.log.schema import api_keys, texts
from orchestrator.runtime.feed import outcome
from orchestrator.server.app import ENDPOINTS
from orchestrator.server.process import Server
from orchestrator.settings import Settings
from orchestrator.testing import CHATML, Reply
from tests.support.issuer import LoopbackIssuer
from tests.support.mcp_server import ToolServer
from tests.support.oauth_server import OAuthServer, sign_in, to_an_application
from tests.support.pooling_engine import PoolingEngine
from tests.support.server import SECRET, Served, wait_until
from tests.support.tenants import bearer, everything_stored, make_key, open_socket
from tests.support.wire import call

PRIVATE = "quince-marmalade"
PUBLIC = {"/health", "/health/live", "/audit", "/audit/{name}"}
FOR_BROWSERS = ("/mcp/sign-in/{link}", "/mcp/callback/{issuer}")  # the link is the key
UNKNOWN = "0" * 32
OWNER = "ada-lovelace"
STRANGERS = ["rival", "colleague", "colleague's token", "namesake's token"]
ROLES = ["auditor", "admin", "metrics"]
FOR_AUDITORS = {"/v1/audit/verify", "/v1/audit/checkpoint"}
# These show nothing that was stored. Any other route must be seen to keep users apart.
SAME_FOR_ALL = {
    *PUBLIC,
    "/openapi.json",
    "/v1/models",
    "/v1/models/{model}",
    "/v1/audit/public_keys",
    "/v1/audit/words",
    "/v1/audit/me",
    "/v1/embeddings",
    "/v1/completions",
    "/v1/rerank",
}


def revoke(server, key):
    server.call(revoke_key(server.services.reader.database, key))


@pytest.fixture(scope="module")
def firm(tmp_path_factory):
    """A server on which a user of acme has one of everything, and others can sign in."""
    database = f"sqlite:///{tmp_path_factory.mktemp('firm')}/log.db"
    with (
        PoolingEngine() as engine,
        ToolServer() as tools,
        LoopbackIssuer() as issuer,
        OAuthServer() as bank,
        Served(
            engine=engine.url,
            database=database,
            mcp_servers={"bank": {"url": bank.url, "oauth": to_an_application(bank)}},
            chat_template=CHATML,
            allow_mcp=[tools.url],
            oidc=issuer.settings,
        ) as server,
    ):
        keys = {
            "acme": make_key(server, "acme", user=OWNER),
            "owner's token": issuer.token(OWNER),
            "service": make_key(server, "acme"),
            "colleague": make_key(server, "acme", user="bob"),
            "colleague's token": issuer.token("cy"),
            "namesake's token": issuer.token(OWNER, team="rival"),
            "newcomer": issuer.token("dee"),
            "hermit": issuer.token("dee", team="void"),
            "rival": make_key(server, "rival"),
            "auditor": make_key(server, "audit", auditor=True),
            "admin": make_key(server, "*", role="admin"),
            "metrics": make_key(server, "*", role="metrics"),
        }

        def send(who, method, path, body=None, **headers):
            headers |= bearer(keys[who]) if who else {}
            sent = {"files": body} if (method, path) == ("POST", "/v1/files") else {"json": body}
            return server.http.request(method, path, headers=headers, **sent)

        def made(path, body):
            return send("acme", "POST", path, body).raise_for_status().json()

        engine.respond(lambda _: Reply("Hello."))
        message = {"role": "user", "content": PRIVATE}
        conversation = made("/v1/conversations", {"items": [message]})["id"]
        engine.says(f"<think>{PRIVATE}</think>{PRIVATE}")
        body = {"input": PRIVATE, "include": ["reasoning.encrypted_content"]}
        response = made("/v1/responses", body)
        engine.says(call("pay", amount=5))
        shop = tools.spec | {"require_approval": "always"}
        asking = made("/v1/responses", {"input": PRIVATE, "tools": [shop]})
        engine.calls("picture")
        pictured = made("/v1/responses", {"input": PRIVATE, "tools": [tools.spec]})
        tools.reset()
        engine.says(PRIVATE)
        compacted = made("/v1/responses/compact", {"input": PRIVATE})
        items = send("acme", "GET", f"/v1/conversations/{conversation}/items").json()
        paused = made(
            "/v1/responses", {"input": "Hi", "tools": [{"type": "mcp", "server_label": "bank"}]}
        )
        back = sign_in(json.loads(paused["output"][-1]["arguments"])["url"]).url
        made("/v1/mcp/sign_ins", {"callback_url": str(back)})
        file = made("/v1/files", {"file": (PRIVATE, PRIVATE)})["id"]
        store = made("/v1/vector_stores", {"name": PRIVATE})["id"]
        batch = made(f"/v1/vector_stores/{store}/file_batches", {"file_ids": [file]})["id"]
        server.call(server.services.files.stores.until_read([store], 20))
        container = made("/v1/containers", {"name": PRIVATE, "file_ids": [file]})["id"]
        yield SimpleNamespace(
            stored={"files": file, "vector_stores": store, "containers": container},
            within={"file": file, "file_id": file, "batch": batch, "item": items["data"][0]["id"]},
            sign_in=send("acme", "GET", "/v1/mcp/sign_ins").json()["last_id"],
            server=server,
            engine=engine,
            tools=tools,
            shop=shop,
            keys=keys,
            send=send,
            response=response,
            pictured=pictured,
            approval=asking["output"][-1],
            compaction=compacted["output"][-1],
            conversation=conversation,
            item=items["data"][0]["id"],
        )


def is_for_admins(path):
    return path.startswith("/v1/keys")


def is_closed_to(who, path):
    return path in FOR_AUDITORS or is_for_admins(path) or (path == "/metrics" and who != "rival")


def routes(firm):
    """Each operation of the OpenAPI document, aimed at what acme has."""
    document = firm.send("rival", "GET", "/openapi.json").json()
    listed = [(m.upper(), path) for path, item in document["paths"].items() for m in item]
    assert set(listed) == {(e.method, e.path.replace(":path", "")) for e in ENDPOINTS}
    for method, path in listed:
        if path in FOR_BROWSERS or (method, path) == ("POST", "/v1/mcp/sign_ins"):
            continue  # they need a sign-in that is under way: see test_mcp_sign_in.py
        path += "?id={id}" if path == "/v1/audit/lookup" else ""
        owned = firm.conversation if "conversations" in path else firm.response["id"]
        owned = id_of(firm.keys["acme"]) if is_for_admins(path) else owned
        owned = firm.sign_in if "sign_ins" in path else owned
        owned = firm.stored.get(path.removeprefix("/v1/").partition("/")[0], owned)
        url = path.format(id=owned, model="scripted", name="index.html", **firm.within)
        url += f"?user={OWNER}" if (method, path) == ("DELETE", "/v1/files") else ""
        if path.endswith("/image"):
            taken = next(item for item in firm.pictured["output"] if item["type"] == "mcp_call")
            url = f"{path.format(id=firm.pictured['id'])}?item={taken['id']}"
        message = {"role": "user", "content": "Hi"}
        body = {"input": "Hi"}
        if "conversations" in path:
            body = {"items": [message], "metadata": {}}
        elif "messages" in path or "chat" in path:
            body = {"model": "scripted", "messages": [message], "max_tokens": 9}
        elif "audit" in path or is_for_admins(path):
            body = {}
        elif path == "/v1/completions":
            body = {"prompt": "Hi"}
        elif path == "/v1/rerank":
            body = {"query": "Hi", "documents": ["Hi"]}
        elif path == "/v1/sdk/holder":
            body = {"key": "order/1", "identity": ""}
        elif path == "/v1/files":
            body = {"file": ("hi.txt", "Hi")}
        elif path == "/v1/containers":
            body = {"name": "Hi"}
        elif "vector_stores/" in path or "containers/" in path:
            file = firm.within["file"]
            body = {"query": PRIVATE, "file_id": file, "file_ids": [file], "attributes": {}}
        yield method, path, url, body if method == "POST" else None


def test_every_route_but_health_and_the_audit_page_needs_a_key(firm):
    for method, path, url, body in routes(firm):
        for headers in ({}, bearer("orch_wrong"), {"x-api-key": "wrong"}):
            reply = firm.send(None, method, url, body, **headers)
            assert reply.status_code == (200 if path in PUBLIC else 401), (method, path)
            assert PRIVATE not in reply.text


def test_every_socket_needs_a_key_that_may_run_and_is_closed_when_that_is_revoked(firm):
    routed = firm.server._server.app.routes
    paths = [route.path for route in routed if isinstance(route, WebSocketRoute)]
    assert len(routed) == len(paths) + len(ENDPOINTS)  # so no route escapes these tests
    key = make_key(firm.server, "acme")
    with ExitStack() as stack:
        for path in paths:
            for who, status in [(None, "401"), *((role, "403") for role in ROLES)]:
                with pytest.raises(InvalidStatus, match=status):
                    open_socket(firm.server, path, **(bearer(firm.keys[who]) if who else {}))
        opened = [stack.enter_context(open_socket(firm.server, p, **bearer(key))) for p in paths]
        revoke(firm.server, key)
        for connection in opened:
            with pytest.raises(ConnectionClosed):
                for _ in range(10):
                    connection.recv(30)


@pytest.mark.parametrize("who", STRANGERS)
def test_no_route_shows_or_changes_what_another_tenant_or_user_has(firm, who):
    secrets = [PRIVATE, firm.response["id"], firm.conversation]
    secrets.append(OWNER if "colleague" in who else "acme")
    for method, path, url, body in routes(firm):
        reply = firm.send(who, method, url, body)
        if is_closed_to(who, path):
            assert reply.status_code == 403, (method, path)
        elif "{id}" in path:
            unknown = re.sub("[0-9a-f]{32}", UNKNOWN, url)
            expected = firm.send(who, method, unknown, body).text
            assert reply.status_code == 404, (method, path)
            assert re.sub("[0-9a-f]{32}", UNKNOWN, reply.text) == expected
        else:
            # The scripted engine has none of the routes that are only passed on.
            is_lacking = "engine does not serve" in reply.text
            assert reply.status_code == (400 if is_lacking else 200), (path, reply.text)
            for secret in secrets:
                assert secret not in reply.text, (method, path)
    for method, path, url, _ in routes(firm):  # so the ids were real, and nothing was deleted
        if method == "GET" and "{id}" in path and not is_for_admins(path):
            assert firm.send("acme", method, url).status_code == 200, path


def test_a_user_reads_their_own_by_key_or_token_and_a_service_key_reads_it_too(firm):
    for method, path, url, _ in routes(firm):
        if method == "GET" and "{id}" in path and not is_for_admins(path):
            for who in ("owner's token", "service"):
                assert firm.send(who, method, url).status_code == 200, (who, path)


def test_whatever_they_ask_a_new_user_cannot_tell_that_they_have_colleagues(firm):
    """No list, count, suggestion or error differs from that in a tenant that holds nothing."""
    document = firm.send("rival", "GET", "/openapi.json").json()

    def seen(who, url):
        reply = firm.send(who, "GET", url)
        return reply.status_code, re.sub(r"acme|void|\b\d{10,13}\b", "", reply.text)

    def differs(who, url):  # twice, since a reply may depend on the time
        return all(seen(who, url) != seen("hermit", url) for _ in range(2))

    for method, path, url, _ in routes(firm):
        if method != "GET" or "{id}" in path or is_closed_to("newcomer", path):
            continue
        names = [each["name"] for each in document["paths"][path]["get"]["parameters"]]
        values = (PRIVATE, OWNER, firm.response["id"], firm.conversation, "true")
        urls = [url, *(f"{url}?{name}={value}" for name in names for value in values)]
        assert [each for each in urls if differs("newcomer", each)] == []
        if path not in SAME_FOR_ALL:
            wait_until(partial(any_of, partial(differs, "owner's token"), urls))


def any_of(test, values):
    return any(map(test, values))


def test_a_tenant_cannot_list_anothers_sessions(firm):
    for query in ("tenant=acme", f"text={PRIVATE}", f"after={firm.response['id']}"):
        assert "acme" not in firm.send("rival", "GET", f"/v1/audit/sessions?{query}").text


def test_an_auditor_reads_every_tenant_and_runs_nothing(firm):
    generations = len(firm.engine.requests)
    for method, path, url, body in routes(firm):
        reads = path.startswith("/v1/audit") or path in {
            *PUBLIC,
            "/metrics",
            "/openapi.json",
            "/v1/usage",
        }
        status = firm.send("auditor", method, url, body).status_code
        assert status == (200 if reads and method == "GET" else 403), (method, path)
    assert PRIVATE in firm.send("auditor", "GET", f"/v1/audit/sessions/{firm.response['id']}").text
    assert len(firm.engine.requests) == generations


@pytest.mark.parametrize(
    ("who", "readable"),
    [("admin", {"/metrics", "/openapi.json", "/v1/usage"}), ("metrics", {"/metrics"})],
)
def test_admin_and_metrics_keys_read_no_content_and_run_nothing(firm, who, readable):
    for method, path, url, body in routes(firm):
        if who == "admin" and is_for_admins(path):
            continue
        reply = firm.send(who, method, url, body)
        assert reply.status_code == (200 if path in PUBLIC | readable else 403), (method, path)
        assert PRIVATE not in reply.text
    assert 'tenant="acme"' in firm.send(who, "GET", "/metrics").text


def bodies(firm):
    reasoning, message = firm.response["output"]
    sealed = {
        "type": "reasoning",
        "summary": [],
        "encrypted_content": reasoning["encrypted_content"],
    }
    approve = {"type": "mcp_approval_response", "approve": True}
    approve["approval_request_id"] = firm.approval["id"]
    return [
        (
            {"input": "Hi", "previous_response_id": firm.response["id"]},
            "previous_response_not_found",
        ),
        ({"input": "Hi", "conversation": firm.conversation}, "not_found"),
        ({"input": [{"type": "item_reference", "id": message["id"]}]}, "not_found"),
        ({"input": [{"type": "item_reference", "id": firm.item}]}, "not_found"),
        ({"input": [{"type": "reasoning", "id": reasoning["id"], "summary": []}]}, "not_found"),
        ({"input": [sealed]}, "invalid_encrypted_content"),
        ({"input": [firm.compaction]}, "invalid_encrypted_content"),
        ({"input": [firm.approval, approve], "tools": [firm.shop]}, "not_found"),
    ]


def test_the_ids_of_another_tenant_or_user_are_of_no_use_inside_a_body(firm):
    firm.engine.requests.clear()
    for who in STRANGERS:
        check_bodies_are_refused(firm, who)
    assert (firm.engine.requests, firm.tools.calls) == ([], [])
    for body, _ in bodies(firm):
        for who in ("acme", "owner's token", "service"):
            assert firm.send(who, "POST", "/v1/responses", body).status_code == 200, (who, body)
    assert firm.tools.calls == [("pay", {"amount": 5})]


def check_bodies_are_refused(firm, who):
    with open_socket(firm.server, **bearer(firm.keys[who])) as connection:
        for plain, code in bodies(firm):
            body = plain | {"user": OWNER}  # a claim opens nothing
            connection.send(json.dumps({"type": "response.create", **body}))
            assert json.loads(connection.recv(30))["error"]["code"] == code
            paths = [""] if "tools" in body else ["", "/input_tokens", "/compact"]
            for path in paths:
                reply = firm.send(who, "POST", f"/v1/responses{path}", body)
                assert reply.json()["error"]["code"] == code, (who, path, body)
            if isinstance(body["input"], list) and "tools" not in body:
                reply = firm.send(who, "POST", "/v1/conversations", {"items": body["input"]})
                assert reply.json()["error"]["code"] == code


def test_idempotency_keys_and_prefix_caches_are_per_tenant_and_user(firm):
    key = {"idempotency-key": "shared"}
    firm.engine.requests.clear()
    first, again, *others = (
        firm.send(who, "POST", "/v1/responses", {"input": "Hi"}, **key).json()["id"]
        for who in ("acme", "owner's token", "service", *STRANGERS)
    )
    assert first == again and len({first, *others}) == 6
    salts = [request["cache_salt"] for request in firm.engine.requests]
    assert len(set(salts)) == 6 and "acme" not in salts[0]


def test_a_retry_is_never_given_another_users_attempt(firm):
    body = {"input": "Ping", "tools": [firm.tools.spec]}
    firm.engine.says(call("ping"))

    def answer(who, retries):
        # A connection of its own: using one again would show that the reply had arrived.
        headers = {"x-stainless-retry-count": retries, "connection": "close"}
        return firm.send(who, "POST", "/v1/responses", body, **headers).json()["id"]

    first = answer("owner's token", "0")
    assert answer("colleague's token", "1") != first
    assert answer("owner's token", "1") == first
    firm.tools.calls.clear()


def test_an_equal_history_joins_no_session_and_shares_no_text_of_another_user(firm):
    asked = {"role": "user", "content": "Shall we?"}
    history = [asked, {"role": "assistant", "content": "Hello."}, asked]
    database = firm.server.services.reader.database

    def turn(who, items):
        before = len(firm.server.call(database.run(select(texts.c.key))))
        body = {"input": items, "instructions": "Be kind. " * 500}
        made = firm.send(who, "POST", "/v1/responses", body).json()["id"]
        new_texts = len(firm.server.call(database.run(select(texts.c.key)))) - before
        return made, firm.server.events(made)[0].follows, new_texts

    first, _, stored = turn("owner's token", [asked])
    assert turn("colleague's token", history)[1] is None
    assert turn("owner's token", history)[1] == first
    assert turn("owner's token", [asked])[2] == 0
    assert turn("colleague", [asked])[2] == stored > 0


CHAT = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("responses", {"input": "Hi", "user": "bob"}),
        ("responses", {"input": "Hi", "user": "other", "safety_identifier": "bob"}),
        ("chat/completions", CHAT | {"user": "bob", "store": True}),
        ("chat/completions", CHAT | {"safety_identifier": "bob", "store": True}),
        ("messages", CHAT | {"metadata": {"user_id": "bob"}}),
    ],
)
def test_only_a_service_key_may_claim_a_user(firm, path, body):
    for who, user in [("service", "bob"), ("acme", OWNER), ("colleague's token", "cy")]:
        made = firm.send(who, "POST", f"/v1/{path}", body).headers["x-request-id"]
        requested = firm.server.events(made)[0]
        assert (requested.user, requested.owner) == (user, user)
        if requested.visible:
            status = firm.send("colleague", "GET", f"/v1/responses/{made}").status_code
            assert status == (200 if who == "service" else 404)


@pytest.mark.parametrize(
    "form",
    ['{"device_id":"%s","account_uuid":"","session_id":"%s"}', "user_%s_account__session_%s"],
)
def test_claude_code_is_one_user_in_all_its_sessions(firm, form):
    device = "ab" * 32
    for session in ("first", "second"):
        body = CHAT | {"metadata": {"user_id": form % (device, session)}}
        made = firm.send("service", "POST", "/v1/messages", body).headers["x-request-id"]
        assert firm.server.events(made)[0].user == device


def test_claiming_a_user_gives_them_no_session_that_is_not_theirs(firm):
    unclaimed = firm.send("service", "POST", "/v1/responses", {"input": PRIVATE}).json()["id"]
    for start in (
        {"previous_response_id": unclaimed},
        {"previous_response_id": firm.response["id"]},
        {"conversation": firm.conversation},
    ):
        body = {"input": "Hi", "user": "bob", **start}
        made = firm.send("service", "POST", "/v1/responses", body).json()["id"]
        assert firm.send("colleague", "GET", f"/v1/audit/sessions/{made}").status_code == 404
    assert firm.send("colleague", "GET", f"/v1/responses/{unclaimed}").status_code == 404


def test_a_fork_belongs_to_the_owner_of_its_original(firm):
    body = {"input": PRIVATE, "user": "bob"}
    made = firm.send("acme", "POST", "/v1/responses", body).json()["id"]
    fork = firm.send("service", "POST", f"/v1/audit/sessions/{made}/rerun", {}).json()["fork"]
    reads = [firm.send(who, "GET", f"/v1/responses/{fork}") for who in ("acme", "colleague")]
    assert [reply.status_code for reply in reads] == [200, 404]


def test_a_sub_agents_run_belongs_to_the_owner_of_the_call(firm):
    async def run(caller):
        request, _ = read_request({"input": PRIVATE})
        order = Order(request, caller, called_by=firm.approval["id"])
        return await outcome(await firm.server.runtime.start(order))

    assert firm.server.call(run(Caller("acme", user="bob"))).requested.owner == OWNER
    with pytest.raises(Problem) as refused:
        firm.server.call(run(Caller("acme", user="bob", confined=True)))
    assert refused.value.status == 404


def test_either_header_carries_the_key_and_only_its_hash_is_stored(firm):
    key = firm.keys["acme"]
    for headers in ({"x-api-key": key}, {"x-api-key": key, **bearer("placeholder")}):
        assert firm.send(None, "GET", "/v1/models", **headers).status_code == 200
    assert firm.send(None, "GET", "/v1/models", authorization=f"bearer {key}").status_code == 200
    assert key[-40:].encode() not in everything_stored(firm.server)


def test_a_known_key_costs_no_query(firm):
    engine, statements = firm.server.services.reader.database.engine.sync_engine, []

    def note(_connection, _cursor, statement, *_):
        statements.append(statement)

    firm.send("acme", "GET", "/v1/models")
    event.listen(engine, "before_cursor_execute", note)
    try:
        for _ in range(100):
            assert firm.send("acme", "GET", "/v1/models").status_code == 200
    finally:
        event.remove(engine, "before_cursor_execute", note)
    assert sum("api_keys" in each for each in statements) < 50  # the poll, twice a second


def test_keys_take_effect_on_every_replica_and_on_open_sockets(serve, database, engine):
    one, other = serve(database=database), serve(database=database)

    def status(headers=None):
        return other.http.get("/v1/models", headers=headers).status_code

    assert status() == status(bearer("anything")) == 200
    with open_socket(other) as keyless:
        key = make_key(one, "acme")
        engine.says("Hello.")
        made = other.http.post("/v1/responses", json={"input": "Hi"}, headers=bearer(key)).json()
        assert one.events(made["id"])[0].tenant == "acme"
        assert status() == 401
        assert json.loads(keyless.recv(30))["status"] == 401
    assert status(bearer(make_key(one, "rival"))) == 200
    with open_socket(other, **bearer(key)) as connection:
        revoke(one, key)
        assert json.loads(connection.recv(30))["error"]["code"] == "invalid_api_key"
        with pytest.raises(ConnectionClosed, match="1008"):
            connection.recv(30)
    assert status(bearer(key)) == 401
    one.call(one.services.reader.database.run(delete(api_keys)))
    assert status(bearer("orch_unknown")) == status() == 401


def test_a_seeded_key_stops_working_where_its_variable_is_changed_or_removed(serve):
    old, new = "the-key-that-was-leaked", "the-key-that-replaces-it"
    made = make_key(serve(api_key=old), "acme")
    for settings, working in ({"api_key": new}, [new, made]), ({}, [made]):
        get = serve(**settings).http.get
        accepted = [k for k in (old, new, made) if get("/v1/models", headers=bearer(k)).is_success]
        assert accepted == working


def test_a_seeded_key_works_and_stays_revoked(serve):
    key = "a-key-for-a-container"
    server = serve(api_key=key)
    assert server.http.get("/v1/models").status_code == 401
    foreign = {"host": "llm.example", **bearer(key)}
    assert server.http.get("/v1/models", headers=foreign).status_code == 200
    revoke(server, key)
    assert serve(api_key=key).http.get("/v1/models", headers=bearer(key)).status_code == 401


def test_the_commands_make_list_and_revoke_keys(serve, sqlite_database):
    def keys(*words):
        done = CliRunner().invoke(cli, ["keys", *words, "--database", sqlite_database])
        return done.exception or done.stdout

    server, printed = serve(), keys("create", "--tenant", "acme")
    assert re.fullmatch(r"orch_[0-9a-f]{60}\n", printed)
    key = printed.strip()
    assert server.http.get("/v1/models", headers=bearer(key)).status_code == 200
    keys("create", "--tenant", "audit", "--auditor")
    rows = [line.split() for line in keys("list").splitlines()[1:]]
    assert [row[1:3] for row in rows] == [["acme", "tenant"], ["audit", "auditor"]]
    assert keys("revoke", rows[0][0]) == f"Revoked key_{key[5:17]}, a key of acme.\n"
    wait_until(lambda: server.http.get("/v1/models", headers=bearer(key)).status_code == 401)
    assert "no such key" in keys("revoke", "key_0").message
    assert "tenant's name" in keys("create", "--tenant", "two words").message


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:8080", "origin": "http://localhost:3000"}, 200),
        ({"host": "evil.example"}, 403),
        ({"host": "127.0.0.1.evil.example"}, 403),
        ({"host": "localhost@evil.example"}, 403),
        ({"origin": "https://evil.example"}, 403),
        ({"origin": "http://localhost.evil.example"}, 403),
        ({"origin": "null"}, 403),
        ({"x-forwarded-for": "::1, 127.0.0.1", "x-forwarded-host": "localhost:5173"}, 200),
        ({"forwarded": 'for="[::1]:4711";proto=http'}, 200),
        ({"x-forwarded-for": "127.0.0.1, 192.0.2.1"}, 403),
        ({"x-real-ip": "2001:db8::1"}, 403),
        ({"forwarded": "For=192.0.2.1;proto=https"}, 403),
        ({"x-forwarded-host": "llm.example"}, 403),
    ],
)
def test_without_keys_a_foreign_host_or_origin_is_refused(server, headers, status):
    for path in ("/v1/models", "/health"):
        assert server.http.get(path, headers=headers).status_code == status
    if "host" not in headers and status == 403:
        with pytest.raises(InvalidStatus, match="403"):
            open_socket(server, **headers)


async def test_without_keys_the_server_does_not_listen_beyond_loopback(engine, sqlite_database):
    class Everywhere(socket.socket):
        def getsockname(self):
            return "0.0.0.0", 8080

    settings = Settings(engine=engine.url, database=sqlite_database, secret=SECRET)
    with Everywhere() as listener:
        listener.bind(("127.0.0.1", 0))
        with pytest.raises(Problem, match=r"Listening on 0\.0\.0\.0 needs an API key"):
            await Server(settings).serve([listener])


async def test_without_keys_a_mounted_app_refuses_other_machines(engine, sqlite_database):
    app = App(engine.url, database=sqlite_database)
    async with app.lifespan():
        for address, status in [("127.0.0.1", 200), ("::ffff:127.0.0.1", 200), ("192.0.2.7", 403)]:
            in_process = httpx2.ASGITransport(app, client=(address, 1))
            async with httpx2.AsyncClient(transport=in_process) as client:
                assert (await client.get("http://localhost/v1/models")).status_code == status


def test_a_test_client_needs_no_key(engine, sqlite_database):
    with TestClient(App(engine.url, database=sqlite_database)) as client:
        assert client.get("/v1/models").status_code == 200
