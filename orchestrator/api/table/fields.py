"""What becomes of each field of a request, whether OpenAI's, Anthropic's or an engine's.

`api.options` reads every request by this table. A dotted name is a field inside an object. Each API
has the common rows, with its own over them, so what one API spells its way the others take too.
Which engine takes which passed field is in that engine's adapter.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from orchestrator.api import values
from orchestrator.api.table.row import Fate


@dataclass(frozen=True, slots=True)
class FieldRow:
    fate: Fate
    tidy: Callable[[Any], Any] | None = None
    means: str = ""  # for a converted field: its key in `options.MEANINGS`
    kind: Any = Any  # the type of a passed field
    neutral: tuple[Any, ...] = ()  # the values that ask for nothing
    note: str = ""  # the way out that a refusal gives
    opened: bool = False  # an object whose fields have rows of their own
    usual: type | None = None  # an obeyed value of this type, unless empty, needs no tidying


Rows = dict[str, FieldRow]
Tidy = Callable[[Any], Any] | None
_EMPTY: tuple[Any, ...] = (False, "", [], {})
_USUAL: dict[Tidy, type] = {
    values.whole: int,
    values.number: float,
    values.flag: bool,
    values.name: str,
}


def _each(names: str, row: FieldRow) -> Rows:
    return dict.fromkeys(names.split(), row)


def _obeyed(names: str, tidy: Tidy = None) -> Rows:
    return _each(names, FieldRow(Fate.OBEYED, tidy, usual=_USUAL.get(tidy)))


def _opened(names: str, fate: Fate, tidy: Tidy = None) -> Rows:
    return _each(names, FieldRow(fate, tidy, opened=True))


def _converted(names: str, means: str, tidy: Tidy = None, *neutral: Any) -> Rows:
    return _each(names, FieldRow(Fate.CONVERTED, tidy, means, neutral=neutral))


def _passed(names: str, kind: Any, *neutral: Any, tidy: Tidy = None) -> Rows:
    tidy = tidy or next((each for each, usual in _USUAL.items() if usual is kind), None)
    return _each(names, FieldRow(Fate.PASSED, tidy, kind=kind, neutral=neutral))


def _ignored(names: str) -> Rows:
    return _each(names, FieldRow(Fate.IGNORED))


def _refused(names: str, note: str, *neutral: Any) -> Rows:
    return _each(names, FieldRow(Fate.REFUSED, neutral=neutral or _EMPTY, note=note))


_TokenId = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Object = dict[str, Any]
_ONLY_CHAT = "Only /v1/chat/completions has a place for it in its reply."
_APART = ("auto", "parsed", "deepseek")  # the formats that keep reasoning out of the answer

_SAMPLING = {
    **_obeyed("temperature top_p min_p presence_penalty frequency_penalty", values.number),
    **_obeyed("repetition_penalty", values.number),
    **_obeyed("top_k seed", values.whole),
    **_converted("repeat_penalty", "repetition_penalty", values.number, 0, 1),
    **_converted("random_seed sampling_seed", "seed", values.whole),
    **_converted("max_tokens max_completion_tokens max_output_tokens", "limit", values.limit),
    **_converted("max_new_tokens n_predict num_predict", "limit", values.limit),
    **_converted("stop stop_sequences", "stop", values.stops, []),
    **_passed("logit_bias", dict[str, float], {}, tidy=values.logit_bias),
    **_passed("min_tokens", Annotated[int, Meta(ge=1)], None, tidy=values.limit),
    **_passed("stop_token_ids", Annotated[list[_TokenId], Meta(max_length=32)], []),
    **_passed("allowed_token_ids", Annotated[list[_TokenId], Meta(min_length=1)]),
    **_passed("logprob_token_ids", Annotated[list[_TokenId], Meta(max_length=19)], []),
    **_passed("bad_words samplers dry_sequence_breakers", list[str], []),
    **_passed("stop_regex", str | list[str], "", []),
    **_passed("ignore_eos include_stop_str_in_output return_tokens_as_token_ids", bool, False),
    **_converted("no_stop_trim", "include_stop_str_in_output", values.flag, False),
    **_passed("skip_special_tokens spaces_between_special_tokens", bool, True),
    **_passed("length_penalty typical_p", float, 1),
    **_passed("dry_multiplier xtc_probability dynatemp_range", float, 0),
    **_passed("top_n_sigma", float, -1),
    **_passed("mirostat_tau", float, 5),
    **_passed("mirostat_eta xtc_threshold", float, 0.1),
    **_passed("dynatemp_exponent", float, 1),
    **_passed("dry_base", float, 1.75),
    **_passed("mirostat min_keep", int, 0),
    **_passed("priority", Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)], 0, tidy=values.whole),
    **_passed("repeat_last_n", int, 64),
    **_passed("dry_allowed_length", int, 2),
    **_passed("dry_penalty_last_n", int, -1),
    **_passed("repetition_detection", dict[str, int], {}),
    **_passed("watermarking", bool),
    **_passed("watermark", _Object | bool),
    **_passed("lora_path", str, ""),
    **_passed("lora", list[dict[str, float | int]], []),
    **_passed("vllm_xargs", _Object, {}),
    **_refused("n", "Only /v1/chat/completions can show several choices.", 0, 1),
    **_passed("best_of", int, 0, 1),
    **_passed("use_beam_search early_stopping", bool, False),
    **_passed("top_p_min", float, 0),
    **_refused("top_a", "No engine has this sampler."),
    **_refused("tfs_z", "No engine has this sampler.", 1),
}

_REASONING = {
    **_converted("enable_thinking reasoning.enabled", "thinks", values.flag),
    **_converted("reasoning_effort think", "effort", values.effort),
    **_converted("reasoning.effort output_config.effort", "effort", values.effort),
    **_converted(
        "thinking_token_budget thinking_budget max_thinking_tokens", "budget", values.budget
    ),
    **_converted("thinking_budget_tokens reasoning_budget", "budget", values.budget),
    **_converted("reasoning.max_tokens reasoning.budget_tokens", "budget", values.budget),
    **_converted("thinking.budget_tokens", "budget", values.budget),
    **_converted("thinking.type", "thinks", values.thinking_type),
    **_converted("thinking.display", "hides_reasoning", values.omitted, False),
    **_converted("include_reasoning", "hides_reasoning", values.negated, False),
    **_converted("reasoning.exclude", "hides_reasoning", values.flag, False),
    **_converted("reasoning.context", "reasoning_context"),
    **_opened("reasoning", Fate.CONVERTED, values.reasoning),
    **_opened("thinking", Fate.CONVERTED, values.thinking),
    **_ignored("reasoning.summary reasoning.generate_summary thinking.block_binding"),
    **_converted("thinking.clear_thinking", "reasoning_context", values.clears_thinking),
    **_ignored("stream_reasoning reasoning_summary reasoning_split"),
    **_refused("reasoning.mode", "Send `reasoning.effort`.", "standard"),
    **_refused("reasoning.experimental", "Send `reasoning.effort`."),
    **_refused("separate_reasoning", _ONLY_CHAT, True),
    **_refused("reasoning_format", _ONLY_CHAT, *_APART),
}

_ANSWER = {
    **_opened("structured_outputs output_config text", Fate.CONVERTED),
    **_converted("response_format output_format", "format", values.response_format),
    **_converted("output_config.format text.format", "format", values.response_format),
    **_converted("structured_outputs.json guided_json json_schema format", "format", values.schema),
    **_converted("structured_outputs.json_object", "format", values.json_object),
    **_converted("structured_outputs.regex guided_regex regex", "regex", None, ""),
    **_converted("structured_outputs.choice guided_choice", "choice"),
    **_converted("structured_outputs.grammar guided_grammar grammar ebnf", "grammar", None, ""),
    **_converted(
        "structured_outputs.structural_tag structural_tag", "structural_tag", values.structural_tag
    ),
    # These choose how a grammar is compiled and spaced. The answer obeys it either way.
    **_ignored("guided_decoding_backend guided_whitespace_pattern"),
    **_ignored("structured_outputs.disable_fallback structured_outputs.whitespace_pattern"),
    **_ignored("structured_outputs.disable_any_whitespace"),
    **_ignored("structured_outputs.disable_additional_properties"),  # vLLM does not read it either
    **_refused("output_config.task_budget", "Send `max_tokens`."),
    **_refused("modalities", "Only text is generated here.", [], ["text"]),
    **_refused("audio image", "Only text is generated here."),
    **_refused("echo", "Only /v1/chat/completions repeats the message that it continues."),
}

_PROMPT = {
    **_converted("chat_template_kwargs chat_template_args", "template_kwargs", None, {}),
    **_converted("documents", "documents", None, []),
    **_converted("continue_final_message", "prefill", values.flag),
    **_converted("add_generation_prompt", "opens_turn", values.flag, True),
    **_converted("truncation", "truncation"),
    **_passed("truncate_prompt_tokens", Annotated[int, Meta(ge=1)], tidy=values.prompt_limit),
    **_passed("truncation_side", Literal["left", "right"], "left"),
    **_passed("add_special_tokens use_audio_in_video", bool, False),
    **_passed("num_ctx max_dynamic_patch min_dynamic_patch", int, 0),
    **_passed("mm_processor_kwargs media_io_kwargs images_config video_config", _Object, {}),
    **_passed("doc_split_options", _Object, {}),
    **_passed("task", str, ""),
    **_refused("prompt", "Stored prompts are not kept here. Send the text itself."),
    **_refused("personality", "Describe it in the instructions."),
    **_refused("prompt_embeds", "Send it in a message, as the `data` of a part of that type."),
    **_refused("previous_input_messages", "It belongs to /v1/responses."),
    **_refused("messages", "It belongs to /v1/chat/completions; send `input`."),
    **_refused("input", "It belongs to /v1/responses; send `messages`."),
    **_converted("instructions system", "instructions", values.instructions, ""),
    **_converted("max_tool_calls", "max_tool_calls", values.call_limit),
    **_refused("max_total_tokens", "It belongs to /v1/responses."),
    **_refused("previous_response_id conversation", "It belongs to /v1/responses."),
    **_refused("background context_management", "It belongs to /v1/responses."),
    **_refused("mcp_servers", "It belongs to /v1/messages."),
    **_refused("functions function_call", "Send `tools` and `tool_choice`."),
}

_SERVICE = {
    **_obeyed("model", values.name),
    **_obeyed("stream store", values.flag),
    **_obeyed("tools"),
    **_opened("stream_options prompt_cache_options", Fate.IGNORED),
    **_converted("cache_salt extra_key", "cache_salt", None, ""),
    **_converted("prompt_cache_key session_id", "prompt_cache_key", values.name),
    **_converted("user", "user", values.name),
    **_converted("safety_identifier", "safety_identifier", values.name),
    **_converted("parallel_tool_calls", "parallel_tool_calls", values.flag),
    **_ignored("stream_options.include_usage stream_options.include_obfuscation"),
    **_ignored("stream_options.continuous_usage_stats stream_options.include_internal_content"),
    **_ignored("prompt_cache_options.mode prompt_cache_options.ttl prompt_cache_retention"),
    **_ignored("prompt_cache_options.comparison_response_id cache_control cache_prompt"),
    **_ignored("service_tier speed prediction verbosity include client_metadata diagnostics"),
    **_ignored("access_programs background_options storage_routing inference_geo billing_policy"),
    **_ignored("fallbacks fallback_credit_token server_timeout_minutes user_profile_id"),
    **_ignored("workspace_id betas anthropic_beta anthropic_version"),
    **_ignored("request_id rid stream_interval custom_labels keep_alive id_slot timings_per_token"),
    **_ignored("request_country text_verbosity max_retries allowed_openai_params usage"),
    **_ignored("text.verbosity"),
    **_ignored("routed_dp_rank disagg_prefill_dp_rank data_parallel_rank"),
    **_refused("prompt_cache_options.prewarm", "Set the token limit to 1."),
    **_refused("moderation", "No moderation runs here."),
    **_refused("container", "Set it on the tool `code_interpreter` of /v1/responses."),
    **_refused("compaction", "Use `context_management` of /v1/responses."),
    **_refused("thread", "Send the whole history in `messages`."),
    **_refused("resumption", "Resume with GET /v1/responses/{id}?stream=true."),
}

# These ask for something beside the text.
_EXTRAS = {
    **_passed("prompt_logprobs", Annotated[int, Meta(ge=-1, le=2**31 - 1)], tidy=values.whole),
    **_passed("return_token_ids return_prompt_token_ids return_prompt_text", bool, False),
    **_passed("return_hidden_states", bool | Literal["last"], False, tidy=values.flag),
    **_passed("return_routed_experts return_meta_info enable_response_messages", bool, False),
    **_passed("routed_experts_prompt_start routed_experts_start_len", int, 0),
    **_passed("return_input_ids_in_sglext return_output_ids_in_sglext", bool, False),
    **_passed("return_cached_tokens_details return_spec_tokens_details", bool, False),
    **_passed("return_sampling_mask return_flat_raw_sampling_mask", bool, False),
    **_passed("return_flat_raw_output_top_logprobs", bool, False),
    **_passed("return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64", bool, True),
    **_passed("sampling_logprobs_mode", str, ""),
    **_ignored("return_token_offsets return_mm_kwargs mm_payload"),  # vLLM's chat route does too
}

# These are passed on only if the model's callers are trusted with them: see `core.trust`.
_TRUSTED = {
    **_passed("chat_template", str, ""),
    **_passed("input_ids prompt_token_ids", list[_TokenId], []),
    **_passed("session_params custom_params nvext", _Object, {}),
    **_passed("logits_processors", list[str | _Object], []),
    **_passed("custom_logit_processor bootstrap_host", str, ""),
    **_passed("kv_transfer_params ec_transfer_params disaggregated_params", _Object, {}),
    **_passed("bootstrap_port bootstrap_room", int),
}

_COMMON = _SAMPLING | _REASONING | _ANSWER | _PROMPT | _SERVICE | _EXTRAS | _TRUSTED
_OPENAI = {
    **_obeyed("tool_choice", values.tool_choice),
    **_obeyed("parallel_tool_calls", values.flag),
    **_obeyed("stop", values.stops),
    **_obeyed("top_logprobs", values.whole),
    **_obeyed("metadata", values.metadata),
    **_obeyed("prompt_cache_key safety_identifier user", values.name),
}

RESPONSES_FIELDS: Rows = {
    **_COMMON,
    **_OPENAI,
    **_obeyed("input instructions previous_response_id conversation"),
    **_obeyed("truncation context_management include"),
    **_obeyed("previous_input_messages"),
    **_obeyed("type stream_id generate"),  # of a WebSocket's frame
    **_obeyed("background", values.flag),
    **_obeyed("max_output_tokens max_total_tokens", values.limit),
    **_obeyed("max_tool_calls", values.call_limit),
    **_opened("reasoning", Fate.OBEYED, values.reasoning),
    **_obeyed("reasoning.effort", values.effort),
    **_obeyed("reasoning.context"),
    **_obeyed("reasoning.summary", values.summary),
    **_obeyed("reasoning.budget_tokens", values.budget),
    **_converted("reasoning.generate_summary", "reasoning_summary", values.summary),
    **_opened("text", Fate.OBEYED),
    **_obeyed("text.format", values.response_format),
    **_obeyed("text.verbosity"),
    **_ignored("thinking.display"),
    **_refused("logprobs", "Send `top_logprobs`."),
}

CHAT_FIELDS: Rows = {
    **_COMMON,
    **_OPENAI,
    **_obeyed("messages verbosity web_search_options functions function_call"),
    **_obeyed("max_tokens max_completion_tokens n", values.limit),
    **_obeyed("logprobs", values.logprobs),
    **_obeyed("echo stream_options.include_usage", values.flag),
    **_opened("stream_options", Fate.OBEYED),
    **_obeyed("reasoning_effort", values.effort),
    **_obeyed("response_format", values.chat_format),
    **_obeyed("top_logprobs", values.top_logprobs),
    **_converted("separate_reasoning", "inlines_reasoning", values.negated, False),
    **_converted("reasoning_format", "reasoning_format", None, *_APART),
}

MESSAGES_FIELDS: Rows = {
    **_COMMON,
    **_obeyed("messages system mcp_servers context_management metadata output_format"),
    **_obeyed("container"),
    **_obeyed("max_tokens", values.messages_limit),
    **_obeyed("stop_sequences", values.stops),
    **_obeyed("tool_choice", values.messages_choice),
    **_opened("thinking", Fate.OBEYED, values.thinking),
    **_obeyed("thinking.type thinking.display"),
    **_obeyed("thinking.budget_tokens", values.budget),
    **_opened("output_config", Fate.OBEYED),
    **_obeyed("output_config.effort", values.effort),
    **_obeyed("output_config.format"),
    # Claude Code asks for these by default. Given no verdict, it leaves each action to its user.
    **_ignored("safeguards"),
    **_refused("logprobs top_logprobs", "This API has no place for them in its reply."),
}

# Objects that some clients put further fields in, which mean what they would at the top.
WRAPPERS = ("extra_body", "options", "sampling_params")

# Objects in which no field can change the result, so an unknown one is never refused.
HARMLESS = ("stream_options.", "prompt_cache_options.")

# A field that has no row is refused if one of the words of its name is among these, since it then
# looks like a restriction, or like a setting of the model. Any other is named as ignored.
WEIGHTY_WORDS = frozenset(
    (  # noqa: SIM905
        "max min limit limits budget allow allowed allowlist whitelist block blocked blocklist "
        "blacklist deny denied ban banned forbidden disallowed exclude only require required "
        "approval guardrail guardrails stop penalty bias temperature top sampler sampling beam "
        "beams grammar guided regex schema think thinking reasoning effort template lora adapter "
        "logit logits tokens truncate"
    ).split()
)
