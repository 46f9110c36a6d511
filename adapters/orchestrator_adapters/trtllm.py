"""TensorRT-LLM's `trtllm-serve`, which refuses any field that it does not know."""

from orchestrator.engine import Capabilities
from orchestrator_adapters.remote import VERBATIM, RemoteEngine, same


class TensorRtLlm(RemoteEngine):
    kind = "trtllm"
    owner = "tensorrt_llm"
    # It is not known to shorten a token limit to what the prompt leaves.
    capabilities = Capabilities(structural_tags=True, clamps_limit=False)
    raw_constants = VERBATIM
    chat_hints = same("cache_salt") | {"thinking_budget": "thinking_token_budget"}
