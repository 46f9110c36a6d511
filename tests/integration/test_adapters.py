"""Each adapter against its engine's dialect of the scripted engine."""

import asyncio
import threading

import pytest

from orchestrator.core.events import Usage
from orchestrator.engine import (
    CallFragment,
    ChatRequest,
    EngineError,
    EngineUnavailable,
    Grammar,
    RawRequest,
    Sampling,
)
from orchestrator.testing import CHATML, ScriptedEngine, tool_call
from orchestrator_adapters import KINDS, connect
from tests.support.streams import calls_of, closing, drain, said

RAW_KINDS = [kind for kind in KINDS if kind not in ("ollama", "generic")]
OPENAI_KINDS = [*RAW_KINDS, "generic"]  # Ollama has whole calls only, and no tool_choice
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in "ab"]
HELLO = [{"role": "user", "content": "Hello"}]
only = pytest.mark.parametrize


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def script(kind):
    with ScriptedEngine(kind, context_length=500, api_key="sk-secret") as script:
        yield script


@pytest.fixture
async def engine(script):
    async with closing(await connect(script.url, api_key="sk-secret")) as engine:
        yield engine


def raw(**fields):
    defaults = {"model": "scripted", "request_id": "0" * 32, "max_tokens": 100, "prompt": "Hello"}
    return RawRequest(**defaults | fields)


def chat(**fields):
    defaults = {"model": "scripted", "request_id": "0" * 32, "max_tokens": 100, "messages": HELLO}
    return ChatRequest(**defaults | fields)


async def run(engine, request):
    return await drain(await engine.generate(request))


async def refusal(engine, request):
    with pytest.raises(EngineError) as caught:
        await engine.generate(request)
    return caught.value


async def test_the_kind_the_model_and_its_context_are_detected(kind, engine):
    (card,) = await engine.models()
    context = None if kind in ("trtllm", "ollama", "generic") else 500
    assert (engine.kind, card.id, card.context_length) == (kind, "scripted", context)
    assert await engine.healthy()


@only("kind", RAW_KINDS)
async def test_raw_text_keeps_its_chunks_past_the_engines_default_limit(kind, script, engine):
    chunks = [f"é{n}\n\ndata: " for n in range(40)]
    script.says(chunks, usage=(7, 40, 3))
    output, ending = await run(engine, raw(cache_salt="salt", markers=("<think>",)))
    end_token = ["<|im_end|>"] if kind == "dynamo" else []
    assert [text for part in output for text in part.texts] == chunks + end_token
    assert (ending.finish, ending.usage) == ("stop", Usage(7, 40, 3))


async def test_chat_gives_reasoning_text_and_calls(kind, script, engine):
    script.says("<think>Both.</think>On it." + tool_call("a", x=1) + tool_call("b"))
    request = chat(
        tools=TOOLS,
        cache_salt="salt",
        thinking_budget=5,
        reasoning_effort="low",
        template_kwargs={"enable_thinking": True},
        parallel_tool_calls=False,
    )
    output, ending = await run(engine, request)
    assert (said(output, "reasoning"), said(output, "text")) == ("Both.", "On it.")
    assert calls_of(output) == [("a", '{"x": 1}'), ("b", "{}")]
    assert (ending.finish, ending.reported) == (
        "stop",
        "stop" if kind == "ollama" else "tool_calls",
    )


@only("kind", OPENAI_KINDS)
async def test_a_cut_call_arrives_with_its_partial_arguments(script, engine):
    script.says('<tool_call>{"name": "a", "arguments": {"x": 12', finish="length")
    output, ending = await run(engine, chat(tools=TOOLS))
    assert all(isinstance(part, CallFragment) for part in output)
    assert (calls_of(output), ending.finish) == ([("a", '{"x": 12')], "length")


async def test_earlier_reasoning_is_sent_under_the_engines_key(kind, script, engine):
    script.says("Yes")
    earlier = {"role": "assistant", "content": "Hi", "reasoning_content": "Greet."}
    await run(engine, chat(messages=[*HELLO, earlier, *HELLO]))
    key = {"generic": "reasoning", "ollama": "thinking"}.get(kind, "reasoning_content")
    assert script.requests[0]["messages"][1] == {
        "role": "assistant",
        "content": "Hi",
        key: "Greet.",
    }


@only("finish", ["abort", "error", None])
async def test_a_generation_that_does_not_finish_is_an_error(kind, script, engine, finish):
    script.says("Half", finish=finish)
    output, ending = await run(engine, chat())
    assert said(output, "text") == "Half"
    if (kind, finish) == ("dynamo", "abort"):
        assert ending.finish == "stop" and engine.capabilities.stop_needs_end_token
    else:
        assert (ending.finish, ending.error.status) == ("error", 502)


