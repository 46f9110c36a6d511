"""Signing in with a token, against an issuer on loopback."""

import json
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest
import trustme
from cryptography.hazmat.primitives.asymmetric import rsa
from typer.testing import CliRunner
from websockets.exceptions import ConnectionClosed

from orchestrator import clock
from orchestrator.cli import app as cli
from orchestrator.config import load_settings
from orchestrator.core.problems import Problem
from orchestrator.intake.oidc import key_cache
from orchestrator.intake.oidc.issuer import IssuerFault
from orchestrator.testing import CHATML, Reply
from tests.support.faults import query
from tests.support.issuer import AUDIENCE, LoopbackIssuer, Signer
from tests.support.server import Served, openai_client, wait_until
from tests.support.tenants import bearer, everything_stored, make_key, open_socket

GAP_SECONDS = 0.05


@pytest.fixture(scope="module")
def shared(shared_engine, tmp_path_factory):
    database = f"sqlite:///{tmp_path_factory.mktemp('oidc')}/log.db"
    with pytest.MonkeyPatch.context() as patch, LoopbackIssuer() as issuer:
        patch.setattr(key_cache, "GAP_SECONDS", GAP_SECONDS)
        settings = {"engine": shared_engine.url, "chat_template": CHATML, "oidc": issuer.settings}
        with Served(database=database, **settings) as server:
            yield server, issuer


@pytest.fixture
def server(shared, engine):
    engine.respond(lambda _: Reply("Hello."))
    return shared[0]


@pytest.fixture
def issuer(shared):
    issuer = shared[1]
    issuer.down = False
    issuer.discovery = {}
    issuer.more_keys = []
    return issuer


def ask(server, token):
    return server.http.get("/v1/models", headers=bearer(token))


def who(server, token):
    reply = server.http.post("/v1/responses", json={"input": "Hi"}, headers=bearer(token))
    requested = server.events(reply.raise_for_status().json()["id"])[0]
    return requested.tenant, requested.user


def test_with_an_issuer_and_no_key_nothing_is_open(server):
    assert "an API key or a token" in server.http.get("/v1/models").json()["error"]["message"]
    assert [ask(server, each).status_code for each in ("none", "a.b.c", "..")] == [401] * 3
    assert server.http.get("/health").status_code == 200


def test_a_token_names_the_tenant_and_the_user_and_is_never_stored(server, issuer):
    token = issuer.token("auth0|ada@example.com", team=["research"], aud=["other", AUDIENCE])
    assert who(server, token) == ("research", "auth0|ada@example.com")
    assert server.http.get("/v1/models", headers={"x-api-key": token}).status_code == 200
    with openai_client(server.url, token) as client:
        assert client.responses.create(input="Hi", background=True).status == "queued"
    assert token.rpartition(".")[2].encode() not in everything_stored(server)


@pytest.mark.parametrize(
    ("settings", "claims", "expected"),
    [
        ({"tenant_claim": None, "user_claim": "mail"}, {"mail": "a@b.c"}, ("default", "a@b.c")),
        ({"tenant_claim": "org.id"}, {"org": {"id": 7}}, ("7", "ada")),
        ({"tenant_claim": "https://a.example/t"}, {"https://a.example/t": "x"}, ("x", "ada")),
    ],
)
def test_the_claims_can_be_chosen(serve, server, issuer, settings, claims, expected):
    issuer.discovery = {"issuer": f"{issuer.url}/"}  # as some spell themselves
    token = issuer.token(iss=f"{issuer.url}/", **claims)
    assert who(serve(oidc=issuer.settings | settings), token) == expected


@pytest.mark.parametrize(
    ("claims", "status", "cause"),
    [
        ({"exp": 1}, 401, "expired"),
        ({"exp": None}, 401, "no claim 'exp'"),
        ({"exp": "soon"}, 401, "well-formed"),
        ({"exp": float("inf")}, 401, "well-formed"),
        ({"nbf": 4_000_000_000}, 401, "has not begun"),
        ({"aud": "another-app"}, 401, "audience is not orchestrator"),
        ({"aud": None}, 401, "audience is not orchestrator"),
        ({"iss": "another-issuer"}, 401, "issuer is not"),
        ({"iss": None}, 401, "issuer is not"),
        ({"sub": None}, 403, "'sub'"),
        ({"sub": ""}, 403, "'sub'"),
        ({"sub": "a\nb"}, 403, "'sub'"),
        ({"team": None}, 403, "'team'"),
        ({"team": ["a", "b"]}, 403, "exactly one"),
        ({"team": "*"}, 403, "tenant's name"),
    ],
)
def test_a_token_with_a_wrong_claim_is_refused_with_the_cause(
    server, issuer, claims, status, cause
):
    reply = ask(server, issuer.token(**claims))
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]


