"""Files and vector stores through the official clients, on both databases."""

import base64
import json
import random

import agents
import anthropic
import openai
import pytest

from orchestrator.files import corpus, keywords
from tests.support.pdf import pdf
from tests.support.stores import found, store_of, strict_anthropic, strict_openai, upload

TEXTS = {
    "refunds.md": "# Refunds\n\nThe customer is refunded within 30 days of a cancellation.",
    "shipping.pdf": pdf("What is the fee? It is free.", "Parcels are shipped from Ghent."),
    "plans.html": "<table><tr><th>Plan<th>Seats<tr><td>Platinum<td>250</table>",
    "lines.txt": "A ques-tionnaire goes by email.",
    "de.txt": "Die Kündigung von Verträgen erfolgt schriftlich.",
    "ru.txt": "Книгу можно вернуть в библиотеку.",
    "zh.txt": "退款将在三十天内处理完毕。",
    "ja.txt": "東京の倉庫から発送します。",
    "ko.txt": "환불은 영업일 기준으로 처리됩니다.",
    "ar.txt": "يتم توصيل الطلبات مجانا",
}
ATTRIBUTES = {
    "refunds.md": {"year": 2024, "team": "sales", "final": True, "5%_/": 'é"\\\0'},
    "shipping.pdf": {"year": 2025.5, "team": "ops", "final": 1.0},
}
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)


@pytest.fixture(scope="module")
def client(shared_server):
    return strict_openai(shared_server)


@pytest.fixture(scope="module")
def store(client):
    return store_of(client, TEXTS, ATTRIBUTES)


def test_a_file_comes_back_as_it_was_sent(client):
    data = random.Random(0).randbytes(2_500_000)
    expiry = {"anchor": "created_at", "seconds": 3600}
    file = client.files.create(file=("Größe 表.bin", data), purpose="batch", expires_after=expiry)
    assert (file.filename, file.bytes) == ("Größe 表.bin", len(data))
    assert file.expires_at == file.created_at + 3600
    assert client.files.retrieve(file.id) == file
    assert client.files.content(file.id).content == data
    empty = client.files.create(file=("empty", b""), purpose="batch")
    assert client.files.content(empty.id).content == b""
    assert list(client.files.list(purpose="batch", limit=1, order="asc")) == [file, empty]
    assert client.files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.files.content(file.id)


def test_anthropics_client_gets_its_own_shapes(server, engine):
    client = strict_anthropic(server)
    first = client.files.upload(file=("a.pdf", pdf("Sales rose.")))
    second = client.beta.files.upload(file=("b.txt", b"B"), expires_in_seconds=3600)
    assert (first.mime_type, second.size_bytes) == ("application/pdf", 1)
    assert [file.id for file in client.files.list(limit=1)][:2] == [second.id, first.id]
    assert client.files.list(ids=[first.id, "file-0"]).data == [first]
    assert client.files.download(second.id).read() == b"B"
    engine.says("Read.")
    document = {"type": "document", "source": {"type": "file", "file_id": first.id}}
    asked = [{"role": "user", "content": [document]}]
    client.messages.create(model=engine.model, max_tokens=9, messages=asked)
    assert "Sales rose." in engine.prompts[-1]
    assert client.files.delete(first.id).type == "file_deleted"
    with pytest.raises(anthropic.NotFoundError) as gone:
        client.files.retrieve_metadata(first.id)
    assert gone.value.body["error"]["type"] == "not_found_error"


def test_a_file_id_in_input_stands_for_the_file(client, engine):
    file_id = upload(client, "report.pdf", pdf("Costs fell."))
    asked = {"role": "user", "content": [{"type": "input_file", "file_id": file_id}]}
    on_chat = {"role": "user", "content": [{"type": "file", "file": {"file_id": file_id}}]}
    engine.says("Read.")
    client.responses.create(input=[asked])
    engine.says("Read.")
    client.chat.completions.create(model=engine.model, messages=[on_chat])
    assert all("'report.pdf':]\nCosts fell." in prompt for prompt in engine.prompts[-2:])

    client.files.delete(file_id)
    with pytest.raises(openai.BadRequestError, match="No file with id"):
        client.responses.create(input=[asked])
    engine.says("Gone.")
    client.responses.create(input=[asked, {"role": "user", "content": "And now?"}])
    assert "it is not stored here" in engine.prompts[-1]


