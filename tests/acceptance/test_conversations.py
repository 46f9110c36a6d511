import re
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.conversations import ConversationItem
from pydantic import TypeAdapter

from orchestrator.log.reader import Reader
from tests.support.server import wait_until
from tests.support.wire import prompt


def said(text):
    return {"type": "message", "role": "user", "content": text}


def texts(client, conversation):
    items = client.conversations.items.list(conversation, order="asc", limit=2)
    return [item.content[0].text for item in items]


def test_responses_read_a_conversation_and_add_to_it(client, engine):
    made = client.conversations.create(items=[said("first")], metadata={"topic": "a"})
    engine.says("third")
    response = client.responses.create(input="second", conversation={"id": made.id})
    [added] = client.conversations.items.create(made.id, items=[said("fourth")]).data
    assert response.conversation.id == made.id
    assert texts(client, made.id) == ["first", "second", "third", "fourth"]
    assert client.conversations.items.retrieve(added.id, conversation_id=made.id) == added
    assert client.conversations.update(made.id, metadata={"b": "c"}).metadata == {"b": "c"}

    client.conversations.items.delete(response.output[0].id, conversation_id=made.id)
    engine.says("Hm.")
    client.responses.create(input="fifth", conversation=made.id)
    seen = prompt(engine)
    assert seen.index("first") < seen.index("second") < seen.index("fourth") < seen.index("fifth")
    assert "third" not in seen


def test_two_responses_at_once_on_two_replicas_lose_nothing(database, serve, engine):
    clients = [serve(database=database).client for _ in range(2)]
    conversation, hold = clients[0].conversations.create().id, threading.Event()
    with ThreadPoolExecutor(6) as threads:
        for n in range(6):
            engine.says("answer", hold=hold)
            threads.submit(clients[n % 2].responses.create, input=str(n), conversation=conversation)
        wait_until(lambda: len(engine.requests) == 6)
        hold.set()
    items = texts(clients[1], conversation)
    assert (sorted(items[::2]), items[1::2]) == (list("012345"), ["answer"] * 6)


def test_a_conversation_can_be_made_with_no_body(server):
    assert server.http.post("/v1/conversations").json()["metadata"] == {}


def test_a_request_that_was_an_error_adds_nothing(client, engine):
    conversation = client.conversations.create().id
    engine.fails(400)
    with pytest.raises(openai.BadRequestError):
        client.responses.create(input="again", conversation=conversation)
    engine.says("Hi.")
    client.responses.create(input="again", conversation=conversation)
    assert texts(client, conversation) == ["again", "Hi."] and prompt(engine).count("again") == 1


def test_deleting_a_conversation_erases_it_and_its_responses(server, client, engine):
    conversation = client.conversations.create(items=[said("private")]).id
    engine.says("private")
    response = client.responses.create(input="private", conversation=conversation)
    assert client.conversations.delete(conversation).deleted
    assert "private" not in repr(server.events(conversation) + server.events(response.id))
    for use in (
        lambda: client.conversations.retrieve(conversation),
        lambda: client.responses.retrieve(response.id),
        lambda: client.responses.create(input="Hi", conversation=conversation),
    ):
        with pytest.raises(openai.NotFoundError):
            use()


def test_an_item_that_was_deleted_can_be_added_again(client, engine):
    conversation = client.conversations.create(items=[said("first"), said("second")]).id
    item = client.conversations.items.list(conversation, order="asc").data[0]
    client.conversations.items.delete(item.id, conversation_id=conversation)
    client.conversations.items.create(conversation, items=[item.to_dict()])
    assert texts(client, conversation) == ["second", "first"]
    engine.says("Hi.")
    client.responses.create(input="third", conversation=conversation)
    assert prompt(engine).count("first") == 1


def test_paging_skips_nothing_between_two_items_with_one_id(client):
    items = [said(str(n)) | {"id": key} for n, key in enumerate("abcbde")]
    assert texts(client, client.conversations.create(items=items).id) == list("012345")


def test_items_sent_with_few_fields_are_listed_with_all_that_the_sdk_requires(client):
    items = [
        {"type": "tool_search_call", "call_id": "s", "arguments": {}},
        {"type": "tool_search_output", "call_id": "s", "tools": []},
        {"type": "additional_tools", "tools": []},
    ]
    listed = client.conversations.items.list(client.conversations.create(items=items).id).data
    read = [TypeAdapter(ConversationItem).validate_python(item.to_dict()) for item in listed]
    assert [item.type for item in reversed(read)] == [item["type"] for item in items]


def test_a_response_erased_on_one_replica_leaves_the_conversation_on_another(
    database, serve, engine
):
    one, other = (serve(database=database).client for _ in range(2))
    conversation = one.conversations.create().id
    for _ in range(3):
        engine.says("Noted.")
    first = one.responses.create(input="private", conversation=conversation)
    one.responses.create(input="kept", conversation=conversation)
    other.responses.delete(first.id)
    one.responses.create(input="next", conversation=conversation)
    assert "kept" in prompt(engine) and "private" not in prompt(engine)


def test_a_turn_does_not_read_back_the_turns_that_this_server_ran(server, engine, monkeypatch):
    loaded = []
    load_portions = Reader.load_portions

    def noting(self, response_ids, **options):
        loaded.extend(response_ids if options.get("only_items") else [])
        return load_portions(self, response_ids, **options)

    monkeypatch.setattr(Reader, "load_portions", noting)
    made = server.client.conversations.create().id
    for turn in range(4):
        engine.says(f"answer {turn}")
        server.client.responses.create(input=f"question {turn}", conversation=made)
    assert loaded == []
    assert re.findall(r"answer \d", prompt(engine)) == ["answer 0", "answer 1", "answer 2"]


@pytest.mark.parametrize("earlier_turns", [0, 2])
def test_a_last_turn_that_another_replica_erased_is_not_in_the_next(
    postgres_database, serve, engine, earlier_turns
):
    here = serve(database=postgres_database).client
    there = serve(database=postgres_database).client
    made = here.conversations.create().id
    for text in [*["kept"] * earlier_turns, "regretted"]:
        engine.says("Noted.")
        last = here.responses.create(input=text, conversation=made)
    there.responses.delete(last.id)
    engine.says("Noted.")
    here.responses.create(input="And now?", conversation=made)
    assert re.findall("kept|regretted", prompt(engine)) == ["kept"] * earlier_turns
