"""Connecting over gRPC: what is detected, what is trusted, and how each fault is named."""

import asyncio
import json
import subprocess
import sys
import threading
import zipfile
from contextlib import AsyncExitStack

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestrator_adapters
from orchestrator import Agent
from orchestrator.concurrency.tasks import open_tasks
from orchestrator.core.problems import Problem
from orchestrator.engine import EngineError, RawRequest
from orchestrator.prompting.vocabulary import load_vocabulary
from orchestrator_adapters import Extras, connect
from orchestrator_adapters.grpc import bundle, channel
from orchestrator_adapters.grpc.detokenizer import Detokenizer
from tests.support.grpc_engine import (
    FILES,
    KINDS,
    TOKENIZER,
    GrpcDouble,
    ids_of,
    text_of,
    write_files,
    zipped,
)
from tests.support.hosted import AUTHORITY, NAME, resolve_to_loopback, tunnelling

REQUEST = RawRequest(model="scripted", request_id="0" * 32, max_tokens=10_000, prompt="Hi")


@pytest.fixture
async def reach():
    async with AsyncExitStack() as engines, open_tasks() as tasks:

        async def reach(url, **options):
            engine = await connect(url, tasks=tasks, **options)
            engines.push_async_callback(engine.close)
            return engine

        yield reach


@pytest.fixture
def double():
    with GrpcDouble("vllm", context=100_000) as double:
        yield double


@pytest.fixture
def ca_file(tmp_path):
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    return tmp_path / "ca.pem"


async def drain(stream):
    texts = []
    while stream.ending is None:
        texts += [text for part in await stream.read() for text in part.texts]
    stream.close()
    return "".join(texts), stream.ending


@pytest.mark.parametrize("kind", KINDS)
async def test_the_kind_context_and_health_are_found(reach, tmp_path, kind):
    with GrpcDouble(kind, write_files(tmp_path), context=2048) as double:
        engine = await reach(double.url)
        [card] = await engine.models()
        assert (engine.kind, card.context_length, await engine.healthy()) == (kind, 2048, True)
        double.serving = False
        assert not await engine.healthy()
        assert double.deep_checks == (0 if kind == "sglang" else 2)


@pytest.mark.parametrize(
    ("status", "said", "code", "retried"),
    [
        ("INVALID_ARGUMENT", "Bad schema", "invalid_value", False),
        ("FAILED_PRECONDITION", "could not continue under its constraint", "invalid_value", False),
        ("UNAVAILABLE", "The request queue is full.", "engine_overloaded", True),
        ("RESOURCE_EXHAUSTED", "No room", "engine_overloaded", True),
        ("UNAVAILABLE", "Shutting down", "engine_unavailable", True),
        ("DEADLINE_EXCEEDED", "Too slow", "engine_timeout", True),
        ("UNAUTHENTICATED", "No key", "engine_error", False),
        ("INTERNAL", "The key hunter22 broke it", "engine_error", False),
    ],
)
async def test_a_status_is_the_error_that_it_is_over_http(
    reach, double, status, said, code, retried
):
    engine = await reach(double.url, extras=Extras({"X-Key": "hunter22"}))
    double.fails(status, said)
    with pytest.raises(EngineError) as raised:
        await engine.generate(REQUEST)
    assert (raised.value.code, raised.value.transient) == (code, retried)
    assert "hunter22" not in raised.value.message
    double.fails(status, said, after="Half")
    text, ending = await drain(await engine.generate(REQUEST))
    assert (text, ending.error.code) == ("Half", code)


@pytest.mark.parametrize("trailer", [("retry-after", "8"), ("grpc-retry-pushback-ms", "8000")])
async def test_a_wait_that_the_server_asks_for_is_kept(reach, double, trailer):
    double.fails("RESOURCE_EXHAUSTED", trailers=(trailer,))
    with pytest.raises(EngineError) as raised:
        await (await reach(double.url)).generate(REQUEST)
    assert raised.value.retry_after == 8


async def test_a_long_prompt_is_sent_whole_unless_it_cannot_fit(double, sqlite_database):
    async with Agent(engine=double.url, database=sqlite_database) as agent:
        double.says("Read.")
        assert (await agent.run("1é" * 20_000)).output == "Read."
        assert "1é" * 20_000 in double.prompts[0]
        with pytest.raises(Exception, match="does not fit the model's context"):
            (await agent.run("1" * 200_000)).output  # noqa: B018
    assert len(double.requests) == 1


