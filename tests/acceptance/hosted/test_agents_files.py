"""An agent that searches its author's files: embedded, on a server, and served."""

import pytest
from sqlalchemy import select
from starlette.testclient import TestClient

from orchestrator import Agent, App, FileSearch
from orchestrator.cli.doctor.file_search import file_search_facts
from orchestrator.core.problems import Problem
from orchestrator.log.file_tables import files
from orchestrator.settings import FileSearchSettings
from orchestrator.testing import CHATML
from tests.support.pdf import pdf
from tests.support.pooling_engine import PoolingEngine
from tests.support.server import SECRET
from tests.support.stores import store_of, strict_openai
from tests.support.tenants import bearer, make_key


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "docs/hr").mkdir(parents=True)
    (tmp_path / "docs/hr/leave.pdf").write_bytes(pdf("Leave is 26 days."))
    (tmp_path / "docs/.notes.md").write_text("Leave is a secret.")
    (tmp_path / "docs/logo.png").write_bytes(b"\x89PNG\0")
    return tmp_path / "docs"


def script(engine):
    engine.calls("file_search", query="How much leave?")
    engine.says("26 days.")


@pytest.mark.parametrize("place", ["embedded", "server"])
async def test_local_files_are_stored_once_and_again_when_they_change(
    serve, engine, sqlite_database, folder, place
):
    server = serve()
    where = {"server": server.url}
    if place == "embedded":
        where = {"engine": engine.url, "chat_template": CHATML, "database": sqlite_database}
        where["secret"] = SECRET

    async def shown(handed_off=False):
        agent = Agent(name="hr", tools=[FileSearch(files=folder)], **where)
        if handed_off:
            agent = Agent(name="desk", handoffs=[agent], **where)
            engine.calls("transfer_to_hr")
        script(engine)
        async with agent:
            result = await agent.run("How much leave do I have?", user="ada")
            assert result.output == "26 days."
        return engine.prompts[-1]

    for _ in range(2):
        prompt = await shown()
        assert '"hr/leave.pdf"' in prompt and "26 days" in prompt and "secret" not in prompt
    stored = server.services.reader.database.run
    assert len(server.call(stored(select(files.c.id)))) == 1
    (folder / "hr/leave.pdf").write_bytes(pdf("Leave is 30 days."))
    assert "30 days" in await shown(handed_off=True)
    (folder / "scan.pdf").write_bytes(pdf(""))
    with pytest.raises(Problem, match=r"'scan.pdf'.*may be a scan"):
        await shown()


def test_a_served_agent_searches_for_users_who_cannot_reach_its_stores(
    serve, engine, sqlite_database, folder
):
    plain = serve(api_key="k" * 32)
    service = strict_openai(plain, "k" * 32)
    store = store_of(service, {"pay.txt": "Leave is paid."})
    ada = make_key(plain, "default", user="ada")
    agents = {
        "local": Agent(tools=[FileSearch(files=[folder])]),
        "stored": Agent(tools=[FileSearch(store)]),
    }
    settings = {"engine": engine.url, "chat_template": CHATML, "database": sqlite_database}
    app = App(agents=agents, secret=SECRET, **settings)
    with TestClient(app, headers=bearer(ada)) as http:
        for model, text in [("local", "Leave is 26 days."), ("stored", "Leave is paid.")]:
            script(engine)
            reply = http.post("/v1/responses", json={"model": model, "input": "Leave?"})
            assert text in engine.prompts[-1], reply.text
        # The agent's right to any of the tenant's stores must not pass to its caller's tool.
        tools = [{"type": "file_search", "vector_store_ids": [store]}]
        reply = http.post("/v1/responses", json={"model": "stored", "input": "Hi", "tools": tools})
        assert reply.status_code == 400 and "Leave your tool out" in reply.text
        for store_id in (store, FileSearch(files=folder).spec.vector_store_ids[0]):
            assert http.get(f"/v1/vector_stores/{store_id}").status_code == 404
    assert len(service.files.list().data) == 1


def test_a_mistake_is_named_when_the_tool_is_made(tmp_path):
    for given, said in [(tmp_path / "none.pdf", "No such file"), (tmp_path, "has 0")]:
        with pytest.raises(Problem, match=said):
            FileSearch(files=given)
    with pytest.raises(Problem, match="files="):
        FileSearch(tmp_path)


async def test_doctor_tries_the_embeddings_server():
    with PoolingEngine() as embeddings:
        settings = FileSearchSettings(embeddings=embeddings.url)
        level, facts = await file_search_facts(settings)
        assert level == "ok" and "(2 dimensions)" in facts[0]
        embeddings.status = 501
        level, facts = await file_search_facts(settings)
        assert level == "fault" and "answered 501" in facts[0]