def test_a_stored_image_is_an_image(client):
    image = {"type": "input_image", "file_id": upload(client, "a", PNG), "detail": "low"}
    conversation = client.conversations.create(items=[{"role": "user", "content": [image]}])
    [part] = client.conversations.items.list(conversation.id).data[0].content
    assert (part.image_url.partition(",")[2], part.detail) == (
        base64.b64encode(PNG).decode(),
        "low",
    )


@pytest.mark.parametrize(
    ("question", "name"),
    [
        ("What is the policy on refunds, if I cancel?", "refunds.md"),
        ("shipping of a parcel", "shipping.pdf"),
        ('"platinum" AND (seat* OR NOT \\ : \0 !', "plans.html"),
        ("Wie kündige ich einen Vertrag?", "de.txt"),
        ("questionnaire", "lines.txt"),
        ("e-mail", "lines.txt"),
        ("книги", "ru.txt"),
        ("退款需要多久？", "zh.txt"),
        ("倉庫はどこ", "ja.txt"),
        ("환불 방법", "ko.txt"),
        ("التوصيل", "ar.txt"),
    ],
)
def test_a_natural_question_finds_its_file(client, store, question, name):
    assert found(client, store, question)[0] == name


def test_a_search_keeps_to_its_options(client, store):
    assert found(client, store, "zebra") == found(client, store, "?") == []
    assert sorted(found(client, store, ["Ghent", "Platinum"])) == ["plans.html", "shipping.pdf"]
    assert found(client, store, "the Ghent fee") == ["shipping.pdf", "refunds.md"]
    for option in ({"max_num_results": 1}, {"ranking_options": {"score_threshold": 0.6}}):
        assert found(client, store, "the Ghent fee", **option) == ["shipping.pdf"]


def test_filters_choose_among_files(client, store, monkeypatch):
    monkeypatch.setattr(corpus, "_FILES_AT_ONCE", 2)

    def passing(type, key=None, value=None, **more):
        given = {"type": type, **more} | ({"key": key, "value": value} if key else {})
        return "".join(sorted(name[0] for name in found(client, store, "is seats", filters=given)))

    assert passing("eq", "year", 2024.0) == passing("eq", "final", True) == "r"
    assert passing("gt", "year", 2024) == passing("in", "team", ["ops", 7]) == "s"
    assert passing("ne", "team", "ops") == passing("nin", "team", ["ops"]) == "pr"
    assert passing("lt", "team", 3) == passing("eq", "year", 202) == ""
    assert passing("eq", "5%_/", 'é"\\\0') == passing("eq", "year", 2024) == "r"
    assert passing("eq", "final", 1) == "s"
    either = [
        {"type": "eq", "key": "team", "value": "sales"},
        {"type": "gt", "key": "year", "value": 2025},
    ]
    assert passing("or", filters=either) == "rs"
    both = [{"type": "eq", "key": "team", "value": team} for team in ("ops", "sales")]
    assert (passing("or", filters=both), passing("and", filters=both)) == ("rs", "")
    with pytest.raises(openai.BadRequestError, match="a list as its value"):
        passing("in", "team", "ops")