async def test_an_engine_that_falls_silent_is_given_up_and_aborted(reach, double):
    engine = await reach(double.url)
    engine._channel.timeout = 0.1
    double.says([], finish="length", hold=threading.Event())
    with pytest.raises(EngineError, match="sent nothing"):
        await engine.generate(REQUEST)


async def test_more_output_than_is_buffered_arrives_whole_after_a_pause(reach, double, monkeypatch):
    monkeypatch.setattr("orchestrator_adapters.grpc.stream._MOST_UNREAD", 8)
    double.says("1" * 200, finish="length")
    stream = await (await reach(double.url)).generate(REQUEST)
    stream.pause()
    await anyio.sleep(0.1)
    [first] = stream.poll()
    assert len(first.texts) <= 8
    assert "".join(first.texts) + (await drain(stream))[0] == "1" * 200


async def test_an_engine_that_comes_back_with_another_tokenizer_is_read_with_it(reach, double):
    engine = await reach(double.url)
    double.says("Half", hold=threading.Event())
    stream = await engine.generate(REQUEST)
    double.__exit__()
    assert (await drain(stream))[1].error.code == "engine_unavailable"
    assert not await engine.healthy()
    again = GrpcDouble("vllm", context=100_000, port=double.port)
    again.bundle = zipped({name: text.replace("<think>", "<muse>") for name, text in FILES.items()})
    with again, anyio.fail_after(20):
        while not await engine.healthy():
            await anyio.sleep(0.05)
        await engine.models()
        again.says("<think>", finish="length")
        assert (await drain(await engine.generate(REQUEST)))[0] == "<muse>"


async def test_a_closed_engine_has_no_call_still_ending(reach, double, monkeypatch):
    """Its end would raise in the next event loop, if this one closed now."""
    monkeypatch.setattr(channel, "_SETTLE_SECONDS", 1)  # for a busy machine
    engine = await reach(double.url)
    double.says("Half", hold=threading.Event())
    before = asyncio.all_tasks()
    stream = await engine.generate(REQUEST)
    of_grpc = [t for t in asyncio.all_tasks() - before if "_AioCall" in t.get_coro().__qualname__]
    stream.close()
    await engine.close()
    assert of_grpc and all(task.done() for task in of_grpc)


async def test_a_dead_replica_costs_no_request(double, sqlite_database):
    with GrpcDouble("vllm", context=100_000) as other:
        async with Agent(engine=[other.url, double.url], database=sqlite_database) as agent:
            other.__exit__()
            for _ in range(6):
                double.says("Here.")
                assert (await agent.run("Hi")).output == "Here."


async def test_replicas_share_one_tokenizer(reach, double):
    with GrpcDouble("vllm") as other:
        other.bundle = zipped(FILES, zipfile.ZIP_STORED)
        cards = [(await (await reach(each.url)).models())[0] for each in (double, other)]
    assert cards[0].files.tokenizer is cards[1].files.tokenizer


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"junk", "zip cannot be read"),
        (b"x" * 200_001, "its zip is larger"),
        (zipped({"tokenizer.model": "x"}), "no tokenizer.json"),
        (zipped(FILES | {"tokenizer.json": "{}"}), "cannot be loaded"),
        (zipped(FILES | {"tokenizer_config.json": "[1]"}), "cannot be loaded"),
        (zipped(FILES | {"chat_template.jinja": " " * (9 << 20)}), "jinja is larger than 8 MiB"),
        (zipped(FILES, zipfile.ZIP_BZIP2), "not packed with deflate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_zip_is_named(reach, double, monkeypatch, data, words):
    monkeypatch.setattr(bundle, "LARGEST_ZIP", 200_000)
    double.bundle = data
    with pytest.raises(EngineError, match=f"{words}.*Pass --tokenizer"):
        await reach(double.url)


async def test_a_zip_is_checked_and_writes_no_file_of_its_choosing(reach, double, tmp_path):
    double.bundle = zipped(
        FILES | {str(tmp_path / "planted"): "x", "../" * 9 + f"{tmp_path}/up": "x"}
    )
    await reach(double.url)
    assert list(tmp_path.iterdir()) == []
    double.checksum = "0" * 64
    with pytest.raises(EngineError, match="checksum"):
        await reach(double.url)


async def test_the_operators_tokenizer_serves_an_engine_that_has_none(tmp_path, sqlite_database):
    with GrpcDouble("trtllm") as double:
        async with Agent(engine=double.url, database=sqlite_database) as agent:
            with pytest.raises(Problem, match=r"does not serve one\. Pass --tokenizer"):
                await agent.run("Hi")
        double.says("Hello.")
        tokenizer = str(write_files(tmp_path))
        async with Agent(engine=double.url, database=sqlite_database, tokenizer=tokenizer) as agent:
            assert (await agent.run("Hi")).output == "Hello."


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"mode": "chat"}, "no chat mode"),
        ({"engine_body": {"user": "a"}}, "engine_body"),
        ({"engine_headers": {"X-Name": "é"}}, "the header X-Name"),
        ({"engine_kind": "ollama"}, "has no gRPC"),
        ({"engine_kind": "sglang"}, "does not have the gRPC service of sglang"),
        ({"engine": "grpc://127.0.0.1"}, "grpc://HOST:PORT"),
    ],
)
async def test_a_setting_that_grpc_cannot_obey_is_named(double, sqlite_database, settings, words):
    with pytest.raises(Problem, match=words):
        async with Agent(**{"engine": double.url} | settings, database=sqlite_database) as agent:
            await agent.run("Hi")


