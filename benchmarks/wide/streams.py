"""One reply, by each way of getting it."""

import asyncio
import json

from benchmarks.wide.case import asking, case, prose, user

DELTA = b"event: response.output_text.delta"


@case("Plain request", 2, "KB", repeats=20)
async def plain(site, size):
    return lambda: site.respond(input=prose(size * 1000) + asking(20))


def streaming(**fields):
    async def prepare(site, size):
        async def run():
            data = await site.post("responses", input=asking(size), stream=True, **fields)
            assert data.count(DELTA) == size

        return run

    return prepare


case("Responses stream", 1000, "token", repeats=10)(streaming())
case("Unstored stream", 1000, "token", repeats=10)(streaming(store=False))
case("Background stream", 1000, "token", repeats=10)(streaming(background=True))
case("Stream on SQLite", 1000, "token", repeats=10, server="sqlite")(streaming())


@case("Chat Completions stream", 1000, "token", repeats=10)
async def chat(site, size):
    async def run():
        data = await site.post("chat/completions", messages=[user(asking(size))], stream=True)
        assert data.count(b'"content":') >= size and data.endswith(b"[DONE]\n\n")

    return run


@case("Messages stream", 1000, "token", repeats=10)
async def messages(site, size):
    async def run():
        said = [user(asking(size))]
        data = await site.post("messages", messages=said, max_tokens=size + 1, stream=True)
        assert data.count(b'"text_delta"') == size

    return run


@case("WebSocket stream", 1000, "token")
async def websocket(site, size):
    async def run():
        async with site.http.ws_connect(f"{site.url}/v1/responses") as connection:
            await connection.send_json({"type": "response.create", "input": asking(size)})
            frames = 0
            while '"response.completed"' not in await connection.receive_str():
                frames += 1
        assert frames > size

    return run


@case("Resumed stream", 1000, "token", repeats=10)
async def resumed(site, size):
    stored = await site.respond(input=asking(size))

    async def run():
        data = await site.get(f"responses/{stored['id']}?stream=true&starting_after=2")
        assert data.count(DELTA) == size

    return run


@case("Open streams, 30 tokens at 10 a second", 100, "stream", repeats=1)
async def open_streams(site, size):
    async def one(index):
        await asyncio.sleep(index / size)
        data = await site.post("responses", input=asking(30, "rate=10"), stream=True)
        assert data.count(DELTA) == 30

    return lambda: asyncio.gather(*map(one, range(size)))


@case("Choices, with `n`", 1, "choice", repeats=5)
async def choices(site, size):
    async def run():
        said = [user(prose(4000) + asking(100))]
        reply = json.loads(await site.post("chat/completions", messages=said, n=size))
        assert len(reply["choices"]) == size

    return run


@case("Passthrough embeddings", 100, "text", repeats=10)
async def embeddings(site, size):
    async def run():
        texts = [prose(500) for _ in range(size)]
        assert b'"embedding"' in await site.post("embeddings", model="scripted", input=texts)
        assert site.engine.passed.pop()["input"] == texts

    return run


@case("Passthrough completions stream", 1000, "token", repeats=10)
async def completions(site, size):
    async def run():
        data = await site.post("completions", model="bench", prompt=asking(size), stream=True)
        assert data.count(b'"text":') >= size

    return run