def test_a_store_and_its_files_can_be_listed_changed_and_deleted(client):
    stores = client.vector_stores
    text = " ".join(f"Sätze {number} 退款." for number in range(400))
    ids = [upload(client, f"{number}.txt", text) for number in range(3)]
    expiry = {"anchor": "last_active_at", "days": 365}
    store = stores.create(file_ids=ids[:2], metadata={"a": "b"}, expires_after=expiry)
    assert store.expires_at == store.last_active_at + 365 * 86_400
    assert stores.update(store.id, name="Named").expires_at >= store.expires_at
    assert stores.update(store.id, expires_after=None).expires_at is None
    sizes = {"max_chunk_size_tokens": 100, "chunk_overlap_tokens": 50}
    small = {"type": "static", "static": sizes}
    file = stores.files.create_and_poll(ids[2], vector_store_id=store.id, chunking_strategy=small)
    assert (file.status, file.progress) == ("completed", 100)
    [listed] = stores.list(limit=1).data
    assert (listed.name, listed.metadata, listed.file_counts.completed) == ("Named", {"a": "b"}, 3)
    assert [each.id for each in stores.files.list(store.id, limit=2, order="asc")] == ids
    assert [each.id for each in stores.files.list(store.id, limit=1, before=ids[0]).data] == [
        ids[1]
    ]
    assert stores.files.content(ids[2], vector_store_id=store.id).data[0].text == text

    stores.files.update(ids[2], vector_store_id=store.id, attributes={"n": 1})
    hits = stores.search(store.id, query="77", filters={"type": "eq", "key": "n", "value": 1}).data
    assert hits and all(len(hit.content[0].text.encode()) <= 400 for hit in hits)
    assert stores.files.delete(ids[2], vector_store_id=store.id).deleted
    client.files.delete(ids[1])
    assert set(found(client, store.id, "77")) == {"0.txt"}
    assert [each.id for each in stores.files.list(store.id, after=ids[1])] == [ids[0]]
    assert stores.delete(store.id).deleted
    with pytest.raises(openai.NotFoundError):
        stores.search(store.id, query="77")
    assert client.files.retrieve(ids[0])


def test_a_file_that_cannot_be_read_says_why(client, engine):
    files = {"scan.pdf": pdf(""), "locked.pdf": pdf("A", encrypted=True), "photo.png": PNG}
    store = store_of(client, files)
    failed = client.vector_stores.files.list(store, filter="failed", order="asc")
    assert [(file.last_error.code, file.last_error.message[25:]) for file in failed] == [
        ("invalid_file", "it has no text, and may be a scan."),
        ("invalid_file", "it is encrypted, and needs a password."),
        ("unsupported_file", "only PDF, Word, HTML and text files can be read."),
    ]
    assert searched(client, engine, store).status == "failed"


def searched(client, engine, store, **options):
    engine.calls("file_search", query="Where are parcels shipped from?")
    engine.says("From Ghent.")
    tool = {"type": "file_search", "vector_store_ids": [store], **options}
    include = ["file_search_call.results"]
    reply = client.responses.create(input="Where from?", tools=[tool], include=include)
    return reply.output[0]


def test_the_model_searches_a_store(client, engine, store):
    call = searched(client, engine, store, max_num_results=1)
    [result] = call.results
    assert (call.type, call.status) == ("file_search_call", "completed")
    assert (result.filename, result.attributes["team"]) == ("shipping.pdf", "ops")
    assert "[Page 2]\nParcels are shipped from Ghent." in result.text
    assert "shipped from Ghent" in engine.prompts[-1]
    others = {"type": "eq", "key": "team", "value": "sales"}
    assert searched(client, engine, store, filters=others).results == []