@only("top", [0, 2])
async def test_log_probabilities_have_one_shape(kind, script, engine, top):
    for request in [chat, raw] if kind in RAW_KINDS else [chat]:
        script.says(["é", "b"])
        output, _ = await run(engine, request(sampling=Sampling(top_logprobs=top)))
        first, second = [logprob for part in output for logprob in part.logprobs]
        assert (first.token, first.logprob, first.bytes) == ("é", -0.25, [195, 169])
        assert [other.token for other in second.top_logprobs] == ["b", "b~"][:top]


@only("kind", RAW_KINDS)
async def test_every_sampling_setting_reaches_the_engine(kind, script, engine):
    settings = {"temperature": 0.0, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "seed": 0}
    settings |= {"presence_penalty": 1.0, "frequency_penalty": 0.5, "stop": ["END"]}
    penalty = "repeat_penalty" if kind == "llamacpp" else "repetition_penalty"
    for request in (raw, chat):
        script.says("One END two")
        _, ending = await run(engine, request(sampling=Sampling(**settings, repetition_penalty=2)))
        assert script.requests[-1].items() >= (settings | {penalty: 2}).items()
        assert ending.stop_sequence == (None if kind in ("dynamo", "llamacpp") else "END")


@only("kind", ["generic"])
async def test_a_setting_that_the_engine_cannot_take_is_refused_by_name(script, engine):
    error = await refusal(engine, chat(sampling=Sampling(top_k=3)))
    assert (error.status, error.param, script.requests) == (400, "top_k", [])


@only("kind", RAW_KINDS)
async def test_a_grammar_goes_where_the_engine_reads_it(kind, script, engine):
    schema, tag = {"type": "object"}, {"type": "const_string", "value": "x"}
    script.says("{}")
    await run(engine, raw(grammar=Grammar(json_schema=schema)))
    body = script.requests[0]
    field = {"dynamo": "guided_json", "llamacpp": "json_schema"}.get(kind)
    if kind == "trtllm":
        assert body["response_format"] == {"type": "json", "schema": schema}
    else:
        sent = body[field] if field else body["response_format"]["json_schema"]["schema"]
        assert sent == schema
    tagged = raw(grammar=Grammar(structural_tag=tag))
    if field:
        assert "structural tag" in (await refusal(engine, tagged)).message
    else:
        script.says("x")
        await run(engine, tagged)
        assert script.requests[1]["response_format"] == {"type": "structural_tag", "format": tag}


@only("kind", OPENAI_KINDS)
async def test_a_forced_tool_is_named_or_else_the_only_one_offered(kind, script, engine):
    script.calls("b")
    await run(engine, chat(tools=TOOLS, tool_choice="required", forced_tool="b"))
    body = script.requests[0]
    named = {"type": "function", "function": {"name": "b"}}
    expected = ("required", TOOLS[1:]) if kind == "llamacpp" else (named, TOOLS)
    assert (body["tool_choice"], body["tools"]) == expected


@only("kind", ["vllm", "sglang", "llamacpp"])
async def test_the_engine_renders_and_tokenizes(kind, engine):
    assert engine.capabilities.renders and engine.capabilities.tokenizes
    prompt = await engine.render(chat())
    text = prompt if isinstance(prompt, str) else await engine.detokenize("scripted", prompt)
    assert text == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert await engine.detokenize("scripted", await engine.tokenize("scripted", "数据")) == "数据"
    served = await engine.chat_template()
    assert (served and served[0]) == (CHATML.read_text() if kind == "llamacpp" else None)


async def test_a_prompt_over_the_context_is_the_callers_error(engine):
    error = await refusal(engine, chat(messages=[{"role": "user", "content": "long" * 600}]))
    assert (error.status, error.code, error.param) == (400, "context_length_exceeded", "input")


@only("kind", ["vllm"])
async def test_a_limit_over_the_whole_context_is_shortened(script, engine):
    script.says("Fine")
    _, ending = await run(engine, raw(max_tokens=32000))
    assert (ending.finish, script.requests[0]["max_tokens"]) == ("stop", 500)


@only("kind", [kind for kind in KINDS if kind != "llamacpp"])
async def test_an_unknown_model_is_a_404(engine):
    error = await refusal(engine, chat(model="other"))
    assert (error.status, error.code, error.param) == (404, "model_not_found", "model")