def test_the_issuers_clock_may_be_a_little_ahead(server, issuer):
    soon = int(time.time()) + 30
    assert ask(server, issuer.token(iat=soon, nbf=soon)).status_code == 200


@pytest.mark.filterwarnings("ignore:The RSA key")
def test_only_a_signature_by_one_of_the_issuers_signing_keys_counts(server, issuer):
    secret = "s" * 32
    weak = Signer("weak", "RS256", rsa.generate_private_key(65537, 1024))
    for_encryption = Signer("enc")
    issuer.more_keys = [
        {"kty": "oct", "kid": "shared", "k": jwt.utils.base64url_encode(secret.encode()).decode()},
        weak.jwk,
        for_encryption.jwk | {"use": "enc"},
        *("odd", {}, {"kty": "EC", "crv": "P-256", "x": "!"}, {"kty": "RSA", "n": 5, "e": []}),
    ]
    good = issuer.token()
    claims = jwt.decode(good, options={"verify_signature": False})
    refused = [
        jwt.encode(claims, None, "none"),
        jwt.encode(claims, jwt.Key.load(secret, "HS256"), "HS256", {"kid": "shared"}),
        issuer.token(signer=weak),
        issuer.token(signer=for_encryption),
        issuer.token(signer=Signer(issuer.signers[-1].kid)),
        issuer.token("bob").rpartition(".")[0] + "." + good.rpartition(".")[2],
    ]
    assert [ask(server, token).status_code for token in refused] == [401] * len(refused)
    assert ask(server, good).status_code == 200


@pytest.mark.parametrize(
    ("kid", "algorithm"), [("next", "RS256"), ("next", "PS256"), ("ed", "EdDSA"), (None, "ES256")]
)
def test_a_new_key_works_at_once_and_a_withdrawn_one_stops(server, issuer, kid, algorithm):
    old = issuer.token()
    assert ask(server, old).status_code == 200
    issuer.signers = [Signer(kid, algorithm)]
    assert ask(server, issuer.token()).status_code == 200
    assert ask(server, old).status_code == 401


def test_a_withdrawn_key_is_noticed_with_no_new_token(serve, issuer, monkeypatch):
    monkeypatch.setattr(key_cache, "REFRESH_SECONDS", 0)
    server, token = serve(oidc=issuer.settings), issuer.token()
    with open_socket(server, **bearer(token)) as connection:
        issuer.signers = [Signer("replacement")]
        assert json.loads(connection.recv(30))["error"]["code"] == "invalid_token"
    assert ask(server, token).status_code == 401


def test_a_token_is_verified_once(server, issuer, monkeypatch):
    token = issuer.token()
    assert ask(server, token).status_code == 200
    monkeypatch.delattr(jwt, "decode")
    fetches = issuer.fetches
    assert (ask(server, token).status_code, issuer.fetches) == (200, fetches)


def test_tokens_of_unknown_keys_share_fetches_that_are_kept_apart(server, issuer):
    private = Signer("unknown").private
    tokens = [issuer.token(signer=Signer(f"unknown-{n}", private=private)) for n in range(64)]
    before, began = issuer.fetches, time.monotonic()
    with ThreadPoolExecutor(32) as pool:
        assert set(pool.map(lambda token: ask(server, token).status_code, tokens)) == {401}
    assert 1 <= issuer.fetches - before <= min(32, (time.monotonic() - began) / GAP_SECONDS + 1)


def test_an_outage_stops_only_tokens_of_new_keys_until_it_lasts_a_day(server, issuer, monkeypatch):
    known, new = issuer.signers[-1], Signer("made-meanwhile")
    assert ask(server, issuer.token()).status_code == 200
    issuer.down = True
    issuer.signers.append(new)
    reply = ask(server, issuer.token())
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "issuer_unavailable")
    assert "retry-after" in reply.headers
    assert ask(server, issuer.token("never-seen", known)).status_code == 200
    monkeypatch.setattr(key_cache, "LONGEST_OUTAGE_SECONDS", 0)
    assert [ask(server, issuer.token(signer=s)).status_code for s in (new, known)] == [503, 503]
    issuer.down = False
    assert [ask(server, issuer.token(signer=s)).status_code for s in (new, known)] == [200, 200]


def test_a_server_starts_while_the_issuer_is_down(serve, issuer):
    issuer.down = True
    server = serve(oidc=issuer.settings)
    assert server.http.get("/v1/models").status_code == 401
    assert ask(server, issuer.token()).status_code == 503
    assert ask(server, make_key(server, "acme")).status_code == 200
    issuer.down = False
    assert ask(server, issuer.token()).status_code == 200


