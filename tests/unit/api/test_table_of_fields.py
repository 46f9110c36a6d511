"""An SDK that gains a field fails these, until the table says what becomes of it."""

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count
from anthropic.types.beta import message_create_params as beta_create
from openai.types.chat import completion_create_params
from openai.types.responses import (
    input_token_count_params,
    response_compact_params,
    response_create_params,
)

from orchestrator.api.chat.body import ChatBody
from orchestrator.api.messages.body import MessagesBody
from orchestrator.api.options import MEANINGS
from orchestrator.api.table.fields import CHAT_FIELDS, MESSAGES_FIELDS, RESPONSES_FIELDS
from orchestrator.api.table.row import Fate
from orchestrator.core.request import Request
from orchestrator_adapters import dynamo, generic, llamacpp, ollama, sglang, trtllm, vllm
from tests.support.sdk_types import fields_of, inside

TABLES = {"responses": RESPONSES_FIELDS, "chat": CHAT_FIELDS, "messages": MESSAGES_FIELDS}
SDK_TYPES = [
    ("responses", response_create_params.ResponseCreateParamsStreaming),
    ("responses", response_compact_params.ResponseCompactParams),
    ("responses", input_token_count_params.InputTokenCountParams),
    ("chat", completion_create_params.CompletionCreateParamsStreaming),
    ("messages", message_create_params.MessageCreateParamsStreaming),
    ("messages", message_count_tokens_params.MessageCountTokensParams),
    ("messages", beta_create.MessageCreateParamsStreaming),
    ("messages", beta_count.MessageCountTokensParams),
]
ENGINES = [
    dynamo.Dynamo,
    generic.Generic,
    llamacpp.LlamaCpp,
    ollama.Ollama,
    sglang.SGLang,
    trtllm.TensorRtLlm,
    vllm.Vllm,
]
# The fields of each engine's own request for a chat completion, beyond OpenAI's.
VLLM = """
    thinking_token_budget include_reasoning use_beam_search top_k min_p repetition_penalty
    watermarking length_penalty stop_token_ids include_stop_str_in_output ignore_eos min_tokens
    skip_special_tokens spaces_between_special_tokens truncate_prompt_tokens truncation_side
    prompt_logprobs logprob_token_ids allowed_token_ids bad_words echo add_generation_prompt
    continue_final_message add_special_tokens documents chat_template chat_template_kwargs
    media_io_kwargs mm_processor_kwargs structured_outputs priority request_id session_id
    return_tokens_as_token_ids return_token_ids routed_experts_prompt_start return_token_offsets
    return_prompt_text return_mm_kwargs cache_salt kv_transfer_params ec_transfer_params vllm_xargs
    repetition_detection stream_interval mm_payload
"""
SGLANG = """
    return_hidden_states return_routed_experts routed_experts_start_len return_meta_info
    return_cached_tokens_details return_spec_tokens_details return_prompt_token_ids
    return_input_ids_in_sglext return_output_ids_in_sglext return_sampling_mask thinking task
    sampling_logprobs_mode return_flat_raw_output_top_logprobs return_flat_raw_top_logprobs_b64
    return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64 regex ebnf stop_regex
    no_stop_trim lora_path session_params separate_reasoning stream_reasoning max_dynamic_patch
    min_dynamic_patch use_audio_in_video images_config video_config doc_split_options watermark
    custom_logit_processor custom_params input_ids rid extra_key bootstrap_host bootstrap_port
    bootstrap_room routed_dp_rank disagg_prefill_dp_rank
"""


@pytest.mark.parametrize(("api", "kind"), SDK_TYPES, ids=lambda v: getattr(v, "__module__", v))
def test_every_field_of_the_sdks_is_in_the_table(api, kind):
    table = TABLES[api]
    names = set(fields_of(kind))
    assert "model" in names
    for outer in [name for name in names if name in table and table[name].opened]:
        names |= {f"{outer}.{name}" for each in inside(kind, outer) for name in fields_of(each)}
    assert names - table.keys() == set()


@pytest.mark.parametrize("api", TABLES)
def test_every_field_of_vllm_and_sglang_is_in_the_table(api):
    assert {*VLLM.split(), *SGLANG.split()} - TABLES[api].keys() == set()


@pytest.mark.parametrize(
    ("api", "kind", "elsewhere"),
    [
        ("responses", Request, {"type", "stream_id", "generate", "previous_input_messages"}),
        ("chat", ChatBody, set()),
        ("messages", MessagesBody, set()),
    ],
)
def test_what_is_obeyed_is_what_the_apis_own_type_reads(api, kind, elsewhere):
    obeyed = {n for n, row in TABLES[api].items() if row.fate is Fate.OBEYED and "." not in n}
    assert obeyed - elsewhere == set(kind.__struct_fields__) - {"extensions"}


@pytest.mark.parametrize("api", TABLES)
def test_every_row_leads_somewhere(api):
    taken = {name for engine in ENGINES for name in engine.capabilities.chat_fields}
    for name, row in TABLES[api].items():
        if row.fate is Fate.PASSED:
            assert name in taken
        elif row.fate is Fate.CONVERTED and not row.opened:
            assert row.means in MEANINGS
        elif row.fate is Fate.REFUSED:
            assert row.note
