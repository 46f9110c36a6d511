"""One more turn of a session, by the number of turns before it."""

import json

from benchmarks.wide.case import asking, case, prose, user


def question(turn):
    return prose(300) + asking(20, f"turn={turn}")


async def after_turns(take_turn, size):
    """`take_turn` gets the turn's number, against which the engine checks the prompt."""
    taken = 0

    async def run():
        nonlocal taken
        taken += 1
        await take_turn(taken)

    for _ in range(size):
        await run()
    return run


@case("Chained turn", 30, "earlier turn", repeats=7)
async def chained(site, size, **fields):
    async def take_turn(turn):
        response = await site.respond(input=question(turn), **fields)
        fields["previous_response_id"] = response["id"]

    return await after_turns(take_turn, size)


@case("Conversation turn", 30, "earlier turn", repeats=7)
async def conversation(site, size):
    made = json.loads(await site.post("conversations"))["id"]
    return await after_turns(
        lambda turn: site.respond(input=question(turn), conversation=made), size
    )


@case("Chained turn on a WebSocket", 30, "earlier turn", repeats=7)
async def on_a_websocket(site, size):
    connection = await site.exits.enter_async_context(
        site.http.ws_connect(f"{site.url}/v1/responses")
    )
    fields = {"type": "response.create"}

    async def take_turn(turn):
        await connection.send_json(fields | {"input": question(turn)})
        while '"response.completed"' not in (frame := await connection.receive_str()):
            assert '"type":"error"' not in frame and "WRONG" not in frame, frame
        fields["previous_response_id"] = json.loads(frame)["response"]["id"]

    return await after_turns(take_turn, size)


def resending(path, **fields):
    """A client that sends its whole history each time."""

    async def prepare(site, size):
        history = []
        for _ in range(size):
            history += [user(prose(300)), {"role": "assistant", "content": prose(600)}]

        async def run():
            history.append(user(prose(300) + asking(20)))
            key = "input" if path == "responses" else "messages"
            reply = json.loads(await site.post(path, **{key: history}, **fields))
            if path == "responses":
                history.extend(reply["output"])
            elif path == "messages":
                history.append({"role": "assistant", "content": reply["content"]})
            else:
                history.append(reply["choices"][0]["message"])
            assert "Answer:" in str(history[-1])

        return run

    return prepare


case("Resent history, Responses", 100, "earlier turn")(resending("responses"))
case("Resent history, Chat Completions", 100, "earlier turn")(resending("chat/completions"))
case("Resent history, Messages", 100, "earlier turn")(resending("messages", max_tokens=99))
case("Resent history, routed", 100, "earlier turn")(resending("responses", model="gpt-5"))
case("Resent history, guarded", 100, "earlier turn", server="controlled")(
    resending("chat/completions")
)
case("Resent history, served agent", 15, "earlier turn", server="agents")(
    resending("chat/completions", model="helper")
)


@case("Resent history with calls, unstored", 100, "earlier turn")
async def coding_agent(site, size):
    """As Codex sends it, with 40 KB of instructions and tools."""
    fields = {f"field_{n}": {"type": "string", "description": prose(70)} for n in range(4)}
    schema = {"type": "object", "properties": fields}
    tools = [
        {"type": "function", "name": f"tool_{n}", "description": prose(140), "parameters": schema}
        for n in range(30)
    ]
    items = [{"role": "developer", "content": prose(20_000)}]
    for n in range(size):
        thought = [{"type": "reasoning_text", "text": prose(140)}]
        arguments = json.dumps({"field_1": f"ls {n}"})
        items += [
            user([{"type": "input_text", "text": prose(70)}]),
            {"type": "reasoning", "summary": [], "content": thought},
            {"type": "function_call", "call_id": f"c{n}", "name": "tool_1", "arguments": arguments},
            {"type": "function_call_output", "call_id": f"c{n}", "output": prose(560)},
        ]
    return lambda: site.respond(input=[*items, user(asking(20))], tools=tools, store=False)


@case("Compaction", 100, "earlier turn")
async def compaction(site, size):
    async def run():
        roles = ["user", "assistant"] * size
        history = [{"role": role, "content": prose(450)} for role in roles]
        response = await site.respond(
            input=[*history, user(asking(20))],
            context_management=[{"type": "compaction", "compact_threshold": 2000}],
        )
        assert response["output"][0]["type"] == "compaction"

    return run
