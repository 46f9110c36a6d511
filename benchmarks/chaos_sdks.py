"""The chaos run's users of the official SDKs, who leave every setting alone and do nothing more."""

from __future__ import annotations

import random
from collections import Counter

import anthropic
import httpx2
import openai

_GAVE_UP = (
    openai.APIError,
    anthropic.APIError,
    httpx2.TransportError,  # in the middle of a stream, which neither SDK sends again
)


class SdkUsers:
    def __init__(self, url: str, key: str, tool: dict, counts: Counter[str]) -> None:
        self._openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key)
        self._anthropic = anthropic.AsyncAnthropic(base_url=url, api_key=key)
        self._tool, self._counts = tool, counts

    async def __aenter__(self) -> SdkUsers:
        return self

    async def __aexit__(self, *_) -> None:
        await self._openai.close()
        await self._anthropic.close()

    async def run(self, number: int, seed: int) -> None:
        dice = random.Random(f"{seed} {number}")
        ask = dice.choice([self._response, self._response, self._message, self._stream])
        try:
            text, retries = await ask(f"Task {number}: {dice.randint(1, 3)} rounds of 2 calls")
        except _GAVE_UP:
            text = None
        if text is None:
            self._counts["SDK users told of a failure"] += 1
        elif f"Task {number} is done" not in text:
            self._counts["wrong answers"] += 1
        else:
            self._counts["SDK answers after a retry" if retries else "SDK answers at once"] += 1

    async def _response(self, task: str) -> tuple[str | None, int]:
        create = self._openai.responses.with_raw_response.create
        reply = await create(input=task, tools=[self._tool])
        return _text(reply.parse()), reply.retries_taken

    async def _stream(self, task: str) -> tuple[str | None, int]:
        create = self._openai.responses.with_raw_response.create
        reply = await create(input=task, tools=[self._tool], stream=True)
        ended = [e.response async for e in reply.parse() if e.type == "response.completed"]
        return _text(ended[0]) if ended else None, reply.retries_taken

    async def _message(self, task: str) -> tuple[str | None, int]:
        reply = await self._anthropic.beta.messages.with_raw_response.create(
            model="scripted",
            max_tokens=1000,
            messages=[{"role": "user", "content": task}],
            mcp_servers=[{"type": "url", "name": "shop", "url": self._tool["server_url"]}],
        )
        message = await reply.parse()
        text = message.content[-1].text if message.stop_reason == "end_turn" else None
        return text, reply.retries_taken


def _text(response) -> str | None:
    return response.output_text if response.status == "completed" else None
