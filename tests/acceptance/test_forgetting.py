"""What is deleted enters no later prompt or cache, and what is not deleted stays cached."""

import openai
import pytest

from orchestrator import Agent
from orchestrator.core.access import Caller
from orchestrator.core.problems import Problem
from orchestrator.log.reader import Reader
from orchestrator.safety import schemas
from orchestrator.testing import Reply
from tests.support.mcp_server import Shop
from tests.support.server import SECRET, wait_until


@pytest.fixture(autouse=True)
def _engine_answers(engine):
    engine.respond(lambda _: Reply("Fine."))


def ask(server, text, **options):
    return server.client.responses.create(input=text, **options).id


def strict(description):
    schema = {"type": "object", "description": description}
    return {"type": "function", "name": "f", "parameters": schema, "strict": True}


def test_deleting_responses_does_not_make_tools_be_listed_again(serve, tools, monkeypatch):
    listings, list_tools = [], Shop.list_tools
    monkeypatch.setattr(Shop, "list_tools", lambda shop: listings.append(1) or list_tools(shop))
    server = serve()
    for _ in range(4):
        ask(server, "Stays", tools=[tools.spec])
        server.client.responses.delete(ask(server, "Goes"))
    assert len(listings) == 1


@pytest.mark.parametrize("elsewhere", [False, True], ids=["here", "on another replica"])
def test_a_deletion_drops_only_its_own_session_and_schemas(serve, database, elsewhere):
    server = serve(database=database)
    cache = server.runtime._launcher.cache
    stays = ask(server, "Stays", tools=[strict("that-stays")])
    root = ask(server, "Goes", tools=[strict("that-goes")])
    tip = ask(server, "And so does this", previous_response_id=root)
    assert cache.get(tip)
    (serve(database=database) if elsewhere else server).client.responses.delete(root)
    wait_until(lambda: not cache.get(tip))
    wait_until(lambda: b"that-goes" not in b"".join(schemas._cache._entries))
    assert cache.get(stays) and b"that-stays" in b"".join(schemas._cache._entries)


@pytest.mark.parametrize("keep_unstored", [False, True])
def test_a_deleted_member_is_in_no_prompt_that_continues_a_later_one(serve, engine, keep_unstored):
    server = serve(keep_unstored=keep_unstored)
    conversation = server.client.conversations.create().id
    deleted = ask(server, "a-secret", conversation=conversation)
    later = ask(server, "a-question", conversation=conversation)
    server.client.responses.delete(deleted)
    ask(server, "More", previous_response_id=later)
    assert "a-question" in engine.prompts[-1] and "a-secret" not in engine.prompts[-1]


def delete_after_the_next_read(server, response_id):
    reader = server.services.reader
    load_portions = reader.load_portions

    async def overtaken(ids, **_):
        reader.load_portions = load_portions
        loaded = await reader.load_many(ids)
        await server.runtime.delete(response_id, Caller())
        yield loaded

    reader.load_portions = overtaken


def test_a_session_that_is_deleted_while_it_is_read_is_neither_used_nor_cached(serve, engine):
    first = ask(serve(), "a-secret")
    server = serve()
    delete_after_the_next_read(server, first)
    with pytest.raises(openai.BadRequestError, match="No stored response"):
        ask(server, "More", previous_response_id=first)
    assert len(engine.prompts) == 1 and server.runtime._launcher.cache.get(first) is None


def test_a_member_that_is_deleted_while_its_conversation_is_read_is_left_out(serve, engine):
    server = serve()
    conversation = server.client.conversations.create().id
    delete_after = ask(serve(), "a-secret", conversation=conversation)
    delete_after_the_next_read(server, delete_after)
    ask(server, "More", conversation=conversation)
    assert "a-secret" not in engine.prompts[-1]


@pytest.mark.parametrize("earlier_turns", [0, 2])
def test_a_remembered_member_that_is_deleted_just_after_the_check_is_left_out(
    serve, engine, earlier_turns
):
    server = serve()
    conversation = server.client.conversations.create().id
    for text in [*["Hello"] * earlier_turns, "a-secret"]:
        last = ask(server, text, conversation=conversation)
    reader = server.services.reader
    has_erasure = reader.has_erasure

    async def overtaken(root):
        reader.has_erasure = has_erasure
        found = await has_erasure(root)
        await server.runtime.delete(last, Caller())
        return found

    reader.has_erasure = overtaken
    ask(server, "More", conversation=conversation)
    assert "a-secret" not in engine.prompts[-1]


def test_a_schema_goes_with_its_response_though_it_was_checked_again_since(serve):
    server, tools = serve(), [strict("checked-twice")]
    response = ask(server, "Goes", tools=tools)
    server.client.responses.input_tokens.count(input="Goes", tools=tools)
    server.client.responses.delete(response)
    assert b"checked-twice" not in b"".join(schemas._cache._entries)


def test_a_deleted_conversation_without_responses_is_in_no_replicas_memory(serve):
    server, other = serve(), serve()
    items = [{"role": "user", "content": "a-secret"}]
    conversation = server.client.conversations.create(items=items).id
    assert other.client.conversations.items.list(conversation).data
    server.client.conversations.delete(conversation)
    assert other.runtime._launcher.cache.get(conversation) is None


async def test_an_agents_turn_asks_once_whether_its_session_is_erased(
    serve, engine, sqlite_database, monkeypatch
):
    elsewhere = serve()
    asked = []
    has_erasure = Reader.has_erasure
    monkeypatch.setattr(
        Reader, "has_erasure", lambda self, root: asked.append(root) or has_erasure(self, root)
    )
    async with Agent(engine.url, database=sqlite_database, secret=SECRET) as agent:
        first = await agent.run("a-secret")
        second = await agent.run("More", session=first.id)
        assert asked == [first.id]
        elsewhere.client.responses.delete(first.id)
        with pytest.raises(Problem, match="erased"):
            await agent.run("And more", session=second.id)