@only("kind", ["vllm", "sglang"])
async def test_refusals_become_api_errors_without_the_key(script, engine):
    for status, message, expected in [
        (400, "Bad", (400, "invalid_value", False)),
        (401, "Bad", (502, "engine_error", False)),
        (403, "Bad", (502, "engine_error", False)),
        (404, "Not Found", (502, "engine_error", False)),
        (429, "Slow down", (503, "engine_overloaded", True)),
        (500, "Dead", (502, "engine_error", False)),
        (502, "Bad gateway", (503, "engine_unavailable", True)),
        (503, "The queue is full", (503, "engine_overloaded", True)),
        (503, "Loading model", (503, "engine_unavailable", True)),
        (504, "Late", (504, "engine_timeout", True)),
        (529, "Busy", (503, "engine_overloaded", True)),
    ]:
        script.fails(status, f"{message} (sk-secret)")
        error = await refusal(engine, chat())
        assert (error.status, error.code, error.transient) == expected
        assert "sk-secret" not in error.message


@only("kind", ["vllm"])
async def test_closing_a_stream_aborts_the_generation(script, engine):
    script.says("Wait", hold=threading.Event())
    stream = await engine.generate(raw())
    await stream.read()
    stream.pause()
    stream.close()
    stream.close()
    assert stream.poll() is None
    async with asyncio.timeout(10):
        while script.aborted != 1:
            await asyncio.sleep(0.01)


async def test_the_scripted_engine_notices_a_hang_up_in_a_reply_without_delays(caplog):
    with ScriptedEngine(context_length=200_000) as script:
        script.says(["more "] * 100_000)
        async with closing(await connect(script.url)) as engine:
            (await engine.generate(raw(max_tokens=100_000))).close()
            async with asyncio.timeout(10):
                while script.aborted != 1:
                    await asyncio.sleep(0.01)
    assert "socket.send()" not in caplog.text


@only("kind", ["vllm"])
async def test_a_paused_stream_gives_everything_when_it_is_read(script, engine):
    script.says("Wait", hold=(hold := threading.Event()))
    stream = await engine.generate(raw())
    await stream.read()
    stream.pause()
    hold.set()
    assert (await drain(stream))[1].finish == "stop"
    stream.pause()  # must not stall the next stream, which has the same connection
    script.says("Next")
    assert said((await run(engine, raw()))[0], "raw") == "Next"


@only("kind", ["vllm"])
async def test_the_timeout_is_of_silence_not_of_the_whole_generation(script):
    script.says(["a"] * 40, delay=0.02, hold=threading.Event())
    async with closing(await connect(script.url, api_key="sk-secret", timeout=0.5)) as it:
        output, ending = await run(it, raw())
    assert said(output, "raw") == "a" * 40
    assert (ending.error.status, ending.error.code) == (504, "engine_timeout")


@only("kind", ["vllm"])
@only("form", ["http://{}/", "http://{}/v1", "http://me:pw@{}/v1/?key=k", "{}"])
async def test_a_url_works_as_people_write_it(script, form):
    url = form.format(script.url.removeprefix("http://"))
    async with closing(await connect(url, api_key="sk-secret\n")) as engine:
        assert (engine.kind, engine.url) == ("vllm", script.url)


@only("kind", ["generic"])
async def test_a_given_kind_overrides_detection_and_missing_routes_are_noticed(script):
    async with closing(await connect(script.url, kind="vllm", api_key="sk-secret")) as it:
        assert (it.kind, it.capabilities.renders) == ("vllm", False)


@only("kind", ["vllm"])
async def test_connecting_names_what_is_wrong(script):
    for url, options, words in [
        (script.url, {"api_key": "wrong"}, "engine API key"),
        (script.url, {"kind": "tgi"}, "Choose from vllm"),
        (script.url + "/nothing", {"api_key": "sk-secret"}, "Cannot list the models"),
        ("ftp://me:pw@", {}, "http"),
    ]:
        with pytest.raises(EngineError, match=words):
            await connect(url, **options)


@only("kind", ["vllm"])
async def test_an_engine_that_goes_down_is_unavailable(script, engine):
    script.says("Half", hold=threading.Event())
    stream = await engine.generate(raw())
    await stream.read()
    script.__exit__()
    assert (await drain(stream))[1].error.code == "engine_unavailable"
    assert not await engine.healthy()
    with pytest.raises(EngineUnavailable, match="Cannot reach") as caught:
        await connect(script.url.replace("//", "//me:hunter2@") + "?key=hunter3")
    assert "hunter" not in caught.value.message
