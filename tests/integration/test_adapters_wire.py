"""The adapters against what real engines sent, and against servers that misbehave."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from orchestrator.core.events import Usage
from orchestrator.engine import ChatRequest, EngineError, ModelCard, RawRequest
from orchestrator_adapters import connect
from tests.support.streams import calls_of, closing, cut_at_random, drain, said, transcribe

CAPTURES = Path(__file__).parents[1] / "cases/engine-captures"
COMMON = {"model": "granite-4.0-350m", "request_id": "0" * 32, "max_tokens": 9}
RAW, CHAT = RawRequest(**COMMON, prompt="Hi"), ChatRequest(**COMMON, messages=[])
FINISHED = b'data: {"choices": [{"text": "Hi", "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'


def asked(case):
    return json.loads((CAPTURES / f"{case}.request.json").read_bytes())


def answered(case):
    head, _, body = (CAPTURES / f"{case}.response.txt").read_bytes().partition(b"\n\n")
    return int(head.split()[1]), body


def generations():
    for path in sorted(CAPTURES.glob("*/*.request.json")):
        case = f"{path.parent.name}/{path.name.removesuffix('.request.json')}"
        # We always stream, and never use llama.cpp's native route.
        if asked(case)["path"].endswith("/completions") and asked(case)["body"].get("stream"):
            yield case


@asynccontextmanager
async def serving(handler, folder="vllm", pages=(), **options):
    """An engine whose generations go to `handler`. Its other routes answer as captured."""
    cases = [
        f"{folder}/{n}" for n in ("models", "props", "health", "tokenize", "detokenize", *pages)
    ]
    routes = {asked(case)["path"]: answered(case) for case in cases}

    async def route(request):
        await request.read()
        if request.path not in routes:
            return await handler(request)
        status, body = routes[request.path]
        return web.Response(status=status, body=body)

    async with (
        RawTestServer(route) as server,
        closing(await connect(str(server.make_url("/")), **options)) as engine,
    ):
        yield engine


def plain_reading(body):
    """Text, calls, finish reason and usage, by the slowest and most obvious method."""
    events = [json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: {")]
    choices = [choice for event in events for choice in event["choices"]]
    text = "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices)
    calls = {}
    for choice in choices:
        for call in choice.get("delta", {}).get("tool_calls", []):
            name, arguments = calls.get(call["index"], ("", ""))
            part = call["function"]
            calls[call["index"]] = (
                name + (part.get("name") or ""),
                arguments + part.get("arguments", ""),
            )
    counts = events[-1]["usage"]
    cached = counts.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    usage = Usage(counts["prompt_tokens"], counts["completion_tokens"], cached)
    return text, list(calls.values()), choices[-1]["finish_reason"], usage


@pytest.mark.parametrize("case", list(generations()))
async def test_a_captured_generation_is_read_however_it_is_cut(case):
    status, body = answered(case)
    raw = "prompt" in asked(case)["body"]

    async def replay(request):
        return web.Response(status=status, body=body)

    async with serving(replay, case.split("/")[0]) as engine:
        if status != 200:
            with pytest.raises(EngineError) as caught:
                await engine.generate(RAW if raw else CHAT)
            codes = {"overflow": "context_length_exceeded", "model": "model_not_found"}
            expected = codes.get(case.rpartition("-")[2], "invalid_value")
            assert (caught.value.status, caught.value.code) == (status, expected)
            return
        readings = [await drain(await engine.generate(RAW if raw else CHAT))]
    readings += [transcribe(cut_at_random(body, seed), raw) for seed in range(20)]
    for output, ending in readings:
        text = said(output, "raw" if raw else "text")
        assert (text, calls_of(output), ending.reported, ending.usage) == plain_reading(body)
        assert ending.finish == ("length" if ending.reported == "length" else "stop")


@pytest.mark.parametrize(
    ("folder", "kind", "images"), [("vllm", "vllm", None), ("llama.cpp", "llamacpp", False)]
)
async def test_a_captured_engine_is_recognised(folder, kind, images):
    async with serving(None, folder) as engine:
        assert (engine.kind, await engine.healthy()) == (kind, True)
        assert await engine.models() == [ModelCard("granite-4.0-350m", 2048, images=images)]
        assert await engine.detokenize("", [13347, 220, 100270]) == "Hi <tool_call>"


async def test_captured_renderings_are_read():
    async with serving(None, "vllm", ["tokenize-chat"]) as engine:
        assert await engine.render(CHAT) == json.loads(answered("vllm/tokenize-chat")[1])["tokens"]
    async with serving(None, "llama.cpp", ["render"]) as engine:
        assert (await engine.render(CHAT)).startswith("<|start_of_role|>system")
        assert (await engine.chat_template())[1]["bos_token"] == "<|end_of_text|>"


async def test_a_connection_is_reused_even_if_the_body_ends_after_the_last_event():
    peers, read = [], asyncio.Event()

    async def late_end(request):
        peers.append(request.transport.get_extra_info("peername"))
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(FINISHED)
        await read.wait()
        return response

    async with serving(late_end) as engine:
        for _ in range(2):
            await drain(await engine.generate(RAW))
            read.set()
            await asyncio.sleep(0.05)
    assert peers[0] == peers[1]


@pytest.mark.parametrize("drops", [1, 2])
async def test_a_request_that_got_no_bytes_is_sent_once_more(drops):
    seen = []

    async def flaky(request):
        seen.append(await request.read())
        if len(seen) <= drops:
            request.transport.close()
        return web.Response(body=FINISHED)

    async with serving(flaky) as engine:
        if drops == 1:
            assert (await drain(await engine.generate(RAW)))[1].finish == "stop"
        else:
            with pytest.raises(EngineError, match="Cannot reach"):
                await engine.generate(RAW)
    assert seen == [seen[0]] * 2


async def test_an_engine_that_never_answers_times_out():
    async def mute(request):
        await asyncio.Event().wait()

    async with serving(mute, timeout=0.5) as engine:
        with pytest.raises(EngineError) as caught:
            await engine.generate(RAW)
    assert (caught.value.status, caught.value.code) == (504, "engine_timeout")


async def test_a_proxys_page_is_cut_short_and_its_retry_after_kept():
    async def proxy(request):
        return web.Response(status=429, text="<p>Wait" * 99999, headers={"Retry-After": "7"})

    async with serving(proxy) as engine:
        with pytest.raises(EngineError) as caught:
            await engine.generate(RAW)
    assert caught.value.retry_after == 7 and len(caught.value.message) < 1100


async def test_a_redirect_is_not_followed():
    paths = []

    async def moved(request):
        paths.append(request.path)
        return web.Response(status=307, headers={"Location": "/elsewhere"})

    async with serving(moved) as engine:
        with pytest.raises(EngineError, match="307"):
            await engine.generate(RAW)
    assert paths == ["/v1/completions"]