def test_a_replica_that_cannot_ask_the_issuer_takes_anothers_keys(serve, database, issuer):
    def saved_by(server, kid):
        wait_until(lambda: kid.encode() in everything_stored(server, files=False))

    issuer.signers = [Signer("before-the-outage")]
    old = issuer.token()
    first = serve(oidc=issuer.settings, database=database)
    saved_by(first, "before-the-outage")
    issuer.down = True
    second = serve(oidc=issuer.settings, database=database)
    assert ask(second, old).status_code == 200

    async def unreachable():
        raise IssuerFault("No route.")

    second.services.tokens._keys._issuer.published = unreachable
    issuer.down = False
    issuer.signers = [Signer("after-the-outage")]
    assert ask(first, issuer.token()).status_code == 200
    saved_by(first, "after-the-outage")
    assert [ask(second, each).status_code for each in (issuer.token(), old)] == [200, 503]

    issuer.down = True
    query(first, "UPDATE issuer_keys SET fetched_at = fetched_at - 25 * 3600 * 1000 RETURNING 1")
    assert ask(serve(oidc=issuer.settings, database=database), issuer.token()).status_code == 503


def test_what_runs_when_a_token_expires_finishes_and_nothing_more_begins(
    server, issuer, engine, monkeypatch
):
    token = issuer.token(exp=int(time.time()) + 100)
    go_on = threading.Event()
    engine.respond(lambda _: Reply("Hello.", hold=go_on))
    create = {"type": "response.create", "input": "Hi"}
    with (
        open_socket(server, **bearer(token)) as connection,
        openai_client(server.url, token) as client,
    ):
        connection.send(json.dumps(create))
        stream = client.responses.create(input="Hi", stream=True)
        wait_until(lambda: len(engine.requests) == 2)
        now = clock.now
        monkeypatch.setattr(clock, "now", lambda: now() + 101_000)
        assert "expired" in ask(server, token).json()["error"]["message"]
        connection.send(json.dumps(create | {"stream_id": "another"}))
        refusal = next(e for e in map(json.loads, connection) if e["type"] == "error")
        assert (refusal["status"], refusal["stream_id"]) == (401, "another")
        go_on.set()
        assert list(stream)[-1].type == "response.completed"
        events = []
        with pytest.raises(ConnectionClosed, match="1008"):
            while True:
                events.append(json.loads(connection.recv(30))["type"])
    assert events[-2:] == ["response.completed", "error"]
    assert len(engine.requests) == 2


def test_an_issuer_over_https_must_be_trusted_and_keep_to_https(serve, issuer, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with LoopbackIssuer(tls) as secure:
        assert ask(serve(oidc=secure.settings), secure.token()).status_code == 503
        trusting = serve(oidc=secure.settings | {"ca_file": tmp_path / "ca.pem"})
        assert ask(trusting, secure.token()).status_code == 200
        secure.discovery = {"jwks_uri": f"{issuer.url}/certs"}
        assert ask(trusting, secure.token(signer=issuer.signers[-1])).status_code == 503


def test_doctor_checks_the_issuer(engine, issuer, sqlite_database, tmp_path):
    def doctor(url=issuer.url):
        config = tmp_path / "orchestrator.toml"
        config.write_text(f'[oidc]\nissuer = "{url}"\naudience = "{AUDIENCE}"')
        flags = ["--config", config, "--engine", engine.url, "--database", sqlite_database]
        done = CliRunner().invoke(cli, ["doctor", *map(str, flags)])
        return done.exit_code, done.stdout

    issuer.signers = [Signer("current")]
    status, printed = doctor()
    assert status == 0 and "keys: current (ES256)" in printed
    status, printed = doctor(f"{issuer.url}-misspelt")
    assert status == 1 and "status 404" in printed
    issuer.discovery = {"issuer": "another-name"}
    assert "It calls itself 'another-name'" in doctor()[1]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ('issuer = "https://a.example"', "oidc.audience is missing."),
        ('issuer = "https://a.example"\naudiance = "x"', "Did you mean audience?"),
        ('issuer = "a.example"\naudience = "x"', "oidc.issuer: it should be a URL"),
        ('issuer = "https://a.example"\naudience = ""', "oidc.audience"),
        ('issuer = "https://a.example"\naudience = "x"\nport = 1', "Move it above"),
    ],
)
def test_a_mistake_in_the_section_is_named(tmp_path, section, message):
    (tmp_path / "o.toml").write_text(f"[oidc]\n{section}")
    with pytest.raises(Problem) as raised:
        load_settings(tmp_path / "o.toml")
    assert message in raised.value.message