async def test_openai_agents_gets_a_file_cited_in_this_turn_and_the_next(server, engine):
    store = store_of(server.client, {"shipping.pdf": TEXTS["shipping.pdf"]})
    [file] = server.client.vector_stores.files.list(store)
    tool = agents.FileSearchTool([store], include_search_results=True)
    engine.calls("file_search", query="Where are parcels shipped from?")
    engine.says("From Ghent [S1]. Really [S2].")
    engine.says("It is free [S1].")
    options = {"api_key": "none", "_strict_response_validation": True}
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", **options) as sdk:
        agent = agents.Agent("a", model=agents.OpenAIResponsesModel("scripted", sdk), tools=[tool])
        first = await agents.Runner.run(agent, "Where from?")
        second = agents.Runner.run_streamed(
            agent, [*first.to_input_list(), {"role": "user", "content": "The fee?"}]
        )
        async for _ in second.stream_events():
            pass
    for run, text in [(first, "From Ghent. Really."), (second, "It is free.")]:
        [part] = run.new_items[-1].raw_item.content
        [cited] = part.annotations
        assert (part.text, cited.index) == (text, text.index("."))
        assert (cited.type, cited.file_id, cited.filename) == (
            "file_citation",
            file.id,
            "shipping.pdf",
        )


@pytest.mark.parametrize(
    ("options", "status", "param"),
    [
        ({"vector_store_ids": ["vs_0"]}, 404, "vector_store_ids"),
        ({"vector_store_ids": []}, 400, "vector_store_ids"),
        ({"max_num_results": 51}, 400, "max_num_results"),
        ({"filters": {"type": "like", "key": "a", "value": "b"}}, 400, "filters.type"),
    ],
)
def test_a_tool_that_cannot_be_obeyed_is_refused(server, store, options, status, param):
    tool = {"type": "file_search", "vector_store_ids": [store]} | options
    reply = server.http.post("/v1/responses", json={"input": "Hi", "tools": [tool]})
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, f"tools[0].{param}")


def test_bad_input_is_refused_by_name(server, store):
    at = f"/v1/vector_stores/{store}"
    form = {"content-type": "multipart/form-data; boundary=b"}
    for method, path, sent, said in [
        ("POST", "/v1/files", {"json": {}}, "multipart"),
        ("POST", "/v1/files", {"content": b"nonsense", "headers": form}, "cannot be read"),
        ("POST", "/v1/files", {"files": {"other": b"a"}}, "'file'"),
        ("POST", "/v1/files", {"files": {"file": b"a"}, "data": {"purpose": "fun"}}, "purpose"),
        ("GET", "/v1/files/%00", {}, "No file"),
        ("POST", "/v1/vector_stores", {"json": {"name": "\0"}}, "name"),
        ("POST", "/v1/vector_stores", {"json": {"file_ids": ["file-0"]}}, "No file"),
        ("POST", f"{at}/file_batches", {"json": {}}, "file_ids"),
        ("POST", f"{at}/search", {"json": {"query": " "}}, "queries"),
        ("GET", f"{at}/files?limit=0", {}, "limit"),
    ]:
        reply = server.http.request(method, path, **sent)
        assert reply.status_code in (400, 404) and said in reply.text, (
            path,
            json.loads(reply.text),
        )


def test_common_words_do_not_crowd_out_the_best_chunk(client, monkeypatch):
    monkeypatch.setattr(keywords, "_BUDGET", 40)
    monkeypatch.setattr(keywords, "_CANDIDATES", 10)
    lines = [f"Order {number} was paid. {'. ' * 170}" for number in range(400)]
    late = "Order 7 was paid late."
    file_ids = [upload(client, "orders.txt", "\n\n".join(lines)), upload(client, "late.txt", late)]
    sizes = {"max_chunk_size_tokens": 100, "chunk_overlap_tokens": 0}
    store = client.vector_stores.create().id
    client.vector_stores.file_batches.create_and_poll(
        store, file_ids=file_ids, chunking_strategy={"type": "static", "static": sizes}
    )
    assert found(client, store, "Which order was paid late?")[0] == "late.txt"
    assert len(found(client, store, "order paid")) == 10
    client.vector_stores.files.update(file_ids[1], vector_store_id=store, attributes={"a": 1})
    only_late = {"type": "eq", "key": "a", "value": 1}
    assert found(client, store, "order paid", filters=only_late) == ["late.txt"]
    others_words = " ".join(map(str, range(10, 130)))
    assert found(client, store, f"paid {others_words}", filters=only_late) == ["late.txt"]
