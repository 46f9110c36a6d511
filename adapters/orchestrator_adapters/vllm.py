"""vLLM."""

from __future__ import annotations

from msgspec import Struct

from orchestrator.engine import Capabilities, ChatRequest
from orchestrator_adapters.remote import VERBATIM, RemoteEngine, Tokens, same


class _DetokenizedPrompt(Struct):
    prompt: str


class Vllm(RemoteEngine):
    kind = "vllm"
    owner = "vllm"
    capabilities = Capabilities(renders=True, tokenizes=True, structural_tags=True)
    raw_constants = VERBATIM
    raw_hints = same("request_id", "cache_salt")
    chat_hints = raw_hints | {"thinking_budget": "thinking_token_budget"}

    async def probe(self) -> None:
        await self._probe_tokenizer("/tokenize")

    async def render(self, request: ChatRequest) -> list[int]:
        body = self._conversation(request)
        effort = request.reasoning_effort
        if effort:  # before 0.36, this route ignores the field itself
            body["chat_template_kwargs"] = {"reasoning_effort": effort} | request.template_kwargs
        return (await self._client.fetch("/tokenize", Tokens, body)).tokens

    async def tokenize(self, model: str, text: str, *, special: bool = True) -> list[int]:
        body = {"model": model, "prompt": text, "add_special_tokens": False}
        return (await self._client.fetch("/tokenize", Tokens, body)).tokens

    async def detokenize(self, model: str, tokens: list[int]) -> str:
        body = {"model": model, "tokens": tokens}
        return (await self._client.fetch("/detokenize", _DetokenizedPrompt, body)).prompt
