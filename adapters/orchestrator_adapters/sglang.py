"""SGLang."""

from __future__ import annotations

from msgspec import Struct

from orchestrator.engine import Capabilities, ChatRequest
from orchestrator_adapters.remote import RemoteEngine, Tokens

_VERBATIM = {"skip_special_tokens": False, "no_stop_trim": True}
_HINTS = {"request_id": "rid", "cache_salt": "cache_salt"}


class _DetokenizedText(Struct):
    text: str


class SGLang(RemoteEngine):
    kind = "sglang"
    owner = "sglang"
    capabilities = Capabilities(
        adds_bos=True, renders=True, tokenizes=True, structural_tags=True, clamps_limit=False
    )
    raw_constants = _VERBATIM
    raw_hints = chat_hints = _HINTS

    async def probe(self) -> None:
        await self._probe_tokenizer("/v1/tokenize")

    async def render(self, request: ChatRequest) -> list[int]:
        body = self._conversation(request)
        return (await self._client.fetch("/v1/tokenize", Tokens, body)).tokens

    async def tokenize(self, model: str, text: str, *, special: bool = True) -> list[int]:
        body = {"model": model, "prompt": text, "add_special_tokens": False}
        return (await self._client.fetch("/v1/tokenize", Tokens, body)).tokens

    async def detokenize(self, model: str, tokens: list[int]) -> str:
        body = {"model": model, "tokens": tokens, "skip_special_tokens": False}
        return (await self._client.fetch("/v1/detokenize", _DetokenizedText, body)).text
