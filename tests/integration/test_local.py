"""The local adapter, on a tiny model with random weights and, if asked for, on the real one."""

import json
import string

import jinja2
import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from orchestrator.core.request import AnswerGrammar
from orchestrator.engine import ChatRequest, EngineError, Grammar, RawRequest, Sampling
from orchestrator.parsing import parse
from orchestrator_adapters import connect
from orchestrator_adapters.local import DEFAULT_MODEL
from orchestrator_adapters.local.checkpoint import read_config, read_weights
from orchestrator_adapters.local.decoder import Decoder
from orchestrator_adapters.local.sampler import Sampler
from tests.support.streams import closing, drain, said

# In a byte-level vocabulary, Ġ is the space and Ċ the line feed.
LETTERS = [*string.digits, *string.ascii_letters, *string.punctuation, "Ġ", "Ċ"]
MARKERS = ["<tool_call>", "</tool_call>", "<end>"]
OPEN, CLOSE, END = range(len(LETTERS), len(LETTERS) + 3)
CONFIG = {
    "model_type": "granitemoehybrid",
    "vocab_size": END + 1,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 100_000,
    "eos_token_id": END,
}
UNIT = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}


def write_model(folder, **config):
    """Random, except that it never ends by itself, and opens a call after a "!"."""
    random = np.random.default_rng(0)
    shapes = {"self_attn.k_proj": (16, 32), "self_attn.v_proj": (16, 32)}
    shapes |= dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (32, 32))
    shapes |= {"shared_mlp.input_linear": (96, 32), "shared_mlp.output_linear": (32, 48)}
    weights = {"model.norm": np.ones(32)}
    for layer in ("model.layers.0", "model.layers.1"):
        weights |= {f"{layer}.{name}": random.normal(0, 0.2, size) for name, size in shapes.items()}
        weights[f"{layer}.input_layernorm"] = np.ones(32)
        weights[f"{layer}.post_attention_layernorm"] = np.ones(32)
    embedding, head = random.normal(0, 1, (2, END + 1, 32))
    embedding[LETTERS.index("!"), 0] = 1000
    head[:, 0], head[OPEN:], head[OPEN, 0] = 0, 0, 1
    weights |= {"model.embed_tokens": embedding, "lm_head": head}
    header, data = {}, b""
    for name, values in weights.items():
        bits = (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        offsets = [len(data), len(data) + len(bits)]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": values.shape, "data_offsets": offsets}
        data += bits
    index = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(index).to_bytes(8, "little") + index + data)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": OPEN + n, "content": marker, "special": True, **flags}
            for n, marker in enumerate(MARKERS)
        ],
        "pre_tokenizer": bytewise,
        "decoder": bytewise,
        "model": {"type": "BPE", "vocab": {c: n for n, c in enumerate(LETTERS)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.fixture
async def engine(tmp_path):
    write_model(tmp_path)
    async with closing(await connect(f"local:{tmp_path}")) as engine:
        yield engine


def raw(prompt, max_tokens=12, **fields):
    return RawRequest(model="", request_id="", prompt=prompt, max_tokens=max_tokens, **fields)


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


async def complete(engine, *arguments, **fields):
    output, ending = await drain(await engine.generate(raw(*arguments, **fields)))
    return said(output, "raw"), ending


async def test_the_card_says_where_the_template_is(engine, tmp_path):
    (card,) = await engine.models()
    assert (card.id, card.source, card.context_length) == (tmp_path.name, str(tmp_path), 100_000)


def test_a_prompt_read_at_once_or_token_by_token_gives_the_same_logits(tmp_path):
    write_model(tmp_path)
    decoder = Decoder(read_config(tmp_path / "config.json"), read_weights(tmp_path))
    tokens = list(range(20))
    at_once = decoder.forward(tokens)
    assert decoder.rewind([0, 1, 2, 50, 51]) == 3
    stepwise = [decoder.forward([token]) for token in tokens[3:]][-1]
    np.testing.assert_allclose(stepwise, at_once, atol=1e-3)


async def test_a_shared_prefix_is_reused_within_a_salt_and_changes_nothing(engine):
    results = [await complete(engine, "Hello there", cache_salt=salt) for salt in "aab"]
    assert len({text for text, _ in results}) == 1
    assert [ending.usage.cached_tokens for _, ending in results] == [0, 10, 0]
    assert {(e.finish, e.usage.input_tokens, e.usage.output_tokens) for _, e in results} == {
        ("length", 11, 12)
    }


@pytest.mark.parametrize(("kind", "value"), [("regex", "a[.]b|c d"), ("choice", ["a.b", "c d"])])
async def test_a_regex_or_a_choice_is_obeyed(engine, kind, value):
    asked = AnswerGrammar(kind=kind, value=value, field=kind)
    text, ending = await complete(engine, "Hi", grammar=Grammar(asked=asked))
    assert (text in ("a.b", "c d"), ending.finish) == (True, "stop")


async def test_a_seed_repeats_a_sample(engine):
    samplings = [Sampling(temperature=5, seed=seed) for seed in (1, 1, -2)]
    first, same, other = [(await complete(engine, "Hi", sampling=s))[0] for s in samplings]
    assert first == same != other


@pytest.mark.parametrize(
    ("settings", "drawn"),
    [
        ({"temperature": 1}, {0, 1, 2, 3}),
        ({"temperature": 1, "top_k": 2}, {0, 1}),
        ({"temperature": 1, "top_p": 0.8}, {0, 1, 2}),
        ({"temperature": 1, "min_p": 0.6}, {0, 1}),
        ({}, {0}),
        ({"presence_penalty": 0.5}, {0, 1}),
        ({"frequency_penalty": 1}, {0, 1, 2, 3}),
        ({"repetition_penalty": 2}, {0, 1, 2}),
    ],
)
def test_sampling_settings_decide_which_tokens_can_come(settings, drawn):
    sampler = Sampler(Sampling(seed=0, **settings), [0], 5)
    logits = np.append(np.log([0.4, 0.3, 0.2, 0.1]), -np.inf).astype(np.float32)
    assert {sampler.choose(logits) for _ in range(200)} == drawn


async def test_a_stop_sequence_ends_the_text(engine):
    text, _ = await complete(engine, "Hi")
    stop = text[3:6]
    stopped, ending = await complete(engine, "Hi", sampling=Sampling(stop=[stop]))
    assert (stopped, ending.stop_sequence) == (text[: text.index(stop) + 3], stop)


async def test_greedy_tokens_are_the_most_probable(engine):
    output, _ = await drain(await engine.generate(raw("Hi", 3, sampling=Sampling(top_logprobs=2))))
    logprobs = [logprob for part in output for logprob in part.logprobs]
    assert "".join(logprob.token for logprob in logprobs) == said(output, "raw")
    for logprob in logprobs:
        best, second = logprob.top_logprobs
        assert 0 > logprob.logprob == best.logprob > second.logprob


async def test_a_grammar_makes_even_a_random_model_write_json(engine):
    grammar = Grammar(json_schema=UNIT | {"additionalProperties": False})
    text, ending = await complete(engine, "Hi", 50, grammar=grammar)
    assert json.loads(text) in ({"unit": "C"}, {"unit": "F"}) and ending.finish == "stop"


async def test_a_call_is_held_to_an_offered_tool_and_text_goes_on_after_it(engine):
    tools = [tool("convert", UNIT), tool("measure", UNIT)]
    text, ending = await complete(engine, "Go!", 70, tools=tools)
    call = parse(text, "qwen").calls[0]
    assert call.complete and call.name in ("convert", "measure")
    assert json.loads(call.arguments) in ({"unit": "C"}, {"unit": "F"})
    assert ending.finish == "length"


async def test_a_tool_whose_schema_cannot_be_compiled_can_still_be_called(engine):
    text, _ = await complete(engine, "Go!", 34, tools=[tool("odd", {"$ref": "#/nowhere"})])
    assert text.startswith('<tool_call>\n{"name": "odd", "arguments": {')


async def test_closing_a_stream_frees_the_model_for_the_next(engine):
    endless = await engine.generate(raw("Hi", 90_000))
    await endless.read()
    endless.close()
    assert (await complete(engine, "Hi"))[1].finish == "length"
    assert "aborted" in (await drain(endless))[1].error.message


async def test_what_it_cannot_run_is_refused(engine):
    for request, words in [
        (raw([1] * 100_000), "does not fit"),
        (raw([END + 1]), "another model's tokens"),
        (raw("Hi", grammar=Grammar(json_schema={"$ref": "#/nowhere"})), "cannot enforce"),
        (raw("Hi", grammar=Grammar(structural_tag={"type": "any_text"})), "structural tag"),
        (ChatRequest(model="", request_id="", max_tokens=1, messages=[]), "--mode raw"),
    ]:
        with pytest.raises(EngineError, match=words):
            await engine.generate(request)


async def test_another_architecture_is_refused(tmp_path):
    write_model(tmp_path, layer_types=["mamba", "attention"])
    with pytest.raises(EngineError, match=r"only plain Granite and Llama.*mamba"):
        await connect(f"local:{tmp_path}")


@pytest.mark.opt_in
@pytest.mark.timeout(900)
async def test_the_real_model_calls_a_tool_and_quotes_its_result():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [tool("get_weather", city)]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    async with closing(await connect("local")) as engine:
        environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
        environment.filters["tojson"] = json.dumps
        with open(hf_hub_download(DEFAULT_MODEL, "chat_template.jinja")) as file:
            template = environment.from_string(file.read(), {"add_generation_prompt": True})

        prompt = template.render(messages=messages, tools=tools)
        text, first = await complete(engine, prompt, 60, tools=tools)
        (call,) = parse(text, "qwen").calls
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})

        messages += [{"role": "assistant", "content": text}, {"role": "tool", "content": "17 C"}]
        prompt = template.render(messages=messages, tools=tools)
        text, second = await complete(engine, prompt, 60, tools=tools)
    assert "17" in text and second.finish == "stop"
    assert second.usage.cached_tokens > first.usage.input_tokens
