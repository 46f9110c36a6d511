import json

import pytest

from tests.support.auditing import command, load
from tests.support.tenants import bearer, make_key
from tests.support.wire import call

READS = ["", "/replay", "/replay?stream=true", "/prompt", "/reparse", "/verify", "/export"]


def get(server, path, key=None):
    return server.http.get(f"/v1/audit/{path}", headers=bearer(key) if key else {})


def create(server, engine, key, text, **body):
    engine.says("Noted.")
    reply = server.http.post("/v1/responses", json={"input": text, **body}, headers=bearer(key))
    return reply.json()["id"]


def ids_listed(server, key, query=""):
    return [row["id"] for row in get(server, f"sessions{query}", key).json()["sessions"]]


def test_rest_gives_what_the_commands_give(raw, tables, serve, database):
    server, key = serve(database=load(database, tables)), raw["child"]
    for path, arguments in {
        "": ["show", "--json"],
        "/replay": ["replay", "--json"],
        "/replay?stream=true&until=3": ["replay", "--sse", "--until", 3],
        "/prompt?generation=1": ["prompt", "--json"],
        "/reparse": ["reparse", "--json"],
        "/verify": ["verify", "--json"],
        "/export": ["export"],
    }.items():
        expected = command(*arguments, key, database=database).out
        assert get(server, f"sessions/{key}{path}").content.strip() == expected.strip() != b""
    assert get(server, f"sessions/{key}/replay?stream=true").content == raw.streams["child"]
    assert ids_listed(server, None, "?refused=true&limit=5") == [raw["truncated"]]
    assert get(server, "public_keys").json()["public_keys"] == command("public-key").text.split()


def test_bad_input_is_an_api_error(server):
    for query in ("limit=0", "since=soon", "status=done", "tool=%00", "toool=pay"):
        assert get(server, f"sessions?{query}").status_code == 400, query
    for query in ("since=0001-01-01", "until=9999-12-31", "since=999999999w", "after=x"):
        assert get(server, f"sessions?{query}").status_code == 200, query
    for key in ("nope", "%00", "resp_" + "0" * 32):
        assert {get(server, f"sessions/{key}{path}").status_code for path in READS} == {404}
    assert server.http.get("/audit/routes.py").status_code == 404


def test_a_tenant_reads_its_own_sessions_and_an_auditor_all(serve, engine, database, tmp_path):
    server = serve(database=database)
    ours, theirs = make_key(server, "ours"), make_key(server, "theirs")
    auditor = make_key(server, "audit", auditor=True)
    mine, other = create(server, engine, ours, "Mine"), create(server, engine, theirs, "Other")

    assert get(server, "sessions").status_code == 401
    assert ids_listed(server, ours) == [mine] and ids_listed(server, ours, "?tenant=theirs") == []
    assert ids_listed(server, auditor) == [other, mine]
    assert ids_listed(server, auditor, "?tenant=ours") == [mine]
    for key, status in ((ours, 200), (theirs, 404), (auditor, 200)):
        assert {get(server, f"sessions/{mine}{p}", key).status_code for p in READS} == {status}
    for key, status in ((theirs, 404), (auditor, 403)):
        path = f"/v1/audit/sessions/{mine}/rerun"
        assert server.http.post(path, json={}, headers=bearer(key)).status_code == status
    assert len(engine.requests) == 2

    assert [get(server, path, ours).status_code for path in ("verify", "checkpoint")] == [403, 403]
    assert get(server, "verify", auditor).json()["logs"] == 2
    (tmp_path / "kept").write_bytes(get(server, "checkpoint", auditor).content)
    assert command("verify", "--checkpoint", tmp_path / "kept", database=database).code == 0


@pytest.mark.parametrize("link", ["previous_response_id", "conversation"])
def test_what_is_hidden_reaches_only_the_auditor(serve, engine, link, tmp_path):
    server = serve(keep_unstored=True)
    tenant, auditor = make_key(server, "ours"), make_key(server, "audit", auditor=True)
    unstored = create(server, engine, tenant, "PRIVATE", store=False)
    talk = server.http.post("/v1/conversations", json={}, headers=bearer(tenant)).json()["id"]
    deleted = create(server, engine, tenant, "PRIVATE", conversation=talk)
    later = create(
        server, engine, tenant, "Next", **{link: talk if link == "conversation" else deleted}
    )
    server.http.delete(f"/v1/responses/{deleted}", headers=bearer(tenant))

    assert ids_listed(server, tenant) == [later]
    assert ids_listed(server, auditor) == [later, deleted, unstored]
    for hidden in (unstored, deleted):
        assert {get(server, f"sessions/{hidden}{p}", tenant).status_code for p in READS} == {404}
        assert "PRIVATE" in get(server, f"sessions/{hidden}", auditor).text
    for path in READS:
        assert "PRIVATE" not in get(server, f"sessions/{later}{path}", tenant).text
    assert "PRIVATE" in get(server, f"sessions/{later}/prompt", auditor).text
    engine.reset()
    engine.says("Again.")
    server.http.post(f"/v1/audit/sessions/{later}/rerun", json={}, headers=bearer(tenant))
    assert "PRIVATE" not in str(engine.prompts)

    for key, kind in ((tenant, "withheld"), (auditor, "hidden")):
        (tmp_path / "bundle").write_bytes(get(server, f"sessions/{later}/export", key).content)
        report = json.loads(command("verify", tmp_path / "bundle", "--json").out)
        assert (report["intact"], report["remark_counts"]) == (True, {kind: 1})


def test_a_tenant_reruns_its_own_session(server, engine, tools):
    for text in (call("pay", amount=5), "Paid.", call("pay", amount=5), "Done."):
        engine.says(text)
    response = server.client.responses.create(input="Pay 5", tools=[tools.spec])
    path = f"/v1/audit/sessions/{response.id}/rerun"
    result = server.http.post(path, json={"instructions": "Be terse."}).json()
    assert tools.calls == [("pay", {"amount": 5})]
    assert [line for line in result["diff"][3:] if line[0] != " "] == [
        "-text: Paid.",
        "+text: Done.",
    ]
    assert server.http.post(path, json={"model": "absent"}).status_code == 404
    assert server.http.post(path, json={"generation": 9}).status_code == 404