async def test_an_unknown_format_is_named_since_there_is_no_chat_mode(double, sqlite_database):
    double.bundle = zipped(FILES | {"chat_template.jinja": "{{ messages[-1].content }}"})
    with pytest.raises(Problem, match="Pass --format"):
        async with Agent(engine=double.url, database=sqlite_database) as agent:
            await agent.run("Hi")


async def test_an_http_port_is_named(reach, engine):
    with pytest.raises(EngineError, match="its gRPC port"):
        await reach(engine.url.replace("http", "grpc"))


async def test_tls_takes_a_private_authority_and_names_its_faults(reach, ca_file, monkeypatch):
    with GrpcDouble("sglang", tls=AUTHORITY.issue_cert("localhost")) as double:
        url = f"grpcs://localhost:{double.port}"
        with pytest.raises(EngineError, match="unknown authority"):
            await reach(url)
        await reach(url, api_key="sk-1", extras=Extras({"X-Team": "a"}, ca_file=ca_file))
        monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
        with pytest.raises(EngineError, match="another host name"):
            await reach(url.replace("localhost", "127.0.0.1"))
    assert (double.metadata[0]["authorization"], double.metadata[0]["x-team"]) == (
        "Bearer sk-1",
        "a",
    )


async def test_the_proxy_is_used_but_not_for_loopback(reach, double, monkeypatch):
    resolve_to_loopback(monkeypatch)
    async with tunnelling("me", "p@ss") as proxy:
        monkeypatch.setenv("http_proxy", f"http://me:p%40ss@127.0.0.1:{proxy.port}")
        await reach(double.url)
        assert proxy.connections == []
        await reach(f"grpc://{NAME}:{double.port}")
        assert len(proxy.connections) == 1
        monkeypatch.setenv("http_proxy", f"http://me:wrong@127.0.0.1:{proxy.port}")
        with pytest.raises(EngineError, match="asks for other credentials"):
            await reach(f"grpc://{NAME}:{double.port}")


async def test_without_the_extra_the_error_names_it(reach, monkeypatch):
    monkeypatch.setattr(orchestrator_adapters, "find_spec", lambda name: None)
    with pytest.raises(EngineError, match=r"responses-orchestrator\[grpc\]"):
        await reach("grpc://127.0.0.1:1")


def test_grpc_is_not_imported_unless_it_is_used():
    code = "import sys, orchestrator_adapters; print({'grpc', 'smg_grpc_proto'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@given(st.lists(st.integers(0, 300) | st.sampled_from([*ids_of("日🧬\ufffd"), 10**6]), max_size=40))
def test_any_ids_decode_in_steps_as_they_do_at_once(ids):
    detokenizer = Detokenizer(TOKENIZER)
    assert "".join(detokenizer.feed(ids) + detokenizer.flush()) == text_of(ids)


def test_bytes_that_never_make_a_character_are_not_held_for_ever():
    assert Detokenizer(TOKENIZER).feed(ids_of("é")[1:] * 300) == ["\ufffd" * 256]


def test_a_sentencepiece_vocabulary_keeps_its_first_space_and_joins_its_bytes():
    tokens = ["▁", "a", "▁b", "<0xC3>", "<0xA9>"]
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    model = {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": []}
    definition = {
        "version": "1.0",
        "model": model,
        "decoder": {"type": "Sequence", "decoders": steps},
    }
    detokenizer = Detokenizer(load_vocabulary(json.dumps(definition)))
    assert detokenizer.feed([2, 3, 4, 2]) == [" b", "é", " b"]
    assert [detokenizer.spelling(id)[1] for id in (2, 3)] == [list(b" b"), [0xC3]]
    assert "".join(detokenizer.feed([3, 4, 4, 2, 2])) == "é\ufffd b b"
