"""Whose files are, how long they last, and what a crash or an outage does to them."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from sqlalchemy import func, select, update
from starlette.responses import JSONResponse

from orchestrator import clock
from orchestrator.core.access import Caller
from orchestrator.files import ingestion
from orchestrator.log import file_tables
from orchestrator.log.file_tables import file_chunks, file_vectors, store_files, vector_stores
from orchestrator.testing import ScriptedEngine
from tests.support.processes import ServerProcess
from tests.support.server import wait_until
from tests.support.stores import found, store_of, strict_openai, upload
from tests.support.tenants import bearer, everything_stored, make_key

TOPICS = (("dog", "puppy"), ("car", "automobile"), ("tea", "oolong"))
FILES = {"pets.txt": "A dog sleeps.", "cars.txt": "filler " * 100 + "A car stops."}


class Embeddings(ScriptedEngine):
    """Each dimension is a topic. Like a real model, it refuses a text that is too long."""

    status = 200
    held_text = None

    def __init__(self):
        super().__init__()
        self.asked = threading.Event()
        self.may_answer = True
        self.texts = []

    async def _handle(self, request):
        if not request.url.path.endswith("/embeddings"):
            return await super()._handle(request)
        texts = (await request.json())["input"]
        self.texts += texts
        self.asked.set()
        while not self.may_answer or self.held_text in texts:
            await asyncio.sleep(0.01)
        if self.status != 200 or max(map(len, texts)) > 300:
            return self._refusal(400 if self.status == 200 else self.status, "No.")
        vectors = ([sum(map(text.count, topic)) for topic in TOPICS] for text in texts)
        data = [{"index": n, "embedding": each} for n, each in enumerate(vectors)]
        return JSONResponse({"data": data[::-1]})


@pytest.fixture
def embeddings():
    with Embeddings() as server:
        yield server
        server.may_answer = True
        server.held_text = None


def run(server, statement):
    return server.call(server.services.reader.database.run(statement))


def count(server, table):
    return run(server, select(func.count()).select_from(table))[0][0]


def test_files_are_their_tenants_and_their_users(serve, database, engine):
    server = serve(database=database, api_key="k" * 32, max_file_bytes_per_tenant=100)
    service_key = make_key(server, "acme")
    service, ada, bob, rival = (
        strict_openai(server, key)
        for key in (
            service_key,
            make_key(server, "acme", user="ada"),
            make_key(server, "acme", user="bob"),
            make_key(server, "rival"),
        )
    )
    store = store_of(ada, {"diary.txt": "The xylophone is in the attic."})
    [file] = ada.files.list()
    assert found(service, store, "attic") == ["diary.txt"]
    tools = [{"type": "file_search", "vector_store_ids": [store]}]
    asked = [{"role": "user", "content": [{"type": "input_file", "file_id": file.id}]}]
    for other in (bob, rival):
        assert other.files.list().data == other.vector_stores.list().data == []
        for attempt, arguments in [
            (other.files.content, {"file_id": file.id}),
            (other.files.delete, {"file_id": file.id}),
            (other.vector_stores.create, {"file_ids": [file.id]}),
            (other.vector_stores.search, {"vector_store_id": store, "query": "attic"}),
            (other.responses.create, {"input": "Hi", "tools": tools}),
            (other.responses.create, {"input": asked}),
        ]:
            with pytest.raises(openai.APIStatusError, match=r"No (file|vector store) with id"):
                attempt(**arguments)

    with pytest.raises(openai.APIStatusError, match="max_file_bytes_per_tenant"):
        upload(bob, "big.txt", "a" * 50)
    upload(rival, "big.txt", "a" * 50)
    upload(service, "claimed.txt", "xylophone", extra_body={"user": "ada"})
    kept = upload(bob, "own.txt", "Bob's")

    def erase_ada(key):
        return server.http.delete("/v1/files?user=ada", headers=bearer(key)).json()

    assert erase_ada(bob.api_key) == erase_ada(rival.api_key) == {"files": 0, "vector_stores": 0}
    assert b"xylophone" in everything_stored(server)
    assert erase_ada(service_key) == {"files": 2, "vector_stores": 1}
    left = everything_stored(server)
    assert b"xylophone" not in left and b"diary" not in left
    assert [each.id for each in service.files.list()] == [kept]


def test_uploads_at_once_share_the_room_and_a_deletion_gives_it_back(serve, database):
    client = serve(database=database, max_file_bytes_per_tenant=100).client

    def try_upload(number):
        try:
            return upload(client, f"{number}.txt", "a" * 25)
        except openai.APIStatusError as error:
            assert error.code == "storage_limit_exceeded"

    for _ in range(2):
        with ThreadPoolExecutor(10) as pool:
            first, *others = filter(None, pool.map(try_upload, range(10)))
        assert len(others) == 3
        with pytest.raises(openai.APIStatusError, match="max_file_bytes_per_tenant"):
            client.vector_stores.create(file_ids=[first])
        client.files.delete(others.pop())
        client.vector_stores.create(file_ids=[first])
        assert try_upload(10) is None
        for file in (first, *others):
            client.files.delete(file)


def test_uploads_count_against_the_quota_and_the_body_limit(serve):
    client = serve(quotas={"tenant": {"rpm": 1}}, max_body_bytes=1000).client
    with pytest.raises(openai.APIStatusError, match="max_body_bytes"):
        upload(client, "a.txt", "a" * 1000)
    upload(client, "a.txt", "a")
    with pytest.raises(openai.RateLimitError):
        upload(client, "a.txt", "a")


def test_what_has_expired_aged_or_lost_its_response_is_deleted(serve, database, engine):
    server = serve(database=database, retention_days=30)
    client = strict_openai(server)
    files = server.services.files
    engine.says("Made.")
    response = client.responses.create(input="Make a file")
    made = server.call(files.uploads.save(Caller(), "made.txt", b"quince", response_id=response.id))
    brief = server.call(files.uploads.save(Caller(), "brief.txt", b"quince", seconds=1))
    aged, expired, kept = (store_of(client, {f"{n}.txt": "pear"}) for n in range(3))
    client.vector_stores.file_batches.create_and_poll(kept, file_ids=[made.id])
    client.responses.delete(response.id)
    long_ago = clock.now() - 31 * 86_400_000
    run(server, update(vector_stores).where(vector_stores.c.id == expired).values(expires_at=1))
    assert client.vector_stores.retrieve(expired).status == "expired"
    with pytest.raises(openai.BadRequestError, match="has expired"):
        found(client, expired, "pear")
    wait_until(lambda: b"quince" not in everything_stored(server, files=False))
    assert brief.id not in [file.id for file in client.files.list()]

    idle = vector_stores.c.id == aged
    run(server, update(vector_stores).where(idle).values(last_active_at=long_ago))
    run(server, update(file_tables.files).values(created_at=long_ago))
    assert server.call(files.removal.prune(dry_run=True)) == (2, 1)
    assert server.call(files.removal.prune()) == (2, 1)
    assert found(client, kept, "pear quince") == ["2.txt"]
    assert count(server, file_chunks) == count(server, store_files) == 1


def test_embeddings_find_by_meaning_and_their_outage_is_a_failure(
    serve, database, engine, embeddings, monkeypatch
):
    monkeypatch.setattr(ingestion, "EMBEDDING_PAUSES", (0,))
    plain = serve(database=database)
    store = store_of(plain.client, FILES)
    assert found(plain.client, store, "puppy") == []
    plain.stop()

    server = serve(database=database, file_search={"embeddings": embeddings.url})
    client = strict_openai(server)
    assert found(client, store, "sleeps") == ["pets.txt"]  # which has the vectors made
    wait_until(lambda: found(client, store, "automobile") == ["cars.txt"])
    assert found(client, store, "puppy") == ["pets.txt"]
    for weights, first in [((1, 0), "pets.txt"), ((0, 1), "cars.txt")]:
        hybrid = dict(zip(("embedding_weight", "text_weight"), weights, strict=True))
        options = {"hybrid_search": hybrid}
        assert found(client, store, "puppy stops", ranking_options=options) == [first]

    embeddings.status = 503
    with pytest.raises(openai.InternalServerError, match="embeddings server"):
        found(client, store, "dog")
    engine.calls("file_search", query="dog")
    engine.says("Sorry.")
    tools = [{"type": "file_search", "vector_store_ids": [store]}]
    assert client.responses.create(input="Hi", tools=tools).output[0].status == "failed"
    file = client.vector_stores.files.upload_and_poll(vector_store_id=store, file=("a", b"tea"))
    assert file.last_error.code == "server_error" and "answered 503" in file.last_error.message
    wait_until(lambda: count(server, file_chunks) == count(server, file_vectors) == 2)


def test_a_cancelled_batch_leaves_no_chunks(serve, embeddings):
    server = serve(file_search={"embeddings": embeddings.url})
    client = strict_openai(server)
    batches = client.vector_stores.file_batches
    store = client.vector_stores.create().id
    embeddings.may_answer = False
    batch = batches.create(store, file_ids=[upload(client, *file) for file in FILES.items()])
    assert embeddings.asked.wait(20)
    polled = batches.with_raw_response.retrieve(batch.id, vector_store_id=store)
    assert polled.headers["openai-poll-after-ms"] == "100"  # by the work left, not by its age
    first, second = batches.list_files(batch.id, vector_store_id=store, order="asc")
    assert (first.status, first.progress, second.progress) == ("in_progress", 20, 0)
    cancelled = batches.cancel(batch.id, vector_store_id=store)
    assert (cancelled.status, cancelled.file_counts.cancelled) == ("cancelled", 2)
    embeddings.may_answer = True
    assert found(client, store, "dog") == []
    wait_until(lambda: not count(server, file_chunks))


def test_a_slow_file_holds_up_no_other_store_or_tenant(serve, database, embeddings):
    server = serve(database=database, api_key="k" * 32, file_search={"embeddings": embeddings.url})
    busy, other = (strict_openai(server, make_key(server, name)) for name in ("busy", "other"))
    embeddings.held_text = "slow dog"

    def add(client, *texts):
        file_ids = [upload(client, "a.txt", text) for text in texts]
        return client.vector_stores.create(file_ids=file_ids).id

    def until_read(client, store):
        wait_until(lambda: client.vector_stores.retrieve(store).status == "completed")

    slow = [add(busy, "slow dog", "slow dog")]
    until_read(busy, add(busy, "tea"))
    assert found(busy, slow[0], "dog") == []
    slow += [add(busy, "slow dog") for _ in range(3)]
    until_read(other, add(other, "tea"))
    embeddings.held_text = None
    for store in slow:
        until_read(busy, store)


def test_stores_of_one_tenant_take_turns(serve, embeddings):
    server = serve(file_search={"embeddings": embeddings.url})
    embeddings.may_answer = False
    for text, files in [("dog", 4), ("car", 4), ("tea", 1)]:
        file_ids = [upload(server.client, "a.txt", text) for _ in range(files)]
        server.client.vector_stores.create(file_ids=file_ids)
    embeddings.may_answer = True
    wait_until(lambda: len(embeddings.texts) == 9)
    assert "tea" in embeddings.texts[:5]


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_another_replica_finishes_a_file_unasked(
    serve, postgres_database, engine, embeddings, tmp_path, ending
):
    shared = {"database": postgres_database, "lease_seconds": 1}
    settings = {"embeddings": embeddings.url}
    survivor = serve(**shared, file_search=settings)
    with ExitStack() as stack:
        if ending == "kill":
            config = tmp_path / "orchestrator.toml"
            config.write_text(f'[file_search]\nembeddings = "{embeddings.url}"')
            first = ServerProcess(tmp_path / "log", engine=engine.url, config=config, **shared)
            stack.enter_context(first).ready()
        else:
            first = serve(**shared, file_search=settings)
        embeddings.may_answer = False
        file_id = upload(first.client, "pets.txt", "A dog sleeps.")
        store = first.client.vector_stores.create(file_ids=[file_id]).id
        assert embeddings.asked.wait(20)
        getattr(first, ending)()
    embeddings.may_answer = True
    wait_until(lambda: run(survivor, select(store_files.c.status))[0][0] == "completed")
    assert found(survivor.client, store, "puppy") == ["pets.txt"]
    assert count(survivor, file_chunks) == 1
