"""How each engine differs on the wire. Kept apart from the adapters, so that it can test them."""

from dataclasses import dataclass, field
from typing import Literal

from orchestrator.testing.engine.model import Json


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_OPENAI = _names(
    "model stream stream_options max_tokens temperature top_p presence_penalty frequency_penalty"
    " seed stop logprobs logit_bias n user"
)
_CHAT = _OPENAI | _names(
    "messages tools tool_choice parallel_tool_calls top_logprobs response_format reasoning_effort"
    " max_completion_tokens"
)
_OPEN_MODELS = _names(
    "top_k min_p repetition_penalty stop_token_ids skip_special_tokens include_stop_str_in_output"
    " cache_salt min_tokens ignore_eos"
)
_RAW = _OPENAI | _OPEN_MODELS | {"prompt"}
_TRTLLM = _names(
    "add_special_tokens spaces_between_special_tokens thinking_token_budget length_penalty"
    " truncate_prompt_tokens"
)
_GUIDED = _names("guided_json guided_grammar guided_regex guided_choice nvext")


@dataclass(frozen=True)
class WireDialect:
    owner: str
    context_key: str | None = None
    reasoning_key: str = "reasoning_content"
    stop_key: str | None = None  # where a choice names the stop sequence
    abort: str | None = "abort"  # the finish reason of an abort
    raw: bool = True
    raw_limit: int | None = None  # for a request that names none
    raw_usage_on_finish: bool = False
    flat_errors: bool = False
    done_after_error: int = 1
    checks_model: bool = True
    # Whether it refuses a token limit that is over the context alone, or only with the prompt.
    refuses_limit: Literal["alone", "with prompt", "never"] = "never"
    overflow: str = "This model's maximum context length is {limit} tokens, but got {actual}."
    overflow_fields: Json = field(default_factory=dict)
    raw_fields: frozenset[str] | None = None  # None: unknown fields are ignored
    chat_fields: frozenset[str] | None = None
    routes: frozenset[str] = frozenset()

    def error(self, status: int, message: str, **fields: object) -> Json:
        kind = "invalid_request_error" if status < 500 else "server_error"
        return {"message": message, "type": kind, "param": None, "code": status} | fields


DIALECTS = {
    "vllm": WireDialect(
        "vllm",
        "max_model_len",
        reasoning_key="reasoning",
        stop_key="stop_reason",
        raw_limit=16,
        refuses_limit="alone",
        overflow_fields={"param": "input_tokens"},
        routes=_names("/health /version /tokenize /detokenize"),
    ),
    "sglang": WireDialect(
        "sglang",
        "max_model_len",
        stop_key="matched_stop",
        raw_limit=16,
        flat_errors=True,
        refuses_limit="with prompt",
        overflow="The input ({actual} tokens) is longer than the model's context length ({limit}).",
        routes=_names("/health /v1/tokenize /v1/detokenize"),
    ),
    "trtllm": WireDialect(
        "tensorrt_llm",
        stop_key="stop_reason",
        abort="cancelled",
        flat_errors=True,
        done_after_error=2,
        overflow_fields={"code": "context_length_exceeded"},
        raw_fields=_RAW | _TRTLLM | {"response_format", "detokenize"},
        chat_fields=_CHAT | _OPEN_MODELS | _TRTLLM | {"chat_template_kwargs"},
        routes=_names("/health /version"),
    ),
    "dynamo": WireDialect(
        "nvidia",
        "context_window",
        abort="stop",
        flat_errors=True,
        refuses_limit="with prompt",
        overflow="Invalid request",
        overflow_fields={"details": {"type": "context_length"}},
        raw_fields=_RAW | _GUIDED | {"no_stop_trim"},
        chat_fields=_CHAT | _OPEN_MODELS | _GUIDED | {"chat_template_kwargs"},
        routes=_names("/health"),
    ),
    "llamacpp": WireDialect(
        "llamacpp",
        abort=None,
        raw_usage_on_finish=True,
        done_after_error=0,
        checks_model=False,
        overflow="request ({actual} tokens) exceeds the available context size ({limit} tokens)",
        overflow_fields={"type": "exceed_context_size_error"},
        routes=_names("/health /props /apply-template /tokenize /detokenize"),
    ),
    "ollama": WireDialect(
        "library",
        reasoning_key="reasoning",
        abort=None,
        raw=False,
        overflow="the input length exceeds the context length",
        routes=_names("/api/version /api/ps"),
    ),
    "generic": WireDialect(
        "library",
        reasoning_key="reasoning",
        abort=None,
        raw=False,
        overflow_fields={"code": "context_length_exceeded"},
        chat_fields=_CHAT,
        routes=_names("/api/version"),
    ),
}
