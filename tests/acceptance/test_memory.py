"""Whatever it is sent, a server process at default settings stays under 1 GB.

The process is capped, so it would fail to allocate. Requests are held at the engine until each of
them has arrived there or been answered.
"""

import asyncio
import json
import resource
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import pytest

from orchestrator.testing import CHATML
from tests.support.processes import ServerProcess
from tests.support.sink_engine import SinkEngine, writing

pytestmark = pytest.mark.anyio
opt_in = pytest.mark.opt_in

MB = 1_000_000
CAP = 1000 * MB
FULL = 32 * 1024 * 1024 - 1000
EMOJI = "\N{GRINNING FACE}"


@pytest.fixture
def capped(tmp_path_factory):
    """A process for each test: the cap also counts heap that an earlier test gave back."""
    if not hasattr(resource, "prlimit"):
        pytest.skip("Only Linux can cap another process's memory.")
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    folder = tmp_path_factory.mktemp("memory")
    with SinkEngine() as engine:
        settings = {"engine": engine.url, "chat_template": CHATML}
        with ServerProcess(folder / "log", database=f"sqlite:///{folder}/db", **settings) as server:
            server.ready().engine = engine
            yield server


def bytes_in(process, field):
    return int((process / "status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


@pytest.fixture
async def site(capped):
    process = Path(f"/proc/{capped.process.pid}")
    resource.prlimit(capped.process.pid, resource.RLIMIT_DATA, (CAP, 2 * CAP))
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(capped.url, connector=connector) as http:
        site = Site(http, capped.engine)
        yield site
        capped.engine.gate.set()
        await site.until_nothing_is_held()
    peak = bytes_in(process, "VmHWM")
    print(f"peak {peak // MB} MB")
    assert peak < CAP
    assert "MemoryError" not in capped.log.read_text()


class Site:
    def __init__(self, http, engine):
        self.http = http
        self.engine = engine

    async def ask(self, path, body=None):
        """The status of a reply, read to its end. A stream that fails counts as a 500."""
        data = body and chunks(body)
        async with self.http.request("POST" if body else "GET", path, data=data) as reply:
            failed = False
            async for chunk in reply.content.iter_any():
                failed |= b'"status":"failed"' in chunk or b"event: error" in chunk
            return 500 if failed else reply.status

    async def made(self, path="/v1/responses", **fields):
        async with self.http.post(path, data=chunks(encoded(**fields))) as reply:
            assert reply.status == 200, await reply.text()
            return await reply.json()

    async def together(self, asks):
        self.engine.gate.clear()
        tasks = [asyncio.ensure_future(ask) for ask in asks]
        async with asyncio.timeout(150):
            while self.engine.waiting + sum(task.done() for task in tasks) < len(tasks):
                await asyncio.sleep(0.02)
            self.engine.gate.set()
            statuses = Counter(await asyncio.gather(*tasks))
        print(dict(statuses), end=" ")
        return statuses

    async def flood(self, count, path, body=None):
        """Return how many succeeded. Some must, and the others must be told to try again."""
        statuses = await self.together(self.ask(path, body) for _ in range(count))
        assert statuses.keys() <= {200, 429} and statuses[200], statuses
        return statuses[200]

    @asynccontextmanager
    async def unread(self, count, path):
        """Replies that their clients do not take."""
        replies = await asyncio.gather(*(self.http.get(path) for _ in range(count)))
        statuses = Counter(reply.status for reply in replies)
        print(dict(statuses), end=" ")
        assert statuses.keys() <= {200, 429} and statuses[200], statuses
        yield
        for reply in replies:
            reply.close()

    async def until_nothing_is_held(self):
        async with asyncio.timeout(20):
            while True:
                async with self.http.get("/metrics") as reply:
                    if "\norchestrator_held_bytes 0.0" in await reply.text():
                        return
                await asyncio.sleep(0.05)


def encoded(**fields):
    return json.dumps(fields, ensure_ascii=False).encode()


async def chunks(body):
    for start in range(0, len(body), 256 * 1024):
        yield body[start : start + 256 * 1024]


def on(api, text):
    """The path and the body of a request that says `text`."""
    if api.startswith("responses"):
        return f"/v1/{api}", encoded(input=text)
    return f"/v1/{api}", encoded(messages=[{"role": "user", "content": text}], max_tokens=10)


def image(size):
    part = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * size}
    return [{"role": "user", "content": [part]}]


async def chain(site, turns, **fields):
    last = None
    for _ in range(turns):
        last = (await site.made(previous_response_id=last, **fields))["id"]
    return last


@pytest.mark.parametrize(
    "api", ["responses", *(pytest.param(a, marks=opt_in) for a in ("chat/completions", "messages"))]
)
async def test_requests_with_one_wide_character_each(site, api):
    assert await site.flood(41, *on(api, "x" * 4 * MB + EMOJI)) >= 5


@pytest.mark.parametrize(
    "api", ["responses/input_tokens", pytest.param("messages/count_tokens", marks=opt_in)]
)
async def test_counting_the_tokens_of_large_prompts(site, api):
    await site.flood(5, *on(api, "word " * 6 * MB))


@pytest.mark.parametrize("size", [MB, pytest.param(5 * MB, marks=opt_in)])
async def test_follow_ups_share_a_history_of_images(site, size):
    last = await chain(site, 20, input=image(size))
    body = encoded(input="And?", previous_response_id=last)
    assert await site.flood(16, "/v1/responses", body) == 16


@pytest.mark.parametrize(
    ("tokens", "fields"),
    [
        (500, {"stream": True}),
        pytest.param(8000, {"stream": True}, marks=opt_in),
        pytest.param(8000, {"max_output_tokens": 8001}, marks=opt_in),
    ],
)
async def test_long_answers_with_log_probabilities(site, tokens, fields):
    body = encoded(input=writing(tokens), top_logprobs=20, **fields)
    assert await site.flood(16, "/v1/responses", body) >= 12


async def test_an_ancestors_instructions_are_not_held_against_a_turn(site):
    last = await chain(site, 150, input="Go on.", instructions="Be brief. " * 10_000)
    body = encoded(input="And?", instructions="Be brief. " * 10_000, previous_response_id=last)
    assert await site.flood(40, "/v1/responses", body) == 40


async def test_200_coding_agents_at_once_all_run(site):
    prose = "The harbour opens at six — “the ferry” leaves when the tide allows. "
    schema = {"type": "object", "properties": {"path": {"type": "string", "description": prose}}}
    tools = [{"type": "function", "name": f"f{n}", "parameters": schema} for n in range(30)]
    items = [{"role": "developer", "content": prose * 500 + EMOJI}]
    for n in range(100):
        items += [
            {"role": "user", "content": prose},
            {"type": "function_call", "call_id": f"c{n}", "name": "f1", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{n}", "output": "A line.\n" * 250},
        ]
    body = encoded(input=items, tools=tools, store=False, stream=True)
    assert await site.flood(200, "/v1/responses", body) == 200


@opt_in
async def test_thousands_of_small_streams_all_run(site):
    body = encoded(input=writing(200), stream=True, max_output_tokens=32_000)
    assert await site.flood(2000, "/v1/responses", body) == 2000


def calling(arguments):
    return [{"type": "function_call", "call_id": "c", "name": "f", "arguments": arguments}]


LARGEST = {
    "wide": lambda: {"input": "x" * FULL + EMOJI},
    "plain": lambda: {"input": "x" * FULL},
    "image": lambda: {"input": image(FULL)},
    "echoed": lambda: {"input": "Hi", "instructions": "x" * FULL + EMOJI, "stream": True},
    "control tokens": lambda: {"input": "<|x|>" * (FULL // 50) + "x" * (FULL // 10 * 9) + EMOJI},
    "tags": lambda: {"input": "<a>" * (FULL // 3)},
    "items": lambda: {"input": [{"role": "user", "content": "x" * 1600 + EMOJI}] * 20_000},
}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[opt_in] * (kind != "wide")) for kind in LARGEST]
)
async def test_the_largest_request_runs_beside_a_small_one(site, kind):
    small = site.ask("/v1/responses", encoded(input="Hi"))
    large = site.ask("/v1/responses", encoded(**LARGEST[kind]()))
    assert await site.together([small, large]) == {200: 2}


async def test_a_request_that_could_never_fit_is_told_so(site):
    arguments = '{"a":[' + "[]," * 10 * MB + "[]]}"
    body = chunks(encoded(input=calling(arguments)))
    async with site.http.post("/v1/responses", data=body) as reply:
        assert reply.status == 413
        assert "max_held_bytes" in (await reply.json())["error"]["message"]


READS = [
    "responses/{}?stream=true",
    "responses/{}",
    "responses/{}/input_items",
    "responses?limit=100",
    *("audit/sessions/{}" + end for end in ("", "/prompt", "/replay", "/export", "/verify")),
    "audit/sessions/{}/replay?stream=true",
]


@pytest.mark.parametrize("path", [READS[0], *(pytest.param(p, marks=opt_in) for p in READS[1:])])
async def test_reading_a_large_response_and_not_taking_it(site, path):
    text = "x" * 8 * MB + EMOJI
    made = await site.made(input=text, instructions=text)
    async with site.unread(30, "/v1/" + path.format(made["id"])):
        pass


@opt_in
@pytest.mark.parametrize("way", ["conversation", "reference"])
async def test_small_requests_that_name_much(site, way):
    items = [{"role": "user", "content": "x" * 12 * MB + EMOJI}]
    conversation = (await site.made("/v1/conversations", items=items))["id"]
    fields = {"input": "Hi", "conversation": conversation}
    if way == "reference":
        async with site.http.get(f"/v1/conversations/{conversation}/items") as reply:
            fields = {"input": [{"id": (await reply.json())["first_id"]}]}
    await site.flood(30, "/v1/responses", encoded(**fields))


@opt_in
async def test_large_frames_on_many_sockets(site):
    frame = encoded(type="response.create", input="Hi", instructions="x" * 8 * MB + EMOJI).decode()

    async def converse():
        try:
            async with site.http.ws_connect("/v1/responses", max_msg_size=0) as socket:
                await socket.send_str(frame)
                async for message in socket:
                    if message.data.startswith('{"type":"response.completed"'):
                        return 200
                    if message.data.startswith('{"type":"error"'):
                        return message.json()["status"]
                return 429 if socket.close_code in (1006, 1013) else 500
        except aiohttp.WSServerHandshakeError as refusal:
            return refusal.status
        except ConnectionError:  # it was closed in mid-frame
            return 429

    statuses = await site.together(converse() for _ in range(30))
    assert statuses.keys() <= {200, 429} and statuses[200], statuses


@opt_in
async def test_memory_that_small_requests_freed_serves_large_ones(site, capped):
    # The cap also counts holes in the heap whose pages were given back. The peak does not.
    resource.prlimit(capped.process.pid, resource.RLIMIT_DATA, (2 * CAP, 2 * CAP))
    await site.flood(400, *on("responses", "x" * 300_000))
    await site.until_nothing_is_held()
    await site.flood(3, *on("responses", "x" * FULL + EMOJI))
