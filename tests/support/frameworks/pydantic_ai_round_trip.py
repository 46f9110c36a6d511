# /// script
# dependencies = ["pydantic-ai-slim[openai,anthropic]==2.85.0"]
# ///
"""One streamed tool round trip with pydantic-ai. Arguments: the server's URL, and the API."""

import asyncio
import sys

from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider


def weather(city: str) -> str:
    """The weather in a city."""
    return f"sun over {city}"


async def main(url, api):
    if api == "messages":
        model = AnthropicModel("scripted", provider=AnthropicProvider(base_url=url, api_key="none"))
    else:
        kind = OpenAIResponsesModel if api == "responses" else OpenAIChatModel
        model = kind("scripted", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
    async with Agent(model, tools=[weather]).run_stream("Weather in Oslo?") as run:
        print(await run.get_output())


asyncio.run(main(*sys.argv[1:]))
